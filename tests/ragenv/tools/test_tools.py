import threading
from typing import Literal

import pytest

from ragenv import Outage, UsageError
from ragenv.chat.calls import CallError, function_schema
from ragenv.config import EnvSettings
from ragenv.rollout import Ending
from ragenv.sandbox import SandboxSettings
from ragenv.tools import Tool, ToolResult, function_tool
from ragenv.tools.loading import load_tools
from ragenv.tools.toolbox import Toolbox
from tests.scripted import run

EVENTS = []


def convert(amount: float, unit: Literal["m", "km"] = "m") -> dict:
    """Converts to metres.

    Args:
        amount: How much
    """
    return {"m": 1 / (1 / amount) * (1000 if unit == "km" else 1)}


class Counter(Tool):
    schema = function_schema("count", "Counts.", by="How far")

    def create(self, start=0, **kwargs):
        EVENTS.append("create")
        return [start]

    def execute(self, state, arguments, scale=1, **kwargs):
        if arguments["by"] == "outage":
            raise Outage("The counter is down.")
        if arguments["by"] == "hang":
            threading.Event().wait(30)
        state[0] += int(arguments["by"]) * scale
        return ToolResult(str(state[0]), reward=0.5)

    def release(self, state, **kwargs):
        EVENTS.append("release")


class VerlStyle:
    def __init__(self, config, tool_schema):
        self.prefix = config["prefix"] + tool_schema.function.name

    async def create(self, instance_id=None, **kwargs):
        return "id7", None

    async def execute(self, instance_id, parameters, **kwargs):
        return f"{self.prefix} {instance_id} {parameters['text']}", 0.25, {}

    async def release(self, instance_id, **kwargs):
        EVENTS.append(instance_id)


def test_a_typed_function_gives_its_schema_and_checks_its_arguments():
    tool = function_tool(convert)
    assert tool.schema["function"] == {
        "name": "convert",
        "description": "Converts to metres.",
        "parameters": {
            "type": "object",
            "properties": {
                "amount": {"type": "number", "description": "How much"},
                "unit": {"type": "string", "enum": ["m", "km"], "default": "m"},
            },
            "required": ["amount"],
        },
    }
    box = Toolbox([tool])
    assert box.call("convert", {"amount": "2", "unit": "km"}).text == '{"m": 2000.0}'
    assert box.call("convert", {"amount": 0}).text.startswith("error: ZeroDivisionError")
    with pytest.raises(CallError, match=r"'unit' is wrong: 'mile' is not one of \['m', 'km'"):
        box.call("convert", {"amount": 1, "unit": "mile"})
    with pytest.raises(UsageError, match="typed parameter for 'x'"):
        function_tool(lambda x: x)


def test_each_episode_has_its_own_state_and_its_rows_arguments():
    switches = {"count": {"create_kwargs": {"start": 10}, "execute_kwargs": {"scale": 2}}}
    tools = [Counter()]
    one, other = Toolbox(tools, switches), Toolbox(tools)
    assert [box.call("count", {"by": 1}).text for box in (one, other, one)] == ["12", "1", "14"]


@pytest.mark.parametrize(
    ("by", "ending", "score", "error"),
    [
        ("1", Ending.TURN_LIMIT, 1, None),
        ("outage", Ending.ERROR, 0, "The counter is down."),
        ("hang", Ending.ERROR, 0, "A call took over 0.5 s."),
    ],
)
def test_tools_in_an_episode(tokenizer, by, ending, score, error):
    EVENTS.clear()
    seconds = 0.5 if by == "hang" else 60
    env = EnvSettings(id="ragenv/Calculator-v0", options={"tools": [Counter]}, seconds=seconds)
    reply = f'{{"name": "count", "arguments": {{"by": "{by}"}}}}<|im_end|>'
    [episode], *_ = run(tokenizer, [reply], env, context={"think": False}, turn={"max_turns": 2})
    assert (episode.ending, episode.score, episode.error) == (ending, score, error)
    assert ["create", "release"][: 1 + (by != "hang")] == EVENTS


def item(class_name, name, parameter, config=""):
    return f"""
  - class_name: {class_name}
    config: {{type: native{config}}}
    tool_schema:
      type: function
      function:
        name: {name}
        description: Mine.
        parameters: {{type: object, properties: {{{parameter}: {{type: string}}}}}}"""


def test_a_yaml_file_of_verls_shape(tmp_path):
    recipe = item("recipe.calculator.calculator_tool.CalculatorTool", "calculator", "expression")
    (tmp_path / "mine.py").write_text(f"from {__name__} import VerlStyle")
    own = item(f"{tmp_path}/mine.py:VerlStyle", "echo", "text", ", prefix: my-")
    (tmp_path / "tools.yaml").write_text(f"tools:{recipe}{own}")
    box = Toolbox(load_tools([str(tmp_path / "tools.yaml")], SandboxSettings()))
    assert box.tools["calculator"].schema["function"]["description"] == "Mine."
    assert box.call("calculator", {"expression": "6*7"}).text == "42"
    assert box.call("echo", {"text": "hi"}) == ToolResult("my-echo id7 hi", 0.25)
    box.close()
    assert EVENTS[-1] == "id7"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tool: []", "list under 'tools'"),
        ("tools: [{config: {}}]", "tool 1: it has no class_name"),
        ("tools: [{class_name: no.such.Tool}]", "Cannot import no.such"),
        ("tools: [{class_name: calculator, config: {type: mcp}}]", "only native"),
        ("tools: [{class_name: calculator, tool_schema: {}}]", "function.name"),
        ("tools: [{class_name: calculator}, {class_name: calculator}]", "Two tools"),
    ],
)
def test_bad_tool_files(tmp_path, text, cause):
    (tmp_path / "tools.yaml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        load_tools([str(tmp_path / "tools.yaml")], SandboxSettings())


class ReadsOneKeyword(VerlStyle):
    async def create(self, instance_id=None, **kwargs):
        return kwargs.get("create_kwargs", {}).get("truth"), None


class NamesOneKeyword(VerlStyle):
    async def create(self, instance_id=None, create_kwargs=None):
        return create_kwargs["truth"]


class NamesEachKeyword(VerlStyle):
    async def create(self, instance_id=None, truth=None):
        return truth


@pytest.mark.parametrize("name", ["ReadsOneKeyword", "NamesOneKeyword", "NamesEachKeyword"])
def test_both_of_verls_ways_to_pass_create_kwargs(tmp_path, name):
    own = item(f"{__name__}:{name}", "echo", "text", ", prefix: my-")
    (tmp_path / "tools.yaml").write_text(f"tools:{own}")
    tools = load_tools([str(tmp_path / "tools.yaml")], SandboxSettings())
    box = Toolbox(tools, {"echo": {"create_kwargs": {"truth": 42}}})
    assert box.call("echo", {"text": "hi"}).text == "my-echo 42 hi"
