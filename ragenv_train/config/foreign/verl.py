"""verl's keys, with those that RAGEN and the calculator recipe add to its sections."""

from typing import Any

from ragenv.config.loader import Layer
from ragenv_train.config.foreign import ragen_filter, rules
from ragenv_train.config.foreign.rules import (
    ACTOR,
    BUILT_IN,
    ENV,
    KL_IN_LOSS,
    KL_IN_REWARD,
    MICRO_BATCHES,
    PLACEMENT,
    ROLLOUT,
    STORAGE,
    UNREAD,
    Converter,
    ForeignKeys,
    NoEffect,
    Rule,
    choice,
    only,
    to,
    under,
    when,
)

_DISTILLS = "distillation.enabled"
_KL_KINDS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
_KL_KINDS |= {name: name for name in ("k1", "abs", "k2", "k3")}
_SAME_LORA = NoEffect("they repeat the keys under lora")


def _switch_for(off: Layer, *needs: str) -> Converter:
    """A key that switches on what one of the keys in `needs` then describes."""

    def rule(on: bool, foreign: ForeignKeys) -> Layer:
        if on and foreign.first(*needs) is None:
            raise ValueError(f"it needs {needs[0]}.")
        return {} if on else off

    return rule


def _kl_target(kind: str, foreign: ForeignKeys) -> Layer | None:
    target = foreign.first("algorithm.kl_ctrl.target_kl", default=0.1)
    return choice("kl.target", {"fixed": None, "adaptive": target})(kind, foreign)


def _critic_mini_batch(value: int, foreign: ForeignKeys) -> Layer:
    actors = foreign.first("actor_rollout_ref.actor.ppo_mini_batch_size", "ppo_mini_batch_size")
    if actors not in (None, value):
        raise ValueError(f"the critic shares the actor's mini-batches, of {actors}.")
    return rules.mini_batch(value, foreign)


def _assistant_turns(value: int, foreign: ForeignKeys) -> Layer:
    replies = foreign.first(f"{ROLLOUT}multi_turn.max_assistant_turns", default=10**6)
    tool_results = foreign.first(f"{ROLLOUT}multi_turn.max_user_turns", default=10**6)
    return rules.turns(min(replies, tool_results + 1))


def _data_files(value: Any, foreign: ForeignKeys) -> Layer:
    val_files = foreign.first("data.val_files")
    files = {"train": foreign.first("data.train_files"), "val": val_files, "test": val_files}
    return {f"{ENV}options.dataset": files}


def _aspo_marks(value: bool, foreign: ForeignKeys) -> Layer:
    marks = {
        "prefer_structured_tool_calls": "call",
        "markdown_backticks": "fence",
        "html_code_tags": "tag",
    }
    on = [key for key in marks if foreign.get(f"algorithm.aspo.code_detection.{key}", True)]
    return {"aspo.marks": [marks[key] for key in on]}


def _refill(on: bool, foreign: ForeignKeys) -> Layer:
    """verl counts the first batch too, and has no limit at 0. ragenv then stops at ten batches."""
    batches = int(foreign.first("algorithm.filter_groups.max_num_gen_batches", default=0))
    return {"refill.rounds": (batches if batches > 0 else 10) - 1 if on else 0}


def _overlong(section: str) -> dict[str, Rule]:
    """The keys of one of the places where verl has had its overlong buffer."""
    switch = f"{section}.enable"
    return {
        switch: _switch_for({"overlong.buffer": 0}, f"{section}.len"),
        f"{section}.len": when(switch, "overlong.buffer"),
        f"{section}.penalty_factor": when(switch, "overlong.penalty"),
        f"{section}.log": NoEffect("the penalty is always part of train/score"),
    }


def _optimizer(prefix: str, native: str) -> dict[str, Rule]:
    return under(prefix, {
        "optim.lr": f"{native}.lr",
        "optim.betas": f"{native}.betas",
        "optim.weight_decay": f"{native}.weight_decay",
        "optim.lr_warmup_steps": to(f"{native}.warmup_steps", lambda n: max(n, 0)),
        "optim.lr_warmup_steps_ratio": only(0),
        "optim.min_lr_ratio": f"{native}.final_lr_share",
        "optim.warmup_style optim.lr_scheduler_type": lambda style, _: {
            f"{native}.decay": "cosine", f"{native}.decay_share": 0 if style == "constant" else 1
        },
        "grad_clip": f"{native}.max_grad_norm",
        "strategy ulysses_sequence_parallel_size": PLACEMENT,
    })  # fmt: skip


# fmt: off
_OVERLONG = (
    _overlong("reward_model.overlong_buffer")
    | _overlong("reward_model.reward_kwargs.overlong_buffer_cfg")
    | _overlong("reward.reward_kwargs.overlong_buffer_cfg")
)

KEYS = under("data.", {
    "train_files val_files": _data_files,
    "train_batch_size": rules.prompts_per_step,
    "max_prompt_length max_response_length": rules.context_length,
    "prompt_key": f"{ENV}options.columns.question",
    "image_key": NoEffect("a column of images is found by its name, or by options.columns.image"),
    "return_raw_chat": BUILT_IN,
    "val_batch_size": MICRO_BATCHES,
    "gen_batch_size": NoEffect("each round of refilling plays train.groups tasks"),
    "filter_overlong_prompts truncation": NoEffect("an overlong prompt is counted and left out"),
}) | under("actor_rollout_ref.model.", {
    "path": "model.name",
    "lora_rank": "lora.rank",
    "lora_alpha": "lora.alpha",
    "target_modules": "lora.target_modules",
    "enable_gradient_checkpointing": "update.recompute_activations",
    "use_remove_padding use_fused_kernels": BUILT_IN,
    "trust_remote_code": only(False),
}) | _optimizer(ACTOR, "actor") | _optimizer("critic.", "critic") | under(ACTOR, {
    "ppo_mini_batch_size": rules.mini_batch,
    "ppo_epochs": "update.epochs",
    "entropy_coeff": "loss.entropy",
    "kl_loss_coef": when(KL_IN_LOSS, "kl.loss_coef", "kl.loss_coef"),
    "kl_loss_type": choice("kl.loss_estimator", _KL_KINDS),
    "clip_ratio": "loss.clip_low loss.clip_high",
    "clip_ratio_low": "loss.clip_low",
    "clip_ratio_high": "loss.clip_high",
    "clip_ratio_c": "loss.dual_clip",
    "loss_agg_mode": "loss.aggregation",
    "policy_loss.loss_mode": choice("loss.policy", {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo"}),
    "filter_loss_scaling": "filter.scale_loss",
    "tis_imp_ratio_cap": to("loss.importance_cap", lambda cap: cap if cap > 0 else None),
    "grpo_advantage_length_weight": "advantage.length_weight",
    "fsdp_config.param_offload fsdp_config.optimizer_offload": lambda on, _: (
        {"update.offload": True} if on else {}
    ),
    "use_torch_compile": BUILT_IN,
    "checkpoint.*": STORAGE,
}) | under("critic.", {
    "model.path": rules.critic_model,
    "model.enable_gradient_checkpointing model.use_remove_padding": BUILT_IN,
    "model.lora_rank model.lora_alpha model.target_modules": _SAME_LORA,
    "ppo_mini_batch_size": _critic_mini_batch,
    "cliprange_value": "loss.value_clip",
}) | under(ROLLOUT, {
    "name": NoEffect("sampler.engine takes vLLM where it can run"),
    "mode": NoEffect("episodes never wait for one another"),
    "n": "train.group_size",
    "tensor_model_parallel_size": "sampler.tensor_parallel",
    "max_model_len": "context.max_tokens",
    "response_length": "context.max_reply_tokens",
    "prompt_length tp_size_check": UNREAD,
    "gpu_memory_utilization": "sampler.memory_share",
    "max_num_batched_tokens": "sampler.batched_tokens",
    "max_num_seqs": "sampler.max_replies",
    "enforce_eager": "sampler.eager",
    "dtype": NoEffect("the sampler computes in model.dtype"),
    "free_cache_engine": "sampler.free_cache",
    "enable_chunked_prefill disable_log_stats load_format": BUILT_IN,
    "temperature": "train.temperature",
    "top_p": "train.top_p",
    "top_k": rules.positive_or_none("train.top_k"),
    "rollout_filter_ratio": "filter.ratio",
    "rollout_filter_strategy rollout_filter_value rollout_filter_top_p_prob_mode":
        ragen_filter.strategy,
    "rollout_filter_metric": ragen_filter.metric,
    "rollout_filter_include_zero": ragen_filter.include_zero,
    "rollout_filter_type": ragen_filter.filter_type,
    "rollout_filter_selection_eps": "filter.slack",
    "rollout_filter_empty_stop_steps": rules.positive_or_none("filter.max_empty_steps"),
    "val_kwargs.temperature": "val.temperature",
    "val_kwargs.do_sample": lambda sample, _: {} if sample else {"val.temperature": 0},
    "val_kwargs.top_p": "val.top_p",
    "val_kwargs.top_k": rules.positive_or_none("val.top_k"),
    "val_kwargs.n": "val.group_size",
}) | under(f"{ROLLOUT}multi_turn.", {
    "max_assistant_turns max_user_turns": _assistant_turns,
    "enable": lambda on, _: {} if on else {"turn.max_turns": 1, f"{ENV}options.tools": []},
    "tool_config_path": f"{ENV}options.tools",
    "format": only("hermes"),
    "max_parallel_calls": "turn.max_actions",
    # That limit is in characters, of which a token has about three.
    "max_tool_response_length": to("context.max_observation_tokens", lambda n: max(n // 3, 8)),
    "tool_response_truncate_side":
        choice("context.observation_keep", {"left": "start", "right": "end", "middle": "both"}),
}) | under("algorithm.", {
    "gamma": "advantage.gamma",
    "lam": "advantage.lam",
    "high_level_gamma": "advantage.turn_gamma",
    "bi_level_gae": lambda on, _: {"advantage.estimator": "bi_level_gae"} if on else {},
    "adv_estimator": rules.estimator,
    "norm_adv_by_std_in_grpo": "advantage.divide_by_std",
    "soft_advantage_reweight": "advantage.weigh_by_spread",
    "zero_task_advantage": lambda on, _: {"advantage.estimator": "none"} if on else {},
    "filter_groups.enable": _refill,
    "filter_groups.max_num_gen_batches": rules.read_with("algorithm.filter_groups.enable"),
    "filter_groups.metric": when("algorithm.filter_groups.enable", choice("refill.metric", {
        "acc": "success", "score": "score", "seq_reward": "score", "seq_final_reward": "score",
    })),
    "kl_penalty": choice("kl.reward_estimator", _KL_KINDS),
    "kl_ctrl.kl_coef": when(KL_IN_REWARD, "kl.reward_coef", "kl.reward_coef"),
    "kl_ctrl.type": when(KL_IN_REWARD, _kl_target, "kl.reward_coef"),
    "kl_ctrl.target_kl": rules.read_with("algorithm.kl_ctrl.type"),
    "kl_ctrl.horizon": "kl.horizon",
    "aspo.enabled": "aspo.enabled",
    "aspo.delta": "aspo.delta",
    "aspo.k": "aspo.k",
    "aspo.require_code_pass": "aspo.require_clean_run",
    "aspo.code_detection.prefer_structured_tool_calls aspo.code_detection.markdown_backticks "
    "aspo.code_detection.html_code_tags": _aspo_marks,
}) | under("trainer.", {
    "project_name": "wandb.project",
    "experiment_name": "wandb.name",
    "logger": rules.loggers,
    "total_epochs": "epochs",
    "total_training_steps": lambda steps, _: {"steps": steps, "epochs": None},
    "validation_steps": rules.read_with("es_manager.val.env_groups"),
    "val_before_train": "val.before_training",
    "n_gpus_per_node nnodes": rules.workers,
    "test_freq": rules.positive_or_none("val.every"),
    "save_freq": rules.positive_or_none("checkpoints.every"),
    "max_actor_ckpt_to_keep": "checkpoints.keep",
    "default_local_dir": "out",
    "resume_mode": only("auto"),
    "critic_warmup": "update.critic_warmup",
    "generations_to_log_to_wandb.train": "wandb.train_episodes",
    "generations_to_log_to_wandb.val log_val_generations": "wandb.val_episodes",
    "default_hdfs_dir rollout_data_dir validation_data_dir": STORAGE,
}) | under("distillation.", {
    "enabled": _switch_for(
        {"distill.teacher": None},
        "distillation.teacher_models.teacher_model.model_path",
        "distillation.teacher_model.model_path",
    ),
    "teacher_model.model_path teacher_models.teacher_model.model_path":
        when(_DISTILLS, "distill.teacher"),
    "distillation_loss.distillation_loss_coef": when(_DISTILLS, "distill.coef"),
    "distillation_loss.use_task_rewards": when(_DISTILLS, lambda on, _: (
        {} if on else {"advantage.estimator": "none", "filter.rank": "std", "filter.ratio": 1}
    )),
    "distillation_loss.loss_mode": when(_DISTILLS, only("k1", "kl")),
    "distillation_loss.use_policy_gradient": when(_DISTILLS, only(True)),
    "distillation_loss.topk distillation_loss.*_clamp":
        NoEffect("the teacher scores each sampled token, unclamped"),
    "n_gpus_per_node nnodes *.inference.* *.num_replicas": PLACEMENT,
}) | _OVERLONG | under("", {
    "reward_model.reward_kwargs.max_resp_len reward.reward_kwargs.max_resp_len":
        NoEffect("the limit is context.max_reply_tokens"),
    "custom_reward_function.path": lambda path, foreign: {
        f"{ENV}options.reward_function":
            f"{path}:{foreign.first('custom_reward_function.name', default='compute_score')}",
    },
    "custom_reward_function.name": rules.read_with("custom_reward_function.path"),
    f"{ACTOR}use_ref": lambda on, _: (
        {} if on else {"kl.reward_coef": 0, "kl.loss_coef": 0, "kl.target": None}
    ),
    "reward_model.reward_manager": only("naive", "dapo", "torl", "acecoder", "agentic_verified"),
    "reward_model.launch_reward_fn_async": BUILT_IN,
    "*micro_batch_size* *.use_dynamic_bsz *_use_dynamic_bsz *max_token_len_per_gpu": MICRO_BATCHES,
    "*.fsdp_config.* actor_rollout_ref.ref.ulysses_sequence_parallel_size": PLACEMENT,
    "actor_rollout_ref.*.lora actor_rollout_ref.*.lora.*": _SAME_LORA,
    "critic.lora critic.*lora.* critic.*.lora": _SAME_LORA,
})
# fmt: on
