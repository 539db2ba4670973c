"""Players that follow a script, such as the oracle, in place of a model."""

import bisect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ragenv.chat import calls
from ragenv.chat.format import ChatFormat
from ragenv.chat.message import NO_PROMPT, Chat, ContextFull, Earlier, Message, Prompt
from ragenv.chat.renderer import Renderer
from ragenv.config import ContextSettings
from ragenv.rollout.context import ContextManager
from ragenv.rollout.episode import Reply, Stop, stored_prompt
from ragenv.rollout.instance import Instance
from ragenv.rollout.model import Completion, Model, TokenModel
from ragenv.rollout.sampling import Request, Sampling

Script = Callable[[Instance, int], Awaitable[str | Sequence[str]]]
"""Is given an episode and the turn's seed. Returns the next reply's text, or its actions."""


async def oracle(instance: Instance, seed: int) -> Sequence[str]:
    plan = await instance.call(instance.game.solve)
    return instance.game.portion(plan or [])


@dataclass(frozen=True)
class TextPlayer:
    """Follows a script with no tokenizer, so its turns hold no ids."""

    script: Script
    settings: ContextSettings

    def model_for(self, instance: Instance) -> Model:
        game = instance.game
        settings = self.settings.updated(game.settings.context)
        return _TextModel(ChatFormat(settings, game.tools is not None), self.script, instance)


class _TextModel(Model):
    def __init__(self, chat_format: ChatFormat, script: Script, instance: Instance) -> None:
        super().__init__(chat_format)
        self._script, self._instance = script, instance

    async def reply(self, chat: Chat) -> Completion:
        content = await self._script(self._instance, chat.seed)
        return self.completion_of(chat, _as_text(content, chat, self.format), Stop.END_TOKEN)


@dataclass(frozen=True)
class TokenPlayer:
    """Follows a script in the very tokens that a sampler would have seen and produced."""

    script: Script
    context: ContextManager
    summary: Callable[[Instance], str | None] = lambda _: None
    """Gives the text of a summary that is due. By default a summary lists the latest actions."""

    def model_for(self, instance: Instance) -> Model:
        game = instance.game
        renderer = self.context.renderer(game.settings.context, has_tools=game.tools is not None)

        async def sample(chat: Chat, request: Request) -> Reply:
            if chat.asks_for_summary:
                text = self.summary(instance) or _latest_actions(instance, renderer, request)
                return _as_sampled(renderer, text, request)
            content = await self.script(instance, chat.seed)
            text = _as_text(content, chat, renderer.format)
            start = renderer.reply_start(chat)
            if renderer.forced_start(chat) or not (start or isinstance(content, str)):
                # The prompt has gone past the reasoning already.
                text = text.removeprefix(renderer.format.dialect.thought(""))
            return _as_sampled(renderer, _after(chat.prefill or start, text, renderer), request)

        return TokenModel(renderer, sample, Sampling(), instance.turns, instance.slot.group)


def transcribe(
    renderer: Renderer, messages: tuple[Message, ...], tools: tuple[str, ...] | None
) -> Iterator[tuple[Prompt, Reply]]:
    """The turns of a finished chat, in the ids that it would have if it were played.

    It stops before a turn that does not fit in the context.
    """
    dialect, max_tokens = renderer.format.dialect, renderer.format.settings.max_tokens
    earlier = None
    for index, message in enumerate(messages):
        if message.role != "assistant" or index == 0:
            continue
        chat = Chat(messages[:index], tools, earlier=earlier)
        text = renderer.format.text_of(message)
        try:
            prompt = renderer.render(chat, opens_reply=text.startswith(dialect.opening))
        except ContextFull:
            return
        room = max(max_tokens - len(prompt.ids), 0)
        request = Request(prompt.ids, room, Sampling(), 0, renderer.end_ids, dialect.stop_strings)
        reply = _as_sampled(renderer, _after(renderer.reply_start(chat), text, renderer), request)
        if reply.stop is Stop.LENGTH:
            return
        prompt = replace(prompt, observed=0)
        yield stored_prompt(prompt, earlier.prompt if earlier else NO_PROMPT), reply
        earlier = Earlier(prompt.followed_by(reply.ids), index + 1)


def _latest_actions(instance: Instance, renderer: Renderer, request: Request) -> str:
    """A script's summary, which has the form of one: as many of the latest actions as fit."""
    actions = [action for turn in instance.turns for action in turn.outcome.executed]

    def text_from(first: int) -> str:
        return f"My latest actions: {', '.join(actions[first:])}" if actions[first:] else ""

    def fits(first: int) -> bool:
        return len(renderer.encode(text_from(first))) < request.max_tokens

    return text_from(bisect.bisect(range(len(actions)), False, key=fits))


def _as_text(content: str | Sequence[str], chat: Chat, chat_format: ChatFormat) -> str:
    """An action such as `{"name": "Ada"}` is written as a call only if the chat has that tool."""
    if isinstance(content, str):
        return content
    offered = calls.tool_names(chat.tools or ())
    if chat_format.has_tools and not any(calls.called_tool(each) in offered for each in content):
        return chat_format.dialect.thought("") + "\n".join(content)
    return chat_format.dialect.write(content)


def _after(start: str, text: str, renderer: Renderer) -> str:
    """The part of a reply's `text` that follows the `start` which the prompt holds."""
    if start and not text.startswith(start):  # A template may open `<think>` with a line break.
        start = renderer.format.dialect.opening
    return text.removeprefix(start)


def _as_sampled(renderer: Renderer, text: str, request: Request) -> Reply:
    """The reply that a sampler would have given to the request, if it had written `text`."""
    grammar = request.grammar
    if grammar:
        actions = renderer.format.dialect.read(text, "auto", cut_off=False).actions or ("",)
        own = renderer.grammar(actions, len(actions))
        ids = sum(own.later[1:], own.first[0])
        stop = Stop.END_TOKEN if grammar.allowed(ids) else Stop.COMPLETE
    else:
        ids = renderer.encode(text)
        stopped = any(string in text for string in request.stop_strings)
        stop = Stop.STOP_STRING if stopped else Stop.END_TOKEN
    if stop is Stop.END_TOKEN or not ids:
        ids += renderer.end_of(text)
    if len(ids) > request.max_tokens:
        ids, stop = ids[: request.max_tokens], Stop.LENGTH
    allowed = tuple(grammar.allowed(ids[:n]) for n in range(len(ids))) if grammar else None
    return Reply(ids, (0.0,) * len(ids), stop, allowed)
