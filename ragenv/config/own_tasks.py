"""Refuses settings that would do nothing for the user's own agent or questions."""

from collections.abc import Mapping

from ragenv.config.settings import ContextSettings, EnvSettings, JudgeSettings

AGENT_PRESET, AGENT_ENV = "agent", "ragenv.endpoint:AgentEnv"

_DECIDED_BY_THE_AGENT = (
    "dialect", "restrict_actions", "system_message", "observations", "turn_separator", "history_window",
    "max_first_tokens", "max_episode_tokens", "max_observation_tokens", "overflow",
)  # fmt: skip


def check_own_tasks(
    envs: Mapping[str, EnvSettings], context: ContextSettings, judge: JudgeSettings | None
) -> None:
    """For validators: raises `ValueError`."""
    for tag, env in envs.items():
        if env.id == AGENT_ENV:
            _check_agent(tag, env, context.updated(env.context))
        options = env.options
        is_ungraded = env.id == "ragenv/QA-v0" and options.get("match") == "none"
        has_reward = options.get("reward_function") or options.get("rewards")
        if is_ungraded and not has_reward and (judge is None or judge.success_at is None):
            raise ValueError(
                "With options.match=none, nothing says which answers are good. Set a judge, with "
                "judge.success_at, or a reward function."
            )


def _check_agent(tag: str, env: EnvSettings, context: ContextSettings) -> None:
    usual = ContextSettings()
    changed = [
        f"context.{name}"
        for name in _DECIDED_BY_THE_AGENT
        if getattr(context, name) != getattr(usual, name)
    ]
    if env.instructions is not None or env.extra_instructions:
        changed.append(f"envs.{tag}.instructions")
    if changed:
        raise ValueError(f"{changed[0]} cannot be set: an agent writes its own messages.")
