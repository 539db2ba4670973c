"""A call's arguments are held to its tool's JSON Schema."""

import pytest

from ragenv.chat.calls import CallError
from ragenv.tools import Tool
from ragenv.tools.arguments import checked_arguments
from tests.servers import stand_in


def check(parameters, arguments):
    tool = Tool()
    tool.schema = {"function": {"name": "f", "parameters": parameters}}
    return checked_arguments(tool, arguments)


def taking(schema, **more):
    return {"type": "object", "properties": {"x": schema}, **more}


@pytest.mark.parametrize(
    ("parameters", "given", "passed"),
    [
        (taking(True), [1], [1]),
        ({"type": "object"}, 1, 1),
        ({"properties": {}, "patternProperties": {"^x": {}}}, 1, 1),
        ({"properties": {}, "additionalProperties": {}}, 1, 1),
        ({"properties": {}, "allOf": [taking({})]}, 1, 1),
        (taking({"type": ["string", "null"]}), None, None),
        (taking({"$ref": "#/$defs/t"}, **{"$defs": {"t": {"type": "string"}}}), 1.5, "1.5"),
        (taking({"anyOf": [{"type": "integer"}, {"type": "string"}]}), "3", "3"),
        (taking({"anyOf": [{"type": "integer"}, {"type": "null"}]}), "3", 3),
        (taking({"items": {"type": "number"}}), ["2.5", 1], [2.5, 1]),
        (taking({"type": "boolean"}), "false", False),
        (taking({"type": "str", "enum": None, "pattern": r"\p{L}"}, required=None), "a", "a"),
    ],
)
def test_what_fits_is_passed_on(parameters, given, passed):
    assert repr(check(parameters, {"x": given})) == repr({"x": passed})


@pytest.mark.parametrize(
    ("parameters", "given", "message"),
    [
        (taking(False), 1, "does not allow 1"),
        (taking({"type": "integer"}), "three", "'x' must be of type integer"),
        (taking({"type": "integer"}), 2.5, "'x' must be of type integer"),
        (taking({"type": "number"}), "nan", "'x' must be of type number"),
        (taking({"enum": ["a", "b"]}), "c" * 999, r"'x' is wrong: 'c{79} is not one of \['a', 'b'\]"),
        (taking({"type": "int", "minimum": 1}), 0, "less than the minimum of 1"),
        (taking({"items": {"required": ["y"]}}), [{}], "'x.0' is wrong: 'y' is a required"),
        ({"allOf": [{"required": ["y"]}]}, 1, "f needs the argument 'y'"),
        ({"properties": {"y": {}}}, 1, "f has no argument 'x'; it takes: y"),
        (None, 1, "f has no argument 'x'; it takes: none"),
        (taking({"items": [{"type": "null"}]}, **{"$schema": "http://json-schema.org/draft-07/schema#"}), [1], "'x.0' must be"),
    ],
)  # fmt: skip
def test_a_mistake_is_named(parameters, given, message):
    with pytest.raises(CallError, match=message):
        check(parameters, {"x": given})


def test_a_reference_to_another_document_is_not_fetched():
    asked = []
    with stand_in(lambda *_: asked.append(1) or (200, {"type": "null"})) as url:
        assert check(taking({"$ref": url}), {"x": 1}) == {"x": 1}
    assert not asked
