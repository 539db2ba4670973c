"""Checks a call's arguments against its tool's JSON Schema, and words a mistake for the model."""

import contextlib
import copy
import functools
import json
import logging
import operator
from collections.abc import Iterable
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from pydantic import ConfigDict, FiniteFloat, TypeAdapter
from referencing import Registry
from referencing.exceptions import Unresolvable

from ragenv.chat.calls import CallError
from ragenv.tools.protocol import Tool

logger = logging.getLogger(__name__)

_ABOUT_OTHER_ARGUMENTS = ("additionalProperties", "unevaluatedProperties")
_CONVERTERS: dict[str, TypeAdapter[Any]] = {
    "string": TypeAdapter(str, config=ConfigDict(coerce_numbers_to_str=True)),
    "integer": TypeAdapter(int),
    "number": TypeAdapter(int | FiniteFloat),
    "boolean": TypeAdapter(bool),
}


def checked_arguments(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments, if they fit the schema. A number and its text may stand for each other."""
    parameters = tool.schema["function"].get("parameters") or {"properties": {}}
    text = json.dumps(parameters, default=dict)
    validator = _validator(tool.name, text, tool.refuses_unlisted_arguments)
    try:
        if mistakes := list(validator.iter_errors(arguments)):
            arguments = copy.deepcopy(arguments)
            _convert(arguments, mistakes)
            mistakes = list(validator.iter_errors(arguments))
    except Unresolvable:  # No other document is fetched, so the tool must check for itself.
        return arguments
    except (RecursionError, OverflowError):
        raise CallError("the arguments are too large or too deeply nested") from None
    if mistakes:
        raise CallError(_explain(tool.name, mistakes))
    return arguments


@functools.lru_cache(maxsize=1024)
def _validator(tool_name: str, schema_text: str, refuses_unlisted: bool) -> Validator:
    schema = json.loads(schema_text)
    kind = validator_for(schema, default=Draft202012Validator)
    # Schemas in use say such things as `type: str`. The rest of such a schema still holds.
    meta = kind(kind.META_SCHEMA, format_checker=kind.FORMAT_CHECKER)
    while (fault := next(meta.iter_errors(schema), None)) and fault.path:
        *parents, keyword = fault.path
        del functools.reduce(operator.getitem, parents, schema)[keyword]
        logger.warning(
            "The tool %s has no valid JSON Schema at %s, so that part is not checked.",
            tool_name,
            fault.json_path,
        )
    if refuses_unlisted and "properties" in schema:
        schema.setdefault("unevaluatedProperties", False)
    return kind(schema, registry=Registry())


def _convert(arguments: Any, mistakes: Iterable[ValidationError]) -> None:
    """Give each value of the wrong type the type that is asked for, where it can be read as one."""
    for mistake in mistakes:
        _convert(arguments, reversed(mistake.context or ()))  # The first alternative wins.
        if mistake.validator != "type" or not mistake.absolute_path:
            continue
        *parents, key = mistake.absolute_path
        holder: Any = functools.reduce(operator.getitem, parents, arguments)
        for name in _types(mistake):
            with contextlib.suppress(KeyError, ValueError):
                holder[key] = _CONVERTERS[name].validate_python(mistake.instance)
                break


def _explain(tool_name: str, mistakes: list[ValidationError]) -> str:
    specific = [each for each in mistakes if each.validator not in _ABOUT_OTHER_ARGUMENTS]
    mistake: Any = best_match(specific or mistakes)
    path = ".".join(map(str, mistake.absolute_path))[:80]
    if path and mistake.validator == "type":
        return f"the argument '{path}' must be of type {' or '.join(_types(mistake))}"
    if not path and mistake.validator == "required":
        missing = next(key for key in mistake.validator_value if key not in mistake.instance)
        return f"{tool_name} needs the argument '{missing}'"
    if not path and mistake.validator in _ABOUT_OTHER_ARGUMENTS:
        listed = mistake.schema.get("properties", {})
        for key in mistake.instance:
            if key not in listed and repr(key) in mistake.message:
                takes = ", ".join(listed) or "none"
                return f"{tool_name} has no argument '{key[:80]}'; it takes: {takes}"
    value = repr(mistake.instance)
    problem = mistake.message.replace(value, value[:80])[:400]
    return (
        f"the argument '{path}' is wrong: {problem}"
        if path
        else f"the arguments are wrong: {problem}"
    )


def _types(mistake: ValidationError) -> list[str]:
    wanted: Any = mistake.validator_value
    return [wanted] if isinstance(wanted, str) else list(wanted)
