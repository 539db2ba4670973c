"""An argument comes back as it was meant, whatever its schema says and whatever it holds."""

import functools
import json
from importlib.resources import files

import pytest

from benchmarks.chat_templates import tokenizer_for
from ragenv.chat.call_formats import CallFormat
from ragenv.chat.calls import is_well_formed, read_call, write_call
from tests.ragenv.rollout.test_call_formats import TEMPLATES, context_for

TEXT, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DEFINITIONS = {
    "Text": TEXT,
    "Alias": {"$ref": "#/$defs/Text"},
    "a/b c": TEXT,
    "Anchored": {"$anchor": "here", **TEXT},
    "Cycle": {"anyOf": [{"$ref": "#/$defs/Cycle"}, INTEGER]},
    "Note": {"properties": {"x": TEXT}},
}


@functools.cache
def format_of(name):
    if name == "json":
        return CallFormat()
    template = TEMPLATES.get(name) or (files("trl") / f"chat_templates/{name}.jinja").read_text()
    return context_for(tokenizer_for(template)).template.call_format


def tools_with(parameters):
    function = {"name": "note", "parameters": {"$defs": DEFINITIONS, **parameters}}
    return [json.dumps({"type": "function", "function": function})]


def value_of(text, parameters, call_format=None):
    reply = f"<tool_call><function=note><parameter=x>{text}</parameter></function></tool_call>"
    [call] = (call_format or format_of("tags")).read(reply, tools_with(parameters), False).values()
    return read_call(call)[1]["x"]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/Alias"}, "3.10", "3.10"),
        ({"$ref": "#/$defs/a~1b%20c"}, "true", "true"),
        ({"$ref": "#here"}, "[1]", "[1]"),
        ({"allOf": [{"$ref": "#/$defs/Text"}, {"description": "A."}]}, "3.10", "3.10"),
        ({"allOf": [{"type": ["string", "integer"]}, INTEGER]}, "3", 3),
        ({"anyOf": [{"$ref": "#/$defs/Text"}, NULL]}, "3.10", "3.10"),
        ({"anyOf": [{"$ref": "#/$defs/Text"}, NULL]}, "None", None),
        ({"oneOf": [{"const": "3.10"}, {"const": "3.11"}]}, "3.10", "3.10"),
        ({"anyOf": [INTEGER, {"const": "all", **TEXT}]}, "3", 3),
        ({"enum": ["3.10", "3.11"]}, "3.10", "3.10"),
        ({"enum": ["3.10", "3.11"]}, "3.20", "3.20"),
        ({"enum": ["1", 2, None]}, "1", "1"),
        ({"enum": ["1", 2, None]}, "2", 2),
        ({"enum": ["1", 2, None]}, "null", None),
        ({"enum": ["None", "Some", None]}, "None", "None"),
        ({"nullable": True, **TEXT}, "null", None),
        ({"nullable": True, **TEXT}, "3.10", "3.10"),
        (TEXT, "null", "null"),
        ({"type": "STRING", "pattern": "[a-z]"}, "3", "3"),
        ({"type": "boolean"}, "True", True),
        ({"maximum": 2, **INTEGER}, "3", 3),
        ({"type": "array", "items": TEXT}, '["3.10"]', ["3.10"]),
        # These say nothing of the type.
        (True, "3", 3),
        ({"$ref": "#/$defs/Cycle"}, "3", 3),
        ({"$ref": "#/$defs/Missing"}, "3", 3),
        ({"$ref": "other.json"}, "3", 3),
        ({"type": "float", "anyOf": 7, "$ref": 7}, "3", 3),
    ],
)
def test_a_values_type_follows_its_schema(schema, text, expected):
    value = value_of(text, {"properties": {"x": schema}})
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/$defs/Note"},
        {"allOf": [{"properties": {"x": {"description": "A."}}}, {"$ref": "#/$defs/Note"}]},
        {"oneOf": [{"properties": {"y": INTEGER}}, {"properties": {"x": TEXT}}]},
        {"additionalProperties": TEXT},
        {"patternProperties": {"^x": TEXT}},
    ],
)
def test_the_parameters_may_be_put_together_from_parts(parameters):
    assert value_of("3.10", parameters) == "3.10"


def test_the_schema_also_decides_for_a_tokenizer_with_a_parser_of_its_own():
    from trl.chat_template_utils import add_response_schema

    tokenizer = tokenizer_for((files("trl") / "chat_templates/qwen3_5_think.jinja").read_text())
    assert add_response_schema(tokenizer).response_template
    call_format = context_for(tokenizer).template.call_format
    assert value_of("3.10", {"properties": {"x": {"$ref": "#/$defs/Text"}}}, call_format) == "3.10"


@pytest.mark.parametrize("name", ["json", "qwen2_5", "qwen3_coder", "glm4moe", "python"])
def test_tags_in_an_argument_are_text(name):
    call_format, tools = format_of(name), tools_with({"properties": {"x": TEXT, "n": INTEGER}})
    texts = [
        'A "</tool_call>" \\ ends it.',
        "A <tool_call> opens it.",
        "So do </parameter>, </arg_value> and </function> here.",
        "Reason after <think> first.",
        "Reason up to </think> first.",
        "Reason <think>so</think> first.",
        f"Write {call_format.write([write_call('note', {'x': 'a', 'n': 1})])} here.",
    ]
    for text in texts:
        made = [("note", {"x": text, "n": 2}), ("note", {"x": "b"})]
        reply = call_format.write([write_call(*call) for call in made])
        for reasoning in ("", "<think>Hm.</think>"):
            found = call_format.read(reasoning + reply, tools, False)
            assert list(map(read_call, found.values())) == made


def test_a_call_without_tags_may_hold_them():
    call = write_call("note", {"x": "<tool_call>{}</tool_call>"})
    assert CallFormat().read(call, (), False) == {0: call}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("json", ('"a"', '"a')),
        ("tags", ("</function>", "")),
        ("tags", ("</parameter>", "</parameter>,")),
    ],
)
def test_a_malformed_call_does_not_swallow_the_next(name, damage):
    call_format, good = format_of(name), write_call("note", {"x": "b"})
    reply = call_format.write([write_call("note", {"x": "a"}), good]).replace(*damage, 1)
    first, second = call_format.read(reply, tools_with({}), False).values()
    assert not is_well_formed(first) and second == good
