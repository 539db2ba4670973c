"""An episode as chat messages, and all the words that ragenv adds to it. There are no tokens here."""

from collections.abc import Sequence
from enum import Enum, auto

from ragenv.config import ContextSettings
from ragenv.errors import UsageError
from ragenv.rollout.dialects import (
    END_THINK,
    THINK,
    AnswerTags,
    BareLine,
    CodeFences,
    Dialect,
    FunctionCalls,
)
from ragenv.rollout.episode import Turn
from ragenv.rollout.situation import Briefing, Message, Situation
from ragenv.tools import calls, fences


class NativeCalls(Enum):
    """How the model's own template, or its server, handles tools."""

    NONE = auto()
    TAGGED = auto()
    BARE = auto()


class Conversation:
    dialect: Dialect
    spliced = False
    """Observations continue the reply's own message."""

    def __init__(self, settings: ContextSettings) -> None:
        self._settings = settings

    def oldest(self, now: int) -> int:
        """The first turn that the prompt for turn `now` still holds."""
        raise NotImplementedError

    def opening(
        self, situations: Sequence[Situation], turns: Sequence[Turn], oldest: int
    ) -> tuple[Message, ...]:
        """All that comes before the reply of turn `oldest`."""
        raise NotImplementedError

    def between(
        self, situations: Sequence[Situation], turns: Sequence[Turn], index: int
    ) -> tuple[Message, ...]:
        """What comes between the reply before turn `index` and that turn's own."""
        raise NotImplementedError

    def native_tools(self, briefing: Briefing) -> tuple[str, ...]:
        """The schemas that the template is to show."""
        return ()

    def completed(self, actions: tuple[str, ...], turns: Sequence[Turn]) -> tuple[str, ...]:
        """Code is spliced into one message, so its final answer is all that the model wrote in it."""
        one_message = self.spliced and isinstance(self.dialect, CodeFences)
        if not (one_message and actions) or calls.is_call(actions[0]):
            return actions
        return ("\n".join([*(turn.text for turn in turns), actions[0]]),)

    def messages(self, situations: Sequence[Situation], turns: Sequence[Turn]) -> list[Message]:
        """The chat that asks for the turn after `turns`."""
        oldest = self.oldest(len(turns))
        chat = list(self.opening(situations, turns, oldest))
        for index in range(oldest, len(turns)):
            later = [("assistant", turns[index].text), *self.between(situations, turns, index + 1)]
            chat = extended(chat, later)
        return chat

    def with_system(self, messages: Sequence[Message], addition: str = "") -> tuple[Message, ...]:
        own = messages[0][0] == "system"
        chosen = self._settings.system_message
        parts = (messages[0][1] if own and chosen is None else chosen, addition)
        if parts == (None, ""):
            return tuple(messages)
        return ("system", "\n\n".join(filter(None, parts))), *messages[own:]


def extended(chat: Sequence[Message], later: Sequence[Message]) -> list[Message]:
    """Text for the assistant that follows the assistant's own joins that message."""
    joined = list(chat)
    for role, content in later:
        if role == joined[-1][0] == "assistant":
            joined[-1] = (role, joined[-1][1] + content)
        else:
            joined.append((role, content))
    return joined


def make_conversation(
    settings: ContextSettings, briefing: Briefing | None, native: NativeCalls = NativeCalls.NONE
) -> Conversation:
    has_tools = briefing is not None and briefing.tools is not None
    if settings.dialect in ("answer", "bare") or (settings.dialect == "auto" and not has_tools):
        if has_tools:
            raise UsageError(
                f"context.dialect={settings.dialect} cannot call this environment's tools. Set it "
                "to tool_call or code, for this tag alone under envs.TAG.context."
            )
        return _Game(settings)
    if briefing is not None and not has_tools:
        raise UsageError(f"context.dialect={settings.dialect} needs an environment with tools.")
    return _ToolUse(settings, native)


class _Game(Conversation):
    def __init__(self, settings: ContextSettings) -> None:
        super().__init__(settings)
        kind = BareLine if settings.dialect == "bare" else AnswerTags
        self.dialect = kind(settings.think, settings.action_separator, settings.stop_strings)

    def oldest(self, now: int) -> int:
        return max(0, now + 1 - (self._settings.history_window or now + 1))

    def opening(
        self, situations: Sequence[Situation], turns: Sequence[Turn], oldest: int
    ) -> tuple[Message, ...]:
        situation = situations[oldest]
        briefing = situation.briefing
        if briefing.messages and not oldest:
            return self.with_system(briefing.messages)
        lines = [briefing.instructions, briefing.goal if oldest else ""]
        if situation.actions:
            lines.append(f"Actions: {', '.join(situation.actions)}.")
        if not self._settings.show_status:
            lines.append(self._reply_format(briefing))
        introduction = "".join(f"{line}\n" for line in lines if line)
        return self.with_system(
            [("user", introduction + self._turn(situations, turns, oldest, False))]
        )

    def between(
        self, situations: Sequence[Situation], turns: Sequence[Turn], index: int
    ) -> tuple[Message, ...]:
        changed = situations[index].actions != situations[index - 1].actions
        return (("user", self._turn(situations, turns, index, changed)),)

    def _turn(
        self, situations: Sequence[Situation], turns: Sequence[Turn], index: int, list_actions: bool
    ) -> str:
        situation = situations[index]
        lines = [situation.observation]
        if list_actions and situation.actions:
            lines.append(f"Actions: {', '.join(situation.actions)}.")
        if self._settings.show_status:
            reward = (
                f" Last reward: {round(turns[index - 1].outcome.reward, 4):g}." if index else ""
            )
            status = f"Turn {index + 1}.{reward} Actions left: {situation.actions_left}."
            lines = [status, *lines, self._reply_format(situation.briefing)]
        return "\n".join(lines)

    def _reply_format(self, briefing: Briefing) -> str:
        most = briefing.actions_per_turn
        example = self.dialect.write(["action"] * min(most, 2), "your reasoning")
        form = "." if example == "action" else f", in this form: {example}"
        return (
            f"Reply with one action{form}"
            if most == 1
            else f"Reply with up to {most} actions{form}"
        )


class _ToolUse(Conversation):
    def __init__(self, settings: ContextSettings, native: NativeCalls) -> None:
        super().__init__(settings)
        self._fences: CodeFences | None = None
        if settings.dialect == "code":
            self.dialect = self._fences = CodeFences(settings.think, settings.stop_strings)
            self.spliced = not (settings.observations == "message" or settings.turn_separator)
            native = NativeCalls.NONE
        else:
            tagged = native is not NativeCalls.BARE
            self.dialect = FunctionCalls(settings.think, settings.stop_strings, tagged)
            self.spliced = settings.observations == "spliced"
        self._native = native is not NativeCalls.NONE

    def oldest(self, now: int) -> int:
        return max(0, now - (self._settings.history_window or now))

    def native_tools(self, briefing: Briefing) -> tuple[str, ...]:
        return (briefing.tools or ()) if self._native and self._settings.show_tools else ()

    def opening(
        self, situations: Sequence[Situation], turns: Sequence[Turn], oldest: int
    ) -> tuple[Message, ...]:
        first = situations[0]
        briefing = first.briefing
        chat = list(briefing.messages or [("user", first.observation)])
        asked = max(index for index, (role, _) in enumerate(chat) if role == "user")
        parts = [briefing.instructions, chat[asked][1], *first.results]
        chat[asked] = ("user", "\n".join(filter(None, parts)))
        return self.with_system(chat, self._guidance(briefing))

    def between(
        self, situations: Sequence[Situation], turns: Sequence[Turn], index: int
    ) -> tuple[Message, ...]:
        results = situations[index].results
        if self._settings.turn_separator:
            return (("user", "\n".join(results)),)
        if self._fences and self.spliced:
            return (("assistant", self._fences.splice(turns[index - 1].text, "\n".join(results))),)
        if self._fences:
            return (("user", fences.wrap_output("", "\n".join(results)).strip()),)
        if self._native and not self.spliced:
            return tuple(("tool", result) for result in results)
        text = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)
        return (("assistant", f"\n{text}\n") if self.spliced else ("user", text),)

    def _guidance(self, briefing: Briefing) -> str:
        lines = []
        if briefing.tools and self._settings.show_tools and self._fences:
            lines.append(
                "To run Python, write a ```python block that prints what you need, and then "
                f"{fences.OUTPUT_FENCE} on a new line. The output will follow."
            )
        elif briefing.tools and self._settings.show_tools and not self._native:
            form = f"{calls.OPEN}\n{calls.FORM}\n{calls.CLOSE}"
            lines += ["You have these tools:", *briefing.tools, f"To call one, write:\n{form}"]
        if self._settings.think:
            lines.append(f"First reason between {THINK} and {END_THINK}.")
        return "\n".join(lines)
