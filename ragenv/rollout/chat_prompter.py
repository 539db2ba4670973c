"""Prompts for chats that ragenv did not lay out itself: an agent's calls, and a warm start's files.

Both go through the same steps, so a warm start teaches the very tokens that the agent will meet.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from ragenv.chat.call_formats import CallFormat
from ragenv.chat.dialects import Demand
from ragenv.chat.reasoning import END_THINK
from ragenv.errors import UsageError
from ragenv.rollout.chat import (
    Answer,
    ChatRequest,
    LimitReached,
    ModelCall,
    Refusal,
    read_reply,
    scripted_reply,
)
from ragenv.rollout.episode import Ending, Ids, Move, Prompt, Reply, Stop, stored_prompt
from ragenv.rollout.prompter import LONGEST_TOKEN, Prompter
from ragenv.rollout.sampling import Request, Sampling
from ragenv.rollout.situation import Briefing, Message
from ragenv.tasks.chats import ChatMessage


class ChatPrompter(Prompter):
    def chat_prompt(self, call: ModelCall) -> Prompt:
        """The prompt for an agent's call, with all its ids, or else a `Refusal`."""
        if call.request.character_count > self._settings.max_tokens * LONGEST_TOKEN:
            raise self._too_long()  # Encoding so much would hold up every other episode.
        try:
            return self._encode_chat(call)
        except UsageError as error:  # A template is free to refuse a message.
            raise Refusal(str(error), param="messages") from None

    def chat_request(
        self, call: ModelCall, sampling: Sampling, affinity: int = 0
    ) -> tuple[Prompt, Request]:
        """Ask for the reply to an agent's call. The prompt holds all the ids."""
        settings, chat = self._settings, call.request
        prompt = self.chat_prompt(call)
        room = settings.max_tokens - len(prompt.ids)
        if room < 1:
            raise self._too_long()
        room = min(room, chat.reply_limit(settings.max_reply_tokens))
        stops = (*self._dialect.stop_strings, *chat.stop_strings)
        if chat.one_call and chat.tools:
            stops += self._call_format.stop_strings()
        request = Request(
            prompt.ids, room, sampling, call.seed, self._end_ids, stops, None, affinity
        )
        return prompt, request

    def chat_answer(self, call: ModelCall, prompt: Prompt, reply: Reply) -> Answer:
        chat = call.request
        forced = self._forced_start(chat)
        start = "" if chat.prefill else forced or self._reply_start
        text, _, call_starts = self._parsed(start, reply.ids, reply.stop, Demand.EITHER, chat.tools)
        clean = self._template.strip_control_tokens(text, self._markers)
        think = self._settings.think and not forced
        read = read_reply(clean, reply.stop, chat, self._call_format, think)
        read = dataclasses.replace(read, prompt_tokens=len(prompt.ids), reply_tokens=len(reply.ids))
        move = Move(prompt, reply, chat.prefill + text, read.calls, call_starts[: len(read.calls)])
        return Answer(move, read)

    def encode_chat_reply(
        self, content: str | Sequence[str], chat: ChatRequest, request: Request
    ) -> Reply:
        """The reply that a sampler would have given to an agent's call."""
        text = scripted_reply(content, chat, self._dialect)
        return self.encode_reply(text.removeprefix(self._forced_start(chat)), request, turn=0)

    def transcribe(
        self, chat: Sequence[ChatMessage], briefing: Briefing
    ) -> Iterator[tuple[Prompt, Reply]]:
        """The turns of a whole chat, in the ids that it would have if it were played.

        It stops before a turn that does not fit in the context.
        """
        history: list[Message] = []
        previous: Ids = ()
        actions: tuple[str, ...] = ()
        for between, text, calls_made in self._conversation.exchanges(chat):
            prefill = self._prefill if text.startswith(self._dialect.opening) else ""
            history += between
            if previous and self.history == "append":
                ids = previous + self._after_chat_reply(previous, actions, between, prefill)
            else:
                ids = self._rendered(history, briefing, prefill)
            room = self._settings.max_tokens - len(ids)
            if room < 1:
                return
            request = Request(ids, room, Sampling(), 0, self._end_ids, self._dialect.stop_strings)
            reply = self.encode_reply(text, request, turn=0)
            if reply.stop is Stop.LENGTH:
                return
            yield stored_prompt(ids, previous, observed=0), reply
            previous, actions = ids + reply.ids, calls_made
            history.append(("assistant", text))

    @property
    def _call_format(self) -> CallFormat:
        return self._template.call_format

    def _encode_chat(self, call: ModelCall) -> Prompt:
        chat, earlier = call.request, call.earlier
        messages = self._conversation.laid_out(chat.messages)
        forced = self._forced_start(chat)
        prefill = self._prefill
        if forced and self._settings.think:  # The reasoning that the prompt opens stays empty.
            prefill += END_THINK
        if earlier is None or self.history == "rerender":
            ids, observed = self._rendered(messages, call.briefing, prefill), 0
        else:
            known = chat.messages[: earlier.message_count]
            added = tuple(messages[len(self._conversation.laid_out(known)) :])
            bridge = self._after_chat_reply(earlier.ids, known[-1].calls, added, prefill)
            ids, observed = earlier.ids + bridge, len(bridge)
        forced_ids = self._template.encode(forced, frozenset() if chat.prefill else self._markers)
        return Prompt(ids + forced_ids, False, observed and observed + len(forced_ids))

    def _forced_start(self, chat: ChatRequest) -> str:
        """The start of the reply, if the request decides it: a prefill, or a required call's opening."""
        if chat.tool_choice == "required":
            return self._call_format.opening(chat.required_tool)
        return chat.prefill

    def _rendered(self, messages: Sequence[Message], briefing: Briefing, prefill: str) -> Ids:
        conversation = self._conversation
        guidance = conversation.guidance(briefing) if briefing.tools else ""
        chat = conversation.with_system(messages, guidance)
        tools = conversation.native_tools(briefing)
        return self._template.prompt(chat, tools, prefill, self._markers)

    def _after_chat_reply(
        self, reply: Ids, actions: Sequence[str], messages: tuple[Message, ...], prefill: str
    ) -> Ids:
        if actions and messages:
            return self._after_reply(reply, actions, messages, prefill)
        bridge = self._template.bridge(messages, prefill)
        already_ended = bridge[0] == reply[-1]
        return bridge[1:] if already_ended else bridge

    def _too_long(self) -> LimitReached:
        return LimitReached(
            Ending.CONTEXT_LIMIT,
            # Clients know this error by its words, which are those of Anthropic and of OpenAI.
            "The prompt is too long: this model's maximum context length is "
            f"{self._settings.max_tokens} tokens (context.max_tokens).",
        )
