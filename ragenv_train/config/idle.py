"""Settings that the user gave, and that the other settings leave with nothing to do."""

from collections.abc import Iterable, Iterator

from ragenv_train.config.algorithm import CRITIC_ESTIMATORS, ESTIMATORS, GROUP_ESTIMATORS
from ragenv_train.config.settings import RunSettings

_READERS = {
    "advantage.gamma": ("gae", "bi_level_gae", "reinforce_pp"),
    "advantage.lam": ("gae", "bi_level_gae"),
    "advantage.turn_gamma": ("bi_level_gae", "gigpo"),
    "advantage.divide_by_std": ("grpo", "gigpo"),
    "advantage.length_weight": ("grpo", "gigpo"),
    "advantage.step_weight": ("gigpo",),
}
_VLLM_ONLY = "sampler.tensor_parallel sampler.memory_share sampler.eager sampler.free_cache"


def idle_settings(settings: RunSettings, given: Iterable[str]) -> Iterator[str]:
    """A sentence for each of the dotted keys `given` that has no effect."""
    s, estimator = settings, settings.advantage.estimator
    with_estimator = f"with advantage.estimator={estimator}"
    rules = [
        (key, estimator in ESTIMATORS and estimator not in readers, with_estimator)
        for key, readers in _READERS.items()
    ] + [
        (
            "critic. loss.value_clip update.critic_warmup",
            estimator in ESTIMATORS and estimator not in CRITIC_ESTIMATORS,
            with_estimator,
        ),
        ("reward.normalization reward.grouping", estimator in GROUP_ESTIMATORS, with_estimator),
        ("aspo.delta aspo.k aspo.marks aspo.require", not s.aspo.enabled, "without aspo.enabled"),
        ("lora.alpha lora.target_modules", not s.lora.rank, "without lora.rank"),
        ("kl.reward_estimator", not s.kl.reward_coef, "without kl.reward_coef"),
        ("kl.horizon", not s.kl.target, "without kl.target"),
        ("kl.loss_estimator", not s.kl.loss_coef, "without kl.loss_coef"),
        ("loss.dual_clip", s.loss.policy in ("gspo", "cispo"), f"with loss.policy={s.loss.policy}"),
        ("loss.clip_low", s.loss.policy == "cispo", "with loss.policy=cispo"),
        ("loss.norm_length", not s.loss.aggregation.endswith("norm"), "with this loss.aggregation"),
        ("warm_start.", not s.warm_start.source, "without warm_start.source"),
        ("wandb.", not s.wandb.project, "without wandb.project"),
        ("sampler.served_model sampler.seconds", not s.sampler.url, "without sampler.url"),
        (
            _VLLM_ONLY,
            s.sampler.engine == "torch" or s.sampler.url,
            "without a vLLM of the run's own",
        ),
        ("update.offload", s.model.device == "cpu", "without a GPU"),
    ]
    for key in given:
        for starts, idle, why in rules:
            if (
                idle
                and key.startswith(tuple(starts.split()))
                and not key.endswith(("source", "project"))
            ):
                yield f"{key} has no effect {why}."
