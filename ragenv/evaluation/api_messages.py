"""Turns an episode into the messages of a Chat Completions request, and a completion into a reply."""

import json
from collections.abc import Sequence
from typing import Any

from ragenv.api_models.replies import ApiReply
from ragenv.chat import calls
from ragenv.chat.calls import CallError
from ragenv.chat.dialects import AnswerTags, Dialect
from ragenv.chat.reasoning import END_THINK, THINK, in_reasoning
from ragenv.rollout import Stop, Turn
from ragenv.rollout.chat import ChatRequest
from ragenv.rollout.conversation import Conversation
from ragenv.rollout.situation import Situation
from ragenv.tasks.chats import ChatMessage

Completion = dict[str, Any]
"""A line of the log: `text`, `calls`, `cut`, and the token counts `prompt` and `completion`.

It may also have `returned` and `call_extras`: the server's own fields of the message and of each call.
"""


def as_completion(reply: ApiReply) -> Completion:
    return {
        "text": reply.text + reply.refusal,
        "calls": [[call.name, call.arguments] for call in reply.calls],
        "returned": reply.reasoning,
        "call_extras": [call.extra_content for call in reply.calls],
        "cut": reply.is_cut_off,
        "prompt": reply.prompt_tokens,
        "completion": reply.reply_tokens,
    }


def as_sampled(completion: Completion, dialect: Dialect) -> tuple[str, Stop]:
    """The reply as a sampler would give it. An API takes no prefill, and is sent no stop strings."""
    text = completion["text"]
    stop = Stop.LENGTH if completion["cut"] else Stop.END_TOKEN
    for string in dialect.stop_strings:
        if string in text:
            text = text[: text.index(string) + len(string)]
            stop = Stop.STOP_STRING
    shows_reasoning = THINK in text or END_THINK in text
    if isinstance(dialect, AnswerTags) and "<answer>" in text and not shows_reasoning:
        reasoning, tag, rest = text.partition("<answer>")
        text = dialect.thought(reasoning) + tag + rest
    elif not shows_reasoning and (stop is not Stop.LENGTH or completion.get("returned")):
        text = dialect.thought("") + text  # The server keeps the reasoning to itself.
    elif not shows_reasoning and dialect.think:
        text = THINK + text  # It was cut off in reasoning that its template had opened.
    if completion["calls"] and in_reasoning(text, len(text)):
        text += END_THINK  # The server has found these calls outside it.
    return text + calls_in_tags(completion), stop


def calls_in_tags(completion: Completion) -> str:
    """Its tool calls, as a sampler would have written them."""
    return "".join(
        calls.in_tags(f'{{"name": {json.dumps(name)}, "arguments": {arguments or "{}"}}}')
        for name, arguments in completion["calls"]
    )


def of_episode(
    conversation: Conversation,
    situations: Sequence[Situation],
    turns: Sequence[Turn],
    completions: Sequence[Completion],
) -> list[dict[str, Any]]:
    """The chat in the API's form, where calls and their results are not part of a message's text."""
    oldest = conversation.oldest_turn(len(turns))
    first_messages = conversation.first_messages(situations, turns, oldest)
    chat: list[dict[str, Any]] = [{"role": role, "content": text} for role, text in first_messages]
    for index, turn in enumerate(turns[oldest:], start=oldest):
        made = turn.outcome.executed if conversation.call_format else ()
        tool_calls = _tool_calls(made, index, completions[index])
        if tool_calls:
            content = turn.text.partition(calls.OPEN)[0]
            reply = {"role": "assistant", "content": content, "tool_calls": tool_calls}
            chat.append(reply | completions[index].get("returned", {}))
            for call, result in zip(tool_calls, turn.outcome.results, strict=True):
                chat.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        else:
            observations = conversation.observation_messages(situations, turns, index + 1)
            chat.append({"role": "assistant", "content": turn.text})
            chat.append({"role": "user", "content": "\n".join(text for _, text in observations)})
    return chat


def of_chat(chat: Sequence[ChatMessage], completions: Sequence[Completion]) -> list[dict[str, Any]]:
    """The messages of a call that the user's own agent made. `completions` are its earlier replies."""
    messages: list[dict[str, Any]] = []
    unanswered: list[dict[str, Any]] = []
    for index, (role, text, made) in enumerate(chat):
        message: dict[str, Any] = {"role": role, "content": text}
        if made:
            source = next((each for each in reversed(completions) if _has_calls(each, made)), {})
            unanswered = _tool_calls(made, index, source)
            message |= {"tool_calls": list(unanswered), **source.get("returned", {})}
        elif role == "tool" and unanswered:
            message["tool_call_id"] = unanswered.pop(0)["id"]
        messages.append(message)
    return messages


def tool_fields(chat: ChatRequest) -> dict[str, Any]:
    """The fields of a request that say which tools there are, and which must be called."""
    if not chat.tools:
        return {}
    fields: dict[str, Any] = {"tools": list(map(json.loads, chat.tools))}
    if chat.required_tool:
        fields["tool_choice"] = {"type": "function", "function": {"name": chat.required_tool}}
    elif chat.tool_choice != "auto":
        fields["tool_choice"] = chat.tool_choice
    if chat.one_call:
        fields["parallel_tool_calls"] = False
    return fields


def _has_calls(completion: Completion, actions: Sequence[str]) -> bool:
    own = calls.find_calls(calls_in_tags(completion), 0).values()
    well_formed = filter(calls.is_well_formed, own)
    return list(map(calls.read_call, well_formed)) == list(map(calls.read_call, actions))


def _tool_calls(actions: Sequence[str], index: int, completion: Completion) -> list[dict[str, Any]]:
    """A reply's calls; none at all if one is malformed, since a server would refuse it."""
    tool_calls = []
    for number, action in enumerate(actions):
        try:
            name, arguments = calls.read_call(action)
        except CallError:
            return []
        call_id = f"c{index:04d}{number:04d}"
        function = {"name": name, "arguments": json.dumps(arguments)}
        tool_calls.append({"id": call_id, "type": "function", "function": function})
    for call, extra in zip(tool_calls, completion.get("call_extras", ()), strict=False):
        if extra:
            call["extra_content"] = extra
    return tool_calls
