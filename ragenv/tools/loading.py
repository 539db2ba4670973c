"""Turns the entries of a `tools` setting into tools."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from ragenv.config.loader import is_yaml, read_layer
from ragenv.errors import UsageError, first_line, suggest
from ragenv.sandbox import SandboxSettings
from ragenv.tools import python
from ragenv.tools.calculator import AnswerChecker, Calculator
from ragenv.tools.mcp import McpSettings, mcp_tools
from ragenv.tools.protocol import Tool, ToolResult, awaited, function_tool
from ragenv.tools.remote import RemoteTool, ToolServerSettings, connect
from ragenv.tools.search import Search, SearchSettings
from ragenv.user.code import UserCode, current_user_code
from ragenv.user.imports import load_object
from ragenv.user.metrics import numbers_in

_BUILT_IN: dict[str, Callable[[SandboxSettings], Tool]] = {
    "calculator": lambda _: Calculator(),
    "calc_gsm8k_reward": lambda _: AnswerChecker(),
    "python": python.Python,
}
_VERL_CLASSES = {"CalculatorTool": "calculator", "Gsm8kTool": "calc_gsm8k_reward"}


def load_tools(
    entries: Sequence[Any], sandbox: SandboxSettings, server: ToolServerSettings | None = None
) -> list[Tool]:
    """An entry is a built-in name, an import path, a YAML file, a `Tool`, a typed function, or a
    mapping that describes an MCP server or a search tool.

    With a `server`, each tool runs there, unless it sees the answer or the episode's state. A name
    may then be one that only the server knows.
    """
    tools: list[Tool] = []
    client = connect(server) if server else None
    if client and sandbox.persistent and not client.persistent:
        raise UsageError("sandbox.persistent is the tool server's to set: give it to ragenv serve.")
    for entry in entries:
        schemas = {"python": python.SCHEMA, **client.schemas} if client else {}
        if client and isinstance(entry, str) and entry in schemas.keys() - {"calc_gsm8k_reward"}:
            tools.append(RemoteTool(schemas[entry], client))
            continue
        for tool in _tools_of(entry, sandbox):
            stays_here = tool.sees_answer or tool.sees_state
            tools.append(RemoteTool(tool.schema, client) if client and not stays_here else tool)
    names = [tool.name for tool in tools]
    if len(set(names)) < len(names):
        raise UsageError(f"Two tools have the name '{max(names, key=names.count)}'.")
    return tools


def _tools_of(entry: Any, sandbox: SandboxSettings) -> Sequence[Tool]:
    if isinstance(entry, str):
        return _named(entry, sandbox, current_user_code())
    if not isinstance(entry, Mapping):
        return [_as_tool(entry)]
    if "mcp" in entry:
        return mcp_tools(McpSettings.parse(entry))
    if "search" in entry:
        return [_search(SearchSettings.parse(entry), current_user_code())]
    raise UsageError(f"The tool {dict(entry)} must have the key 'mcp' or 'search'.")


@functools.lru_cache(maxsize=4)
def _search(settings: SearchSettings, _call: UserCode) -> Tool:
    return Search(settings)


@functools.lru_cache(maxsize=64)
def _named(entry: str, sandbox: SandboxSettings, _call: UserCode) -> list[Tool]:
    """A run's environments share each tool. A later `_call` loads it anew, as it may have been edited."""
    if entry in _BUILT_IN:
        return [_BUILT_IN[entry](sandbox)]
    if is_yaml(entry):
        return _from_yaml(Path(entry), sandbox)
    if not {":", "."} & set(entry):
        raise UsageError(
            f"Unknown tool '{entry}'. {suggest(entry, _BUILT_IN)} Your own is module:name, "
            "file.py:name or a YAML file."
        )
    return [_as_tool(load_object(entry))]


def _as_tool(thing: Any) -> Tool:
    if isinstance(thing, type) and issubclass(thing, Tool):
        thing = _shared_instance(cast(Any, thing))
    elif inspect.isfunction(thing) or inspect.ismethod(thing):
        thing = function_tool(thing)
    if not isinstance(thing, Tool):
        raise UsageError(f"{thing!r} is neither a ragenv.tools.Tool nor a function.")
    _check_schema(getattr(thing, "schema", None), type(thing).__name__)
    return thing


@functools.lru_cache(maxsize=64)
def _shared_instance(tool_class: type[Tool]) -> Tool:
    return tool_class()


def _from_yaml(path: Path, sandbox: SandboxSettings) -> list[Tool]:
    items = read_layer(path).get("tools")
    if not isinstance(items, list) or not items:
        raise UsageError(f"{path} must hold a list under 'tools'.")
    tools = []
    for number, item in enumerate(items, start=1):
        try:
            tools.append(_from_item(item, sandbox))
        except Exception as error:  # The class is the user's code.
            raise UsageError(f"{path}, tool {number}: {first_line(error)}") from error
    return tools


def _from_item(item: Any, sandbox: SandboxSettings) -> Tool:
    keys = ("class_name", "config", "tool_schema")
    if not isinstance(item, dict) or not isinstance(item.get("class_name"), str):
        raise UsageError("it has no class_name.")
    if unknown := item.keys() - keys:
        raise UsageError(f"unknown key '{min(unknown)}'. {suggest(min(unknown), keys)}")
    name, config = item["class_name"], item.get("config") or {}
    schema: Any = item.get("tool_schema")
    if config.get("type", "native") != "native":
        raise UsageError(f"config.type is {config['type']}, and only native tools are supported.")
    if schema is not None:
        _check_schema(schema, "tool_schema")
    built_in = _VERL_CLASSES.get(name.replace(":", ".").rpartition(".")[2], name)
    thing: Any = _BUILT_IN[built_in](sandbox) if built_in in _BUILT_IN else load_object(name)
    if isinstance(thing, type) and Tool not in thing.__mro__:
        _check_schema(schema, "tool_schema")
        return _VerlTool(thing(config, _Attributes(schema)), schema)
    if isinstance(thing, type):
        thing = thing(**{key: value for key, value in config.items() if key != "type"})
    if schema is None:
        return _as_tool(thing)
    tool = thing if isinstance(thing, Tool) else _as_tool(thing)
    if built_in in _BUILT_IN:
        [needed] = tool.schema["function"]["parameters"]["required"]
        parameters = schema["function"].get("parameters") or {}
        if needed not in (parameters.get("properties") or {}):
            raise UsageError(f"the tool's parameter must be called '{needed}'.")
    tool.schema = schema
    return tool


def _check_schema(schema: Any, owner: str) -> None:
    function = schema.get("function") if isinstance(schema, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise UsageError(f"{owner} needs a schema with function.name.")


class _Attributes(SimpleNamespace):
    """A schema that reads as verl's pydantic one does."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        nested = {k: _Attributes(v) if isinstance(v, dict) else v for k, v in values.items()}
        super().__init__(**nested, model_dump=lambda **_: dict(values))


class _VerlTool(Tool):
    """A class of verl's shape: async methods that pass an instance id around."""

    def __init__(self, inner: Any, schema: Mapping[str, Any]) -> None:
        self._inner, self.schema = inner, schema

    def create(self, **kwargs: Any) -> Any:
        """verl once spread a row's `create_kwargs` as keywords, and now passes them as one."""
        parameters = inspect.signature(self._inner.create).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        given = kwargs
        if takes_any:
            given = {"create_kwargs": kwargs, **kwargs}
        elif "create_kwargs" in parameters:
            given = {"create_kwargs": kwargs}
        created = awaited(self._inner.create(**given))
        return created[0] if isinstance(created, tuple) else created

    def execute(self, state: Any, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        response, reward, metrics = awaited(self._inner.execute(state, arguments, **kwargs))
        text = str(getattr(response, "text", response) or "")
        images = getattr(response, "image", None) or ()
        numbers = numbers_in(metrics or {})
        return ToolResult(text, float(reward or 0), metrics=numbers, images=images)

    def release(self, state: Any, **kwargs: Any) -> None:
        awaited(self._inner.release(state, **kwargs))
