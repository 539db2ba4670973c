"""An episode as chat messages, and all the words that ragenv adds to it. There are no tokens here.

`situations[n]` is what the agent was told before `turns[n]`. The last one has no turn yet.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ragenv.chat import calls, fences
from ragenv.chat.call_formats import CallFormat
from ragenv.chat.dialects import (
    AnswerTags,
    BareLine,
    CodeFences,
    Dialect,
    FunctionCalls,
)
from ragenv.chat.reasoning import END_THINK, THINK
from ragenv.config import ContextSettings
from ragenv.errors import UsageError
from ragenv.rollout.episode import Turn
from ragenv.rollout.situation import Briefing, Message, Situation
from ragenv.tasks.chats import ChatMessage


class Exchange(NamedTuple):
    before: tuple[Message, ...]
    """The messages since the reply before."""
    reply: str
    calls: tuple[str, ...]


class Conversation:
    """Lays an episode out as chat messages. `make_conversation` picks the subclass."""

    dialect: Dialect
    spliced = False
    """Whether an observation continues the message of the reply before it."""
    call_format: CallFormat | None = None
    """How tool calls are written, in the dialect `tool_call`."""

    def __init__(self, settings: ContextSettings) -> None:
        self._settings = settings

    def oldest_turn(self, turn: int) -> int:
        """The first turn that the history window keeps in the prompt for `turn`."""
        raise NotImplementedError

    def first_messages(
        self, situations: Sequence[Situation], turns: Sequence[Turn], oldest: int
    ) -> tuple[Message, ...]:
        """The messages that come before the reply of turn `oldest`."""
        raise NotImplementedError

    def observation_messages(
        self, situations: Sequence[Situation], turns: Sequence[Turn], index: int
    ) -> tuple[Message, ...]:
        """The messages between the replies of turns `index - 1` and `index`."""
        raise NotImplementedError

    def native_tools(self, briefing: Briefing) -> tuple[str, ...]:
        """The schemas that the chat template is to show."""
        shown = self._settings.show_tools and self.call_format and self.call_format.shows_tools
        return (briefing.tools or ()) if shown else ()

    def result_messages(self, reply: str, results: Sequence[str]) -> tuple[Message, ...]:
        """The messages that show what the tool calls in `reply` gave."""
        raise NotImplementedError

    def guidance(self, briefing: Briefing) -> str:
        """What the system message must add, so that the model knows how to call the tools."""
        return ""

    def with_whole_answer(self, actions: tuple[str, ...], turns: Sequence[Turn]) -> tuple[str, ...]:
        """Spliced code makes one message of all replies, so a final answer takes in the earlier ones."""
        one_message = self.spliced and isinstance(self.dialect, CodeFences)
        if one_message and actions and not calls.is_call(actions[0]):
            return ("\n".join([*(turn.text for turn in turns), actions[0]]),)
        return actions

    def messages(self, situations: Sequence[Situation], turns: Sequence[Turn]) -> list[Message]:
        """The chat that asks for the turn after `turns`."""
        oldest = self.oldest_turn(len(turns))
        chat = list(self.first_messages(situations, turns, oldest))
        for index in range(oldest, len(turns)):
            append_message(chat, "assistant", turns[index].text)
            for role, content in self.observation_messages(situations, turns, index + 1):
                append_message(chat, role, content)
        return chat

    def exchanges(self, chat: Sequence[ChatMessage]) -> Iterator[Exchange]:
        """Each reply of a chat from elsewhere, with its calls and results in this layout."""
        before: list[Message] = []
        results: list[str] = []
        reply = ""
        for index, (role, text, calls_made) in enumerate(chat):
            if role == "tool" and any(message.calls for message in chat[:index]):
                results.append(text)
                continue
            if results:
                before += self.result_messages(reply, results)
                results = []
            if role != "assistant" or index == 0:
                before.append((role, text))
                continue
            reply = self.dialect.with_calls(text, calls_made) if calls_made else text
            yield Exchange(tuple(before), reply, calls_made)
            before = []

    def laid_out(self, chat: Sequence[ChatMessage]) -> list[Message]:
        """All the messages of a chat from elsewhere, with its calls and results in this layout."""
        messages: list[Message] = []
        for exchange in self.exchanges([*chat, ChatMessage("assistant", "")]):
            messages += [*exchange.before, ("assistant", exchange.reply)]
        return messages[:-1]

    def with_system(self, chat: Sequence[Message], addition: str = "") -> tuple[Message, ...]:
        """`chat` with the system message of the settings in place of its own, plus `addition`."""
        system = self._settings.system_message
        if chat[0][0] == "system":
            system = chat[0][1] if system is None else system
            chat = chat[1:]
        if system is None and not addition:
            return tuple(chat)
        return ("system", "\n\n".join(filter(None, [system, addition]))), *chat


def append_message(chat: list[Message], role: str, content: str) -> None:
    """Add a message. Two from the assistant become one, which is how an observation is spliced."""
    if role == chat[-1][0] == "assistant":
        content = chat.pop()[1] + content
    chat.append((role, content))


def results_in_tags(results: Sequence[str]) -> str:
    """Tools' results as the text of an ordinary message, for a template with no role for them."""
    return "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)


def make_conversation(
    settings: ContextSettings, briefing: Briefing, call_format: CallFormat | None = None
) -> Conversation:
    if briefing.tools is None:
        if settings.dialect in ("tool_call", "code"):
            raise UsageError(f"context.dialect={settings.dialect} needs an environment with tools.")
        return _GameConversation(settings)
    if settings.dialect in ("answer", "bare"):
        raise UsageError(
            f"context.dialect={settings.dialect} cannot call this environment's tools. Set it "
            "to tool_call or code, for this tag alone under envs.TAG.context."
        )
    return _ToolConversation(settings, call_format or CallFormat())


class _GameConversation(Conversation):
    """Without tools: each observation is a user message, and each reply lists actions."""

    def __init__(self, settings: ContextSettings) -> None:
        super().__init__(settings)
        dialect = BareLine if settings.dialect == "bare" else AnswerTags
        self.dialect = dialect(settings.think, settings.action_separator, settings.stop_strings)
        self._introduced = functools.lru_cache(maxsize=4096)(self._introduce)

    def oldest_turn(self, turn: int) -> int:
        window = self._settings.history_window  # A window of 2 at turn 5 keeps turns 4 and 5.
        return max(0, turn + 1 - window) if window else 0

    def first_messages(
        self, situations: Sequence[Situation], turns: Sequence[Turn], oldest: int
    ) -> tuple[Message, ...]:
        situation = situations[oldest]
        briefing = situation.briefing
        if briefing.messages and oldest == 0:
            return self.with_system(briefing.messages)
        return self._introduced(
            self._with_status(situation.observation, situation, turns, oldest),
            briefing.instructions,
            briefing.goal if oldest else "",
            situation.actions,
            briefing.actions_per_turn,
        )

    def observation_messages(
        self, situations: Sequence[Situation], turns: Sequence[Turn], index: int
    ) -> tuple[Message, ...]:
        situation = situations[index]
        text = situation.observation
        if situation.actions and situation.actions != situations[index - 1].actions:
            text += f"\n{_action_list(situation.actions)}"
        return (("user", self._with_status(text, situation, turns, index)),)

    def _introduce(
        self, text: str, instructions: str, goal: str, actions: tuple[str, ...] | None, limit: int
    ) -> tuple[Message, ...]:
        lines = [instructions, goal, _action_list(actions)]
        if not self._settings.show_status:
            lines.append(self._reply_format(limit))
        introduction = "".join(f"{line}\n" for line in lines if line)
        return self.with_system([("user", introduction + text)])

    def _with_status(
        self, text: str, situation: Situation, turns: Sequence[Turn], index: int
    ) -> str:
        if not self._settings.show_status:
            return text
        reward = f" Last reward: {round(turns[index - 1].outcome.reward, 4):g}." if index else ""
        status = f"Turn {index + 1}.{reward} Actions left: {situation.actions_left}."
        return f"{status}\n{text}\n{self._reply_format(situation.briefing.actions_per_turn)}"

    def _reply_format(self, limit: int) -> str:
        amount = "one action" if limit == 1 else f"up to {limit} actions"
        example = self.dialect.write(["action"] * min(limit, 2), "your reasoning")
        form = "." if example == "action" else f", in this form: {example}"
        return f"Reply with {amount}{form}"


def _action_list(actions: tuple[str, ...] | None) -> str:
    return f"Actions: {', '.join(actions)}." if actions else ""


class _ToolConversation(Conversation):
    """With tools: the question stays at the top, and calls and their results follow it."""

    def __init__(self, settings: ContextSettings, call_format: CallFormat) -> None:
        super().__init__(settings)
        if settings.dialect == "code":
            self.dialect = CodeFences(settings.think, settings.stop_strings)
            self.spliced = settings.observations != "message" and not settings.turn_separator
        else:
            self.dialect = FunctionCalls(settings.think, settings.stop_strings, call_format)
            self.spliced = settings.observations == "spliced"
            self.call_format = call_format

    def oldest_turn(self, turn: int) -> int:
        window = self._settings.history_window  # A window of 2 at turn 5 keeps calls 3 and 4.
        return max(0, turn - window) if window else 0

    def first_messages(
        self, situations: Sequence[Situation], turns: Sequence[Turn], oldest: int
    ) -> tuple[Message, ...]:
        first = situations[0]
        chat = list(first.briefing.messages or [("user", first.observation)])
        question = max(index for index, (role, _) in enumerate(chat) if role == "user")
        parts = [first.briefing.instructions, chat[question][1], *first.results]
        chat[question] = ("user", "\n".join(filter(None, parts)))
        return self.with_system(chat, self.guidance(first.briefing))

    def observation_messages(
        self, situations: Sequence[Situation], turns: Sequence[Turn], index: int
    ) -> tuple[Message, ...]:
        return self.result_messages(turns[index - 1].text, situations[index].results)

    def result_messages(self, reply: str, results: Sequence[str]) -> tuple[Message, ...]:
        output = "\n".join(results)
        if self._settings.turn_separator:
            return (("user", output),)
        if isinstance(self.dialect, CodeFences):
            if self.spliced:
                return (("assistant", self.dialect.splice(reply, output)),)
            return (("user", fences.wrap_output("", output).strip()),)
        if self.call_format and self.call_format.shows_results and not self.spliced:
            return tuple(("tool", result) for result in results)
        text = results_in_tags(results)
        return (("assistant", f"\n{text}\n") if self.spliced else ("user", text),)

    def guidance(self, briefing: Briefing) -> str:
        lines = []
        if briefing.tools and self._settings.show_tools and not self.native_tools(briefing):
            if self.call_format is None:
                lines.append(
                    "To run Python, write a ```python block that prints what you need, and then "
                    f"{fences.OUTPUT_FENCE} on a new line. The output will follow."
                )
            else:
                example = self.call_format.example()
                lines += ["You have these tools:", *briefing.tools, "To call one, write:", example]
        if self._settings.think:
            lines.append(f"First reason between {THINK} and {END_THINK}.")
        return "\n".join(lines)
