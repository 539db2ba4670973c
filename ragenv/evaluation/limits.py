"""Counts the episodes that a limit cut short, by the setting that would let them go on."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ragenv.config import ContextSettings, EnvSettings, TurnSettings
from ragenv.config.play import AGENT_ENV
from ragenv.rollout import Ending, Episode, Stop

_OWN_LIMIT = "the environment's own limit"


def limits_met(
    episodes: Sequence[Episode],
    envs: Mapping[str, EnvSettings],
    turn: TurnSettings,
    context: ContextSettings,
    val_max_turns: int | None = None,
) -> dict[str, int]:
    """How many episodes that were not won met each limit, as in `{"turn.max_turns=5": 12}`."""
    counts: Counter[str] = Counter()
    for episode in episodes:
        if not episode.success and episode.ending is not Ending.ERROR:
            met = _limits(episode, envs[episode.tag], turn, context, val_max_turns)
            counts.update(dict.fromkeys(met, 1))
    return dict(counts.most_common())


def describe_limits(limits: Mapping[str, int], episodes: int) -> list[str]:
    return [
        f"{count} of {episodes} episodes were cut short by {limit}."
        for limit, count in limits.items()
    ]


def _limits(
    episode: Episode,
    env: EnvSettings,
    turn: TurnSettings,
    context: ContextSettings,
    val_max_turns: int | None,
) -> Iterator[str]:
    turn, context = turn.updated(env.turn), context.updated(env.context)

    def setting(section: str, key: str, value: int) -> str:
        prefix = f"envs.{episode.tag}." if key in getattr(env, section) else ""
        return f"{prefix}{section}.{key}={value}"

    if episode.ending is Ending.TRUNCATED:
        yield _OWN_LIMIT
    if episode.ending is Ending.ACTION_LIMIT:
        yield f"envs.{episode.tag}.max_actions={env.max_actions}"
    # The last action is often also the last turn, and then both limits must be raised.
    is_last_turn = len(episode.turns) >= (val_max_turns or turn.max_turns)
    if episode.ending is Ending.TURN_LIMIT or (
        episode.ending is Ending.ACTION_LIMIT and is_last_turn
    ):
        own = setting("turn", "max_turns", turn.max_turns)
        yield f"val.max_turns={val_max_turns}" if val_max_turns else own

    room = setting("context", "max_tokens", context.max_tokens)
    if context.max_episode_tokens:
        room += " or " + setting("context", "max_episode_tokens", context.max_episode_tokens)
    if episode.ending is Ending.CONTEXT_LIMIT:
        yield room
    for number, played in enumerate(episode.turns):
        if played.reply.stop is not Stop.LENGTH:
            continue
        length = len(played.reply.ids)  # A reply from an API has no ids to count.
        if not 0 < length < context.max_reply_tokens:
            yield setting("context", "max_reply_tokens", context.max_reply_tokens)
        elif env.id == AGENT_ENV and len(episode.prompt_ids(number)) + length < context.max_tokens:
            yield "the agent's own max_tokens"
        else:
            yield room
