"""The words that ragenv puts around an environment's instructions and observations."""

from collections.abc import Sequence
from dataclasses import dataclass

from ragenv.rollout.dialects import Dialect


@dataclass(frozen=True, slots=True)
class Situation:
    """What the agent is told before a turn."""

    instructions: str
    observation: str
    actions: tuple[str, ...] | None
    """The actions open now, if the environment lists them."""
    actions_left: int
    actions_per_turn: int


class Wording:
    def __init__(self, dialect: Dialect, separator: str, show_status: bool) -> None:
        self._dialect = dialect
        self._separator = separator
        self._show_status = show_status

    def introduction(self, situation: Situation) -> str:
        """What comes before the oldest observation in a prompt."""
        lines = [situation.instructions]
        if situation.actions:
            lines.append(f"Actions: {', '.join(situation.actions)}.")
        if not self._show_status:
            lines.append(self._reply_format(situation))
        return "".join(f"{line}\n" for line in lines if line)

    def turn(self, situations: Sequence[Situation], index: int, last_reward: float | None) -> str:
        """The message that asks for turn `index`."""
        situation = situations[index]
        lines = [situation.observation]
        if index and situation.actions and situation.actions != situations[index - 1].actions:
            lines.append(f"Actions: {', '.join(situation.actions)}.")
        if self._show_status:
            reward = "" if last_reward is None else f" Last reward: {round(last_reward, 4):g}."
            status = f"Turn {index + 1}.{reward} Actions left: {situation.actions_left}."
            lines = [status, *lines, self._reply_format(situation)]
        return "\n".join(lines)

    def _reply_format(self, situation: Situation) -> str:
        if situation.actions_per_turn == 1:
            return f"Reply with one action{self._shown_as('action')}"
        example = self._shown_as(f"action {self._separator} action", always=True)
        return f"Reply with up to {situation.actions_per_turn} actions{example}"

    def _shown_as(self, actions: str, always: bool = False) -> str:
        example = self._dialect.wrap(actions)
        return f", in this form: {example}" if always or example != actions else "."
