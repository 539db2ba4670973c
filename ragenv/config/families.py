"""The libraries whose environments ragenv wraps. `--env FAMILY/MEMBER` names one of them."""

import pkgutil
from typing import NamedTuple


class Family(NamedTuple):
    id: str
    option: str
    """The option that names a member."""
    extra: str
    lister: str
    """The function that lists the members, as `module:name`."""
    network_test: str | None = None
    """The function that says whether a member needs the network, if any does."""

    def members(self) -> list[str]:
        """Raises `UsageError` if that needs an extra which is not installed."""
        return sorted(pkgutil.resolve_name(self.lister)())

    def needs_network(self, member: str) -> bool:
        return bool(self.network_test and pkgutil.resolve_name(self.network_test)(member))


FAMILIES = {
    "babyai": Family("ragenv/BabyAI-v0", "level", "babyai", "ragenv.envs.babyai:levels"),
    "reasoning_gym": Family(
        "ragenv/ReasoningGym-v0", "task", "reasoning-gym", "ragenv.envs.reasoning_gym.library:names"
    ),
    "textarena": Family(
        "ragenv/TextArena-v0",
        "game",
        "textarena",
        "ragenv.envs.textarena.games:names",
        "ragenv.envs.textarena.games:need_of_network",
    ),
    "textworld": Family(
        "ragenv/TextWorld-v0", "challenge", "textworld", "ragenv.envs.textworld.challenges:names"
    ),
}
"""Each key is also the name of a preset."""
