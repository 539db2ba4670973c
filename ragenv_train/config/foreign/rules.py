"""The kinds of rule that translate a foreign key, and the rules that several trainers share.

A foreign key is another trainer's, and a native key is ragenv's. Rules give dotted native keys.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ragenv.config.loader import Layer

ENV = "<env>."
"""A native key that starts with this belongs to the run's one environment."""

AGENT, ROLLOUT = "actor_rollout_ref.agent.", "actor_rollout_ref.rollout."
ACTOR, COSMOS = "actor_rollout_ref.actor.", "train.train_policy."
KL_IN_REWARD = ("algorithm.use_kl_in_reward", "use_kl_in_reward")
KL_IN_LOSS = (f"{ACTOR}use_kl_loss", "use_kl_loss")

_DEFAULT_KL_COEF = 0.001


class ForeignKeys(dict[str, Any]):
    """The foreign keys, dotted. `defaults` has the native settings that they adjust, with `--env`."""

    def __init__(self, values: Mapping[str, Any], defaults: Layer) -> None:
        super().__init__(values)
        self.defaults = defaults

    def first(self, *keys: str, default: Any = None) -> Any:
        """The value of the first of `keys` that is neither missing nor empty."""
        return next((self[key] for key in keys if self.get(key) not in (None, "")), default)

    @property
    def group_size(self) -> int:
        """verl counts batches in prompts, each of which has this many episodes."""
        is_ragen = any(key.startswith(("es_manager", "agent_proxy", "ppo_mini")) for key in self)
        default = 1 if is_ragen else self.defaults.get("train.group_size", 1)
        return int(self.first(f"{ROLLOUT}n", f"{AGENT}n", "rollout_n", default=default))


class NoEffect(NamedTuple):
    reason: str


MICRO_BATCHES = NoEffect("passes are sized by update.micro_batch_tokens")
PLACEMENT = NoEffect("ragenv shards and places its own workers")
UNREAD = NoEffect("their own trainer does not read them")
STORAGE = NoEffect("ragenv keeps its own files")
BUILT_IN = NoEffect("they only select code that ragenv has built in")

Converter = Callable[[Any, ForeignKeys], Layer | None]
"""Gives the native settings for one value, or None if other keys leave it without effect."""

Rule = str | Converter | NoEffect


def under(prefix: str, entries: Mapping[str, Rule]) -> dict[str, Rule]:
    """Keys with spaces between them share a rule, and `*` is a wildcard."""
    return {prefix + key: rule for keys, rule in entries.items() for key in keys.split()}


def apply_rule(rule: str | Converter, value: Any, foreign: ForeignKeys) -> Layer | None:
    """A string names the native keys that take the value as it is, with spaces between them."""
    return dict.fromkeys(rule.split(), value) if isinstance(rule, str) else rule(value, foreign)


def to(key: str, convert: Callable[[Any], Any]) -> Converter:
    return lambda value, _: {key: convert(value)}


def choice(key: str, names: Mapping[Any, Any]) -> Converter:
    def rule(value: Any, _: ForeignKeys) -> Layer:
        if value not in names:
            raise ValueError(f"ragenv supports {', '.join(map(str, names))}.")
        return {key: names[value]}

    return rule


def only(*values: Any) -> Converter:
    """A key that is accepted only at the values which describe what ragenv does anyway."""

    def rule(value: Any, _: ForeignKeys) -> Layer:
        if value not in values:
            raise ValueError(f"ragenv supports only {', '.join(map(str, values))}.")
        return {}

    return rule


def when(condition: str | tuple[str, ...], rule: str | Converter, native: str = "") -> Converter:
    """A key that counts only if a `condition` key is on or, with none given, the setting `native`."""
    keys = (condition,) if isinstance(condition, str) else condition

    def conditional(value: Any, foreign: ForeignKeys) -> Layer | None:
        if not foreign.first(*keys, default=foreign.defaults.get(native)):
            return None
        return apply_rule(rule, value, foreign)

    return conditional


def read_with(*keys: str) -> Converter:
    """A key that sets nothing itself, because the rule for one of `keys` reads it."""
    return when(keys, lambda *_: {})


def kl_switch(native: str) -> Converter:
    return lambda on, foreign: {
        native: (foreign.defaults.get(native) or _DEFAULT_KL_COEF) if on else 0.0
    }


def positive_or_none(key: str) -> Converter:
    return to(key, lambda value: int(value) if int(value) > 0 else None)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [part.strip() for part in str(value).split(",")]


def estimator(value: str, foreign: ForeignKeys) -> Layer:
    name = str(value).replace("_plus_plus", "_pp").removesuffix("_vectorized")
    bi_level = name == "gae" and foreign.get("algorithm.bi_level_gae")
    return {"advantage.estimator": "bi_level_gae" if bi_level else name}


def mini_batch(value: int, foreign: ForeignKeys) -> Layer:
    return {"update.mini_batch_episodes": int(value) * foreign.group_size}


def prompts_per_step(value: int, foreign: ForeignKeys) -> Layer:
    if "es_manager.train.env_groups" in foreign:
        return {}  # RAGEN sets it from its groups.
    if foreign.defaults:
        return {"train.groups": value}
    # verl has no rollout filter, and one sample per prompt unless told otherwise.
    return {"train.groups": value, "train.group_size": foreign.group_size, "filter.ratio": 1}


def context_length(value: int, foreign: ForeignKeys) -> Layer:
    """verl has a prompt limit and a response limit, and the context is their sum."""
    prompt, response = (
        foreign.first(f"{AGENT}{name}", f"data.{name}", name, default=0)
        for name in ("max_prompt_length", "max_response_length")
    )
    if not response:
        return {}
    native = {"context.max_episode_tokens": response}
    if prompt:
        native["context.max_tokens"] = prompt + response
    tool_keys = (AGENT, f"{ROLLOUT}multi_turn.", "rollout.", "data.train_files")
    if any(key.startswith(tool_keys) for key in foreign):
        native["context.max_reply_tokens"] = response
    return native


def critic_model(value: str, foreign: ForeignKeys) -> Layer:
    actor = foreign.first(
        "hf_actor_repo_id",
        "base_model",
        "actor_model_path",
        "actor_rollout_ref.model.path",
        "model_path",
    )
    return {"critic.backbone": "own"} | ({} if value == actor else {"critic.model": value})


def workers(value: int, foreign: ForeignKeys) -> Layer:
    nodes = foreign.first("trainer.nnodes", "nnodes", default=1)
    per_node = foreign.first("trainer.n_gpus_per_node", default=1 if nodes == 1 else 8)
    spread = {"cluster.workers_per_node": per_node, "cluster.address": "auto"} if nodes > 1 else {}
    return {"cluster.workers": nodes * per_node, **spread}


def loggers(value: Any, foreign: ForeignKeys) -> Layer:
    if unknown := set(as_list(value)) - {"console", "wandb"}:
        raise ValueError(f"ragenv logs to console and wandb, not to {min(unknown)}.")
    project = foreign.first("trainer.project_name", "logging.project_name", default="ragenv")
    return {"wandb.project": project if "wandb" in as_list(value) else None}


def turns(count: int) -> Layer:
    return {"turn.max_turns": count, f"{ENV}max_actions": count * 8}
