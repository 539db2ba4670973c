"""Plays tool calls as each chat template in a folder writes them, and checks what the tool receives.

    pip download --no-deps trl==1.20.0 && unzip trl-1.20.0-*.whl 'trl/chat_templates/*'
    python -m benchmarks.chat_templates trl/chat_templates

No model's own tokenizer is used. Each template gets the tiny one, with the tags that look like control
tokens added to it. A case passes if the tool gets the same arguments, and if the next prompt shows its
results.
"""

import argparse
import asyncio
import json
import re
from pathlib import Path
from typing import Any

from ragenv.config import ContextSettings, EnvSettings, StreamSettings
from ragenv.rollout import ContextManager, EnvStateManager, Reply, Request, Stop, play
from ragenv.tools import Tool
from ragenv_train.models.tiny import tiny_tokenizer

Arguments = dict[str, Any]

PROGRAM = (
    'def f(xs, sep=", "):\n    """Joins."""\n    return sep.join(f"{x!r}\\n" for x in xs if x < 3)'
)
CASES: dict[str, list[Arguments]] = {
    "one call": [{"code": "6*7"}],
    "two calls": [{"code": "1+1"}, {"code": "2+2"}],
    "numbers": [{"code": "12", "count": 3, "share": -0.5}],
    "objects": [{"options": {"path": "a/b", "sizes": [1, 2], "deep": {"on": False}}, "code": "x"}],
    "multi-line code": [{"code": PROGRAM, "count": 1}],
}
TYPES = {"code": "string", "count": "integer", "share": "number", "options": "object"}
CONTROL_TOKEN = re.compile(r"<[|\uff5c][^<>\s{}]*>|<[^<>\s{}]*\|>|\[/?[A-Z_]{4,}\]|</s>")
QUESTION = {"role": "user", "content": "Go on."}


class Recorder(Tool):
    blocking = False

    def __init__(self) -> None:
        properties = {name: {"type": kind, "description": name} for name, kind in TYPES.items()}
        parameters = {"type": "object", "properties": properties, "required": ["code"]}
        function = {"name": "run_it", "description": "Runs.", "parameters": parameters}
        self.schema = {"type": "function", "function": function}
        self.received: list[Arguments] = []

    def execute(self, state: Any, arguments: Arguments, **kwargs: Any) -> str:
        self.received.append(arguments)
        return f"Result{len(self.received)}"


class Speaker:
    """A model that writes `text` until its first end token, and then gives an answer."""

    def __init__(self, tokenizer: Any, text: str) -> None:
        self._tokenizer, self._text = tokenizer, text
        self.prompts: list[str] = []

    async def sample(self, request: Request) -> Reply:
        text = "\\boxed{1}" if self.prompts else self._text
        self.prompts.append(self._tokenizer.decode(list(request.prompt_ids)))
        ids = [
            *self._tokenizer.encode(text, add_special_tokens=False),
            self._tokenizer.eos_token_id,
        ]
        length = 1 + next(index for index, id in enumerate(ids) if id in request.end_ids)
        return Reply(tuple(ids[:length]), (0.0,) * length, Stop.END_TOKEN)


def tokenizer_for(template: str) -> Any:
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(CONTROL_TOKEN.findall(template))), special_tokens=True)
    return tokenizer


def as_written(tokenizer: Any, calls: list[Arguments]) -> str | None:
    """The reply that makes these calls, from transformers alone. None if the template cannot."""
    options = {"tools": [Recorder().schema], "tokenize": False, "enable_thinking": False}
    for form in (dict, json.dumps):
        functions = [{"name": "run_it", "arguments": form(each)} for each in calls]
        made = [
            {"id": f"abcdefgh{number}", "type": "function", "function": function}
            for number, function in enumerate(functions)
        ]
        try:
            chat = [QUESTION, {"role": "assistant", "content": "", "tool_calls": made}]
            whole = tokenizer.apply_chat_template(chat, **options)
            prompt = tokenizer.apply_chat_template(
                [QUESTION], add_generation_prompt=True, **options
            )
        except Exception:  # A template may raise anything.
            continue
        whole, prompt = (text.partition(QUESTION["content"])[2] for text in (whole, prompt))
        shared = next(
            prompt[:n] for n in range(len(prompt), -1, -1) if whole.startswith(prompt[:n])
        )
        shared = re.sub(r"<[^>]*$", "", shared)  # Two different tags start alike.
        if whole.count("run_it") >= len(calls):
            return str(whole.removeprefix(shared))
    return None


def round_trips(tokenizer: Any, context: ContextManager, calls: list[Arguments]) -> bool:
    if (text := as_written(tokenizer, calls)) is None:
        return False
    tool, speaker = Recorder(), Speaker(tokenizer, text)
    env = EnvSettings(id="ragenv/Calculator-v0", options={"tools": [tool]})
    with EnvStateManager({"env": env}, StreamSettings(groups=1, group_size=1)) as manager:
        asyncio.run(play(manager, context, speaker))
    results = [f"Result{number + 1}" for number in range(len(calls))]
    return tool.received == calls and all(result in speaker.prompts[-1] for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*.jinja"))
    passed = total = 0
    for path in paths:
        tokenizer = tokenizer_for(path.read_text(encoding="utf-8"))
        # TRL's variants for training write calls as their originals do.
        if path.stem.endswith("_training") or not as_written(tokenizer, CASES["one call"]):
            continue
        context = ContextManager(tokenizer, ContextSettings(think=False, max_reply_tokens=1000))
        failed = [
            name for name, calls in CASES.items() if not round_trips(tokenizer, context, calls)
        ]
        total += 1
        passed += not failed
        for name in failed:
            cause = (
                "is misread" if as_written(tokenizer, CASES[name]) else "cannot be written by it"
            )
            print(f"{path.stem}: the case '{name}' {cause}")
    print(f"{passed} of {total} templates that write tool calls pass all {len(CASES)} cases.")


if __name__ == "__main__":
    main()
