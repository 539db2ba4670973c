"""cosmos-rl's keys."""

from pathlib import Path

from ragenv.config.loader import Layer
from ragenv_train.config.foreign import rules
from ragenv_train.config.foreign.rules import (
    BUILT_IN,
    COSMOS,
    ENV,
    MICRO_BATCHES,
    PLACEMENT,
    STORAGE,
    ForeignKeys,
    NoEffect,
    choice,
    only,
    to,
    under,
)


def _prompt_ending(value: bool, foreign: ForeignKeys) -> Layer:
    header = foreign.get("rollout.multi_turn_config.add_generation_prompt", True)
    continues = foreign.get("rollout.multi_turn_config.continue_final_message", False)
    if header and continues:
        raise ValueError("continue_final_message needs add_generation_prompt = false.")
    return {"context.prompt_ending": "header" if header else "open" if continues else "closed"}


def _dataset(name: str, foreign: ForeignKeys) -> Layer:
    if not Path(name).suffix:  # It is on the hub: `name:subset@split+split`.
        subset = foreign.first("train.train_policy.dataset.subset")
        splits = "+".join(
            rules.as_list(foreign.first("train.train_policy.dataset.split") or "train")
        )
        name = f"{name}:{subset}@{splits}" if subset else f"{name}@{splits}"
    return {f"{ENV}options.dataset": {"train": name, "val": None, "test": None}}


def _workers(value: int, foreign: ForeignKeys) -> Layer:
    replicas = foreign.first("policy.parallelism.n_init_replicas", default=1)
    shards = foreign.first("policy.parallelism.dp_shard_size", default=1)
    return {"cluster.workers": max(1, replicas * shards)}


# fmt: off
KEYS = under("rollout.", {
    "n_generation": lambda n, _: {"train.group_size": n, "filter.ratio": 1},
    "batch_size": "train.groups",
    "max_response_length": "context.max_reply_tokens context.max_episode_tokens",
    "gpu_memory_utilization": "sampler.memory_share",
    "sampling_config.temperature": "train.temperature",
    "sampling_config.top_p": "train.top_p",
    "sampling_config.top_k": rules.positive_or_none("train.top_k"),
    "parallelism.tp_size": "sampler.tensor_parallel",
    "parallelism.*": PLACEMENT,
    "quantization": only("none"),
    "enable_chunked_prefill backend": BUILT_IN,
}) | under("rollout.multi_turn_config.", {
    "max_assistant_turns": lambda count, _: rules.turns(count),
    "enable": lambda on, _: {} if on else {"turn.max_turns": 1},
    "enable_tools": choice(f"{ENV}options.tools", {True: ["calc_gsm8k_reward"], False: []}),
    "enable_thinking": "context.think",
    "custom_chat_template_path": "context.chat_template",
    "add_generation_prompt continue_final_message": _prompt_ending,
}) | under("policy.", {
    "model_name_or_path": "model.name",
    "model_max_length": "context.max_tokens",
    "model_gradient_checkpointing": "update.recompute_activations",
    "parallelism.n_init_replicas parallelism.dp_shard_size": _workers,
    "parallelism.*": PLACEMENT,
}) | under("train.", {
    "epoch": "epochs",
    "max_num_steps": lambda steps, _: {"steps": steps, "epochs": None},
    "output_dir": "out",
    "resume": NoEffect("the same command always resumes"),
    "optm_name": only("AdamW"),
    "optm_lr": "actor.lr",
    "optm_betas": "actor.betas",
    "epsilon": "actor.eps",
    "optm_weight_decay": "actor.weight_decay",
    "optm_warmup_steps": "actor.warmup_steps",
    "optm_grad_norm_clip": "actor.max_grad_norm",
    "param_dtype": "model.dtype",
    "train_batch_per_replica": "update.mini_batch_episodes",
    "sync_weight_interval": to("sampler.staleness", lambda steps: steps - 1),
    "fsdp_offload": "update.offload",
    "optm_impl compile async_tp_enabled fsdp_reduce_dtype fsdp_reshard_after_forward": PLACEMENT,
    "ckpt.save_freq": "checkpoints.every",
    "ckpt.enable_checkpoint": lambda on, _: {} if on else {"checkpoints.every": None},
    "ckpt.max_keep": "checkpoints.keep",
    "ckpt.save_mode": STORAGE,
}) | under(COSMOS, {
    "type": choice("advantage.estimator", {"grpo": "grpo"}),
    "dataset.name": _dataset,
    "dataset.subset dataset.split": rules.read_with(f"{COSMOS}dataset.name"),
    "prompt_column_name": f"{ENV}options.columns.question",
    "response_column_name": f"{ENV}options.columns.answer",
    "reward_function": only("gsm8k", ["gsm8k"], "boxed_math", ["boxed_math"]),
    "temperature": "train.temperature",
    "epsilon_low": "loss.clip_low",
    "epsilon_high": "loss.clip_high",
    "lower_bound_ratio": "loss.dual_clip",
    "kl_beta": "kl.loss_coef",
    "mu_iterations": "update.epochs",
    "mini_batch": MICRO_BATCHES,
    "min_filter_prefix_tokens": NoEffect("a start that a group's replies share keeps its loss"),
    "enable_dataset_cache dataloader_*": STORAGE,
}) | under("", {
    "logging.project_name": "wandb.project",
    "logging.experiment_name": "wandb.name",
    "logging.logger": rules.loggers,
    "redis": PLACEMENT,
})
# fmt: on
