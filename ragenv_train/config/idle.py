"""Settings that the user gave, and that the other settings leave with nothing to do."""

from collections.abc import Iterable, Iterator
from operator import attrgetter

from ragenv_train.config.algorithm import CRITIC_ESTIMATORS, ESTIMATOR_NAMES, METRIC_FILTERS
from ragenv_train.config.settings import RunSettings

_READERS = {
    "advantage.gamma": ("gae", "bi_level_gae", "reinforce_pp"),
    "advantage.lam advantage.value_lam advantage.adaptive_lam": CRITIC_ESTIMATORS,
    "advantage.turn_gamma": ("turn_gae", "bi_level_gae", "gigpo"),
    "advantage.divide_by_std": ("grpo", "gigpo"),
    "advantage.length_weight": ("grpo", "gigpo"),
    "advantage.step_weight": ("gigpo",),
    "critic. loss.value_clip update.critic_warmup": CRITIC_ESTIMATORS,
    "reward.normalization reward.grouping": (*CRITIC_ESTIMATORS, "reinforce_pp"),
}
_SWITCHES = {
    "aspo.enabled": "aspo.delta aspo.k aspo.marks aspo.require",
    "lora.rank": "lora.alpha lora.target_modules",
    "kl.reward_coef": "kl.reward_estimator",
    "kl.target": "kl.horizon",
    "kl.loss_coef": "kl.loss_estimator",
    "warm_start.source": "warm_start.",
    "imitation.weight": "imitation.",
    "imitation.alone": "imitation.updates",
    "imitation.replay": "imitation.batch_episodes",
    "distill.teacher": "distill.",
    "curriculum.by": "curriculum.",
    "overlong.buffer": "overlong.",
    "refill.rounds": "refill.",
    "wandb.project": "wandb.",
    "sampler.url": "sampler.served_model sampler.seconds",
}
_UNUSED_BY_LOSS = {
    "turn_ppo": "loss.dual_clip",
    "gspo": "loss.dual_clip",
    "cispo": "loss.dual_clip loss.clip_low",
}
_UNUSED_BY_CURRICULUM = {
    "level": "curriculum.low_weight train.n_groups",
    "success": "curriculum.threshold curriculum.window curriculum.review",
}
_FILTER_READERS = {
    "filter.metric filter.prefer filter.keep_zero": METRIC_FILTERS,
    "filter.count": ("top_count",),
    "filter.slack": ("top_p",),
}
_POLICY_GRADIENT_ONLY = (
    "advantage. aspo. critic. filter. kl. loss. distill. update.epochs update.mini"
)
_VLLM_ONLY = "sampler.tensor_parallel sampler.free_cache"


def idle_settings(settings: RunSettings, given: Iterable[str]) -> Iterator[str]:
    """A sentence for each of the dotted keys `given` that has no effect."""
    rules = list(_idle_prefixes(settings))
    for key in given:
        for prefixes, reason in rules:
            if key.startswith(tuple(prefixes.split())) and reason != f"without {key}":
                yield f"{key} has no effect {reason}."
                break


def _idle_prefixes(settings: RunSettings) -> Iterator[tuple[str, str]]:
    """The beginnings of the keys that have no effect, separated by spaces, and the reason."""
    estimator, loss, sampler = settings.advantage.estimator, settings.loss, settings.sampler
    if settings.imitation.alone:
        yield _POLICY_GRADIENT_ONLY, "with imitation.alone"
    if estimator in ESTIMATOR_NAMES:  # Nothing is known of what the user's own reads.
        keys = [key for key, readers in _READERS.items() if estimator not in readers]
        yield " ".join(keys), f"with advantage.estimator={estimator}"
    for switch, prefixes in _SWITCHES.items():
        if not attrgetter(switch)(settings):
            yield prefixes, f"without {switch}"
    if loss.policy in _UNUSED_BY_LOSS:
        yield _UNUSED_BY_LOSS[loss.policy], f"with loss.policy={loss.policy}"
    if settings.advantage.adaptive_lam:
        yield "advantage.lam", "with advantage.adaptive_lam"
    if settings.critic.backbone == "own":
        yield "critic.policy_weight", "with critic.backbone=own"
    if (by := settings.curriculum.by) is not None:
        yield _UNUSED_BY_CURRICULUM[by], f"with curriculum.by={by}"
    if (rank := settings.filter.rank).isidentifier():  # The user's own has a colon or a dot.
        keys = [key for key, readers in _FILTER_READERS.items() if rank not in readers]
        keys += ["filter.ratio"] if rank == "top_count" else []
        yield " ".join(keys), f"with filter.rank={rank}"
    if not loss.aggregation.endswith("norm"):
        yield "loss.norm_length", "with this loss.aggregation"
    if sampler.engine == "torch" or sampler.url:
        yield _VLLM_ONLY, "without a vLLM of the run's own"
    if sampler.engine == "vllm":
        yield "sampler.cache_tokens", "with vLLM"
    if sampler.url:
        yield "sampler.memory_share", "with sampler.url"
    elif sampler.engine == "torch" and sampler.cache_tokens:
        yield "sampler.memory_share", "with sampler.cache_tokens"
    elif sampler.engine == "torch" and settings.model.device == "cpu":
        yield "sampler.memory_share", "without a GPU"
    if settings.model.device == "cpu":
        yield "update.offload", "without a GPU"
