"""Other trainers' setting names, each with its rule.

Names with spaces between them share a rule, and `*` is a wildcard. Where two keys set the same thing,
the later one here wins.
"""

from collections.abc import Mapping
from typing import Any

from ragenv_train.config.foreign import ragen_filter, rules
from ragenv_train.config.foreign.rules import (
    AGENT,
    ENV,
    ROLLOUT,
    NoEffect,
    Rule,
    choice,
    only,
    to,
    when,
)

VERL_DEFAULTS = {"actor_rollout_ref": {"rollout": {"top_p": 1, "top_k": -1, "temperature": 1}}}
"""What RAGEN's files refer to without setting it."""

_ACTOR, _COSMOS = "actor_rollout_ref.actor.", "train.train_policy."
_KL_IN_REWARD = ("algorithm.use_kl_in_reward", "use_kl_in_reward")
_KL_IN_LOSS = (f"{_ACTOR}use_kl_loss", "use_kl_loss")
_DISTILLS = "distillation.enabled"
_KL_KINDS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
_KL_KINDS |= {name: name for name in ("k1", "abs", "k2", "k3")}

_MICRO_BATCHES = NoEffect("passes are sized by update.micro_batch_tokens")
_PLACEMENT = NoEffect("ragenv shards and places its own workers")
_UNREAD = NoEffect("their own trainer does not read them")
_STORAGE = NoEffect("ragenv keeps its own files")
_BUILT_IN = NoEffect("they only select code that ragenv has built in")
_SAME_LORA = NoEffect("they repeat the keys under lora")


def _under(prefix: str, entries: Mapping[str, Rule]) -> dict[str, Rule]:
    return {prefix + key: rule for keys, rule in entries.items() for key in keys.split()}


def _optimizer(theirs: str, ours: str) -> dict[str, Rule]:
    return _under(theirs, {
        "optim.lr": f"{ours}.lr",
        "optim.betas": f"{ours}.betas",
        "optim.weight_decay": f"{ours}.weight_decay",
        "optim.lr_warmup_steps": to(f"{ours}.warmup_steps", lambda n: max(n, 0)),
        "optim.lr_warmup_steps_ratio": only(0),
        "optim.min_lr_ratio": f"{ours}.final_lr_share",
        "optim.warmup_style optim.lr_scheduler_type": lambda style, _: {
            f"{ours}.decay": "cosine", f"{ours}.decay_share": 0 if style == "constant" else 1
        },
        "grad_clip": f"{ours}.max_grad_norm",
        "strategy ulysses_sequence_parallel_size": _PLACEMENT,
    })  # fmt: skip


# fmt: off
_RAGEN = _under("", {
    "model_path": "model.name",
    "ppo_mini_batch_size": rules.mini_batch,
    "enable_response_mask": choice("context.train_on", {True: "replies", False: "all"}),
    "grpo_advantage_length_weight": "advantage.length_weight",
    "seed.train": "train.first_seed",
    "seed.val": "val.first_seed",
    "system.CUDA_VISIBLE_DEVICES": NoEffect("the GPUs are those of the variable CUDA_VISIBLE_DEVICES"),
    "lora.enabled": lambda *_: {},  # The translation gives it a rank if it has none.
    "lora.local_temp_dir hydra.* output.* trainer.local_log_dir": _STORAGE,
    "trainer.max_critic_ckpt_to_keep": NoEffect("a checkpoint holds the policy and the critic"),
    "trainer.gradient_analysis_mode trainer.gradient_analysis_only "
    "trainer.exit_after_gradient_analysis": only(False),
    f"*.gradient_analysis_* trainer.log_group_rv_table collapse_detection.* {ROLLOUT}val_kwargs.logprobs":
        NoEffect("they only adjust diagnostics that ragenv does not have"),
}) | _under("agent_proxy.", {
    "max_turn": "turn.max_turns",
    "action_sep": "context.action_separator",
    "max_actions_per_turn": "turn.max_actions",
    "use_turn_scores": choice("reward.placement", {True: "per_turn", False: "last_token"}),
    "enable_think": "context.think",
    "max_context_window": rules.positive_or_none("context.history_window"),
    "context_window_mode": rules.context_mode,
    "without_history": lambda on, _: {"context.history_window": 1} if on else {},
    "batch_adjust_mode": NoEffect("a batch may have any size"),
    "reward_normalization.grouping": "reward.grouping",
    "reward_normalization.method": rules.normalization,
}) | _under("es_manager.", {
    "format_penalty": "turn.format_penalty turn.length_penalty",
    "train.env_groups": "train.groups",
    "train.group_size": "train.group_size",
    "train.env_configs.tags": rules.tags("train.tags"),
    "train.env_configs.n_groups": "train.n_groups",
    "val.env_groups": rules.validation_groups,
    "val.group_size": "val.group_size",
    "val.env_configs.tags": rules.tags("val.tags"),
    "val.env_configs.n_groups": rules.validation_shares,
}) | _under("ctx_manager.generation.gen_config.", {
    "response_length": "context.max_reply_tokens",
    "temperature": "train.temperature",
    "top_p": "train.top_p",
    "top_k": rules.positive_or_none("train.top_k"),
    "kwargs": only({}),
})

_MEOW = _under("", {
    "env_name agentic.environment.name": only("textworld"),
    "task_prefix": rules.meow_task,
    "instance_id_start instance_id_end": rules.meow_ids,
    "reward_method reward_density agentic.reward.density": f"{ENV}options.reward",
    "hf_data_repo hf_instances_dir hf_train_data_dir local_instances_dir local_train_data_dir":
        rules.meow_data,
    "local_parquet_dir": _STORAGE,
    # Its scripts only download into the two `_model_path` folders, so the later keys win over them.
    "actor_model_path base_model": "model.name",
    "hf_actor_repo_id": rules.meow_actor,
    "hf_actor_model_path": when("hf_actor_repo_id", "model.subfolder"),
    "critic_model_path hf_critic_repo_id": rules.meow_critic,
    "hf_critic_model_path": when("hf_critic_repo_id", lambda inside, theirs: {
        "critic.model": theirs["hf_critic_repo_id"], "critic.subfolder": inside
    }),
    "max_iter agentic.environment.max_iter":
        lambda count, _: {"turn.max_turns": count, f"{ENV}max_actions": count},
    "is_multiturn agentic.environment.is_multiturn": lambda on, _: {} if on else {"turn.max_turns": 1},
    "is_async rollout_mode agentic.environment.is_async": NoEffect("episodes never wait for one another"),
    "rollout_n": "train.group_size",
    "rollout_temp": "train.temperature",
    "val_rollout_temp": "val.temperature",
    "max_prompt_length": "context.max_tokens",
    "max_response_length": "context.max_episode_tokens",
    "max_num_batched_tokens": "sampler.batched_tokens",
    "gpu_memory_utilization": "sampler.memory_share",
    "reward_type reward_manager rollout_name agentic.reward.type": _BUILT_IN,
    "adv_estimator": rules.estimator,
    "gamma": "advantage.gamma",
    "use_kl_in_reward algorithm.use_kl_in_reward": rules.kl_switch("kl.reward_coef"),
    f"use_kl_loss {_ACTOR}use_kl_loss": rules.kl_switch("kl.loss_coef"),
    "kl_coef": when(_KL_IN_REWARD, "kl.reward_coef", "kl.reward_coef"),
    "kl_loss_coef": when(_KL_IN_LOSS, "kl.loss_coef", "kl.loss_coef"),
    "entropy_coeff": "loss.entropy",
    "clip_ratio": "loss.clip_low loss.clip_high",
    "train_batch_size": rules.prompts_per_step,
    "actor_lr": "actor.lr",
    "critic_lr": "critic.lr",
    "num_epochs": "epochs",
    "nnodes": rules.workers,
    "save_freq": rules.positive_or_none("checkpoints.every"),
    "test_freq": rules.positive_or_none("val.every"),
    "project_name": "wandb.project",
    "experiment_name": "wandb.name",
    "save_hf_repo_id trainer.hf_kwargs.save_hf_repo_id": rules.hub_repo,
    "resume_wandb_logs trainer.hf_kwargs.resume_wandb_logs":
        NoEffect("a resumed run always goes on in the same W&B run"),
})

_OVERLONG = (
    rules.overlong("reward_model.overlong_buffer")
    | rules.overlong("reward_model.reward_kwargs.overlong_buffer_cfg")
    | rules.overlong("reward.reward_kwargs.overlong_buffer_cfg")
)

_VERL = _under("data.", {
    "train_files val_files": rules.data_files,
    "train_batch_size": rules.prompts_per_step,
    "max_prompt_length max_response_length": rules.context_length,
    "prompt_key": f"{ENV}options.columns.question",
    "return_raw_chat": _BUILT_IN,
    "val_batch_size": _MICRO_BATCHES,
    "gen_batch_size": NoEffect("each round of refilling plays train.groups tasks"),
    "filter_overlong_prompts truncation": NoEffect("an overlong prompt is counted and left out"),
}) | _under("actor_rollout_ref.model.", {
    "path": "model.name",
    "lora_rank": "lora.rank",
    "lora_alpha": "lora.alpha",
    "target_modules": "lora.target_modules",
    "enable_gradient_checkpointing": "update.recompute_activations",
    "use_remove_padding use_fused_kernels": _BUILT_IN,
    "trust_remote_code": only(False),
}) | _optimizer(_ACTOR, "actor") | _optimizer("critic.", "critic") | _under(_ACTOR, {
    "ppo_mini_batch_size": rules.mini_batch,
    "ppo_epochs": "update.epochs",
    "entropy_coeff": "loss.entropy",
    "kl_loss_coef": when(_KL_IN_LOSS, "kl.loss_coef", "kl.loss_coef"),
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
    "use_torch_compile": _BUILT_IN,
    "checkpoint.*": _STORAGE,
}) | _under("critic.", {
    "model.path": rules.critic_model,
    "model.enable_gradient_checkpointing model.use_remove_padding": _BUILT_IN,
    "model.lora_rank model.lora_alpha model.target_modules": _SAME_LORA,
    "ppo_mini_batch_size": rules.critic_mini_batch,
    "cliprange_value": "loss.value_clip",
}) | _under(ROLLOUT, {
    "name": NoEffect("sampler.engine takes vLLM where it can run"),
    "mode": NoEffect("episodes never wait for one another"),
    "n": "train.group_size",
    "tensor_model_parallel_size": "sampler.tensor_parallel",
    "max_model_len": "context.max_tokens",
    "response_length": "context.max_reply_tokens",
    "prompt_length tp_size_check": _UNREAD,
    "gpu_memory_utilization": "sampler.memory_share",
    "max_num_batched_tokens": "sampler.batched_tokens",
    "max_num_seqs": "sampler.max_replies",
    "enforce_eager": "sampler.eager",
    "dtype": NoEffect("the sampler computes in model.dtype"),
    "free_cache_engine": "sampler.free_cache",
    "enable_chunked_prefill disable_log_stats load_format": _BUILT_IN,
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
}) | _under(f"{ROLLOUT}multi_turn.", {
    "max_assistant_turns max_user_turns": rules.assistant_turns,
    "enable": lambda on, _: {} if on else {"turn.max_turns": 1, f"{ENV}options.tools": []},
    "tool_config_path": f"{ENV}options.tools",
    "format": only("hermes"),
    "max_parallel_calls": "turn.max_actions",
    # That limit is in characters, of which a token has about three.
    "max_tool_response_length": to("context.max_observation_tokens", lambda n: max(n // 3, 8)),
    "tool_response_truncate_side":
        choice("context.observation_keep", {"left": "start", "right": "end", "middle": "both"}),
}) | _under("algorithm.", {
    "gamma": "advantage.gamma",
    "lam": "advantage.lam",
    "high_level_gamma": "advantage.turn_gamma",
    "bi_level_gae": lambda on, _: {"advantage.estimator": "bi_level_gae"} if on else {},
    "adv_estimator": rules.estimator,
    "norm_adv_by_std_in_grpo": "advantage.divide_by_std",
    "soft_advantage_reweight": "advantage.weigh_by_spread",
    "zero_task_advantage": lambda on, _: {"advantage.estimator": "none"} if on else {},
    "filter_groups.enable": rules.refill,
    "filter_groups.max_num_gen_batches": rules.read_with("algorithm.filter_groups.enable"),
    "filter_groups.metric": when("algorithm.filter_groups.enable", choice("refill.metric", {
        "acc": "success", "score": "score", "seq_reward": "score", "seq_final_reward": "score",
    })),
    "kl_penalty": choice("kl.reward_estimator", _KL_KINDS),
    "kl_ctrl.kl_coef": when(_KL_IN_REWARD, "kl.reward_coef", "kl.reward_coef"),
    "kl_ctrl.type": when(_KL_IN_REWARD, rules.kl_target, "kl.reward_coef"),
    "kl_ctrl.target_kl": rules.read_with("algorithm.kl_ctrl.type"),
    "kl_ctrl.horizon": "kl.horizon",
    "aspo.enabled": "aspo.enabled",
    "aspo.delta": "aspo.delta",
    "aspo.k": "aspo.k",
    "aspo.require_code_pass": "aspo.require_clean_run",
    "aspo.code_detection.prefer_structured_tool_calls aspo.code_detection.markdown_backticks "
    "aspo.code_detection.html_code_tags": rules.aspo_marks,
}) | _under("trainer.", {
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
    "default_hdfs_dir rollout_data_dir validation_data_dir": _STORAGE,
}) | _under("distillation.", {
    "enabled": rules.switch_for(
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
    "n_gpus_per_node nnodes *.inference.* *.num_replicas": _PLACEMENT,
}) | _OVERLONG | _under("", {
    "reward_model.reward_kwargs.max_resp_len reward.reward_kwargs.max_resp_len":
        NoEffect("the limit is context.max_reply_tokens"),
    "custom_reward_function.path": lambda path, theirs: {
        f"{ENV}options.reward_function":
            f"{path}:{theirs.first('custom_reward_function.name', default='compute_score')}",
    },
    "custom_reward_function.name": rules.read_with("custom_reward_function.path"),
    f"{_ACTOR}use_ref": lambda on, _: (
        {} if on else {"kl.reward_coef": 0, "kl.loss_coef": 0, "kl.target": None}
    ),
    "reward_model.reward_manager": only("naive", "dapo", "torl", "acecoder", "agentic_verified"),
    "reward_model.launch_reward_fn_async": _BUILT_IN,
    "*micro_batch_size* *.use_dynamic_bsz *_use_dynamic_bsz *max_token_len_per_gpu": _MICRO_BATCHES,
    "*.fsdp_config.* actor_rollout_ref.ref.ulysses_sequence_parallel_size": _PLACEMENT,
    "actor_rollout_ref.*.lora actor_rollout_ref.*.lora.*": _SAME_LORA,
    "critic.lora critic.*lora.* critic.*.lora": _SAME_LORA,
})

_VERL_TOOL = _under(AGENT, {
    "max_turns": rules.tool_rounds,
    "enable_agent": lambda on, _: {} if on else {"turn.max_turns": 1, "turn.force_last_answer": True},
    "val_max_turns": to("val.max_turns", lambda rounds: rounds + 1),
    "min_turns": "turn.min_turns",
    "max_start_length": "context.max_first_tokens",
    "max_prompt_length max_response_length": rules.context_length,
    "max_action_length": "context.max_reply_tokens",
    "max_obs_length": "context.max_observation_tokens",
    "truncate_obs_side":
        choice("context.observation_keep", {"left": "end", "right": "start", "middle": "both"}),
    "truncate_response_side": NoEffect("generation stops at the limit, so no response is ever cut"),
    "rolling_with_prompt": choice("context.overflow", {True: "roll_after_prompt", False: "roll"}),
    "call_tool_first": "turn.call_tool_first",
    "action_stop_tokens": rules.stop_strings,
    "additional_eos_token_ids": to("context.end_ids", lambda ids: list(map(int, rules.as_list(ids)))),
    "mask_observations": choice("context.train_on", {True: "replies", False: "observations"}),
    "force_finish_for_last_turn": lambda on, _: {"turn.force_last_answer": True} if on else {},
    "enable_mtrl": rules.observation_turns,
    "mtrl_role": when(f"{AGENT}enable_mtrl", rules.observation_role),
    "mtrl_sep": when(f"{AGENT}enable_mtrl", "context.turn_separator"),
    "turn_end_token": when(f"{AGENT}enable_mtrl", "context.turn_end"),
    "n": "train.group_size",
    "tool_server_url": f"{ENV}options.tool_server.url",
    "tool_call_timeout": when(f"{AGENT}tool_server_url", f"{ENV}options.tool_server.seconds"),
    "tool_call_max_retries": when(f"{AGENT}tool_server_url", f"{ENV}options.tool_server.retries"),
    "max_concurrent_trajectories": "sampler.max_replies",
    "mask_overlong_loss": "loss.skip_unfinished",
    "mask_void_traj": "loss.skip_void",
    "num_gpus agent_records_dir": _UNREAD,
})

_COSMOS_RL = _under("rollout.", {
    "n_generation": lambda n, _: {"train.group_size": n, "filter.ratio": 1},
    "batch_size": "train.groups",
    "max_response_length": "context.max_reply_tokens context.max_episode_tokens",
    "gpu_memory_utilization": "sampler.memory_share",
    "sampling_config.temperature": "train.temperature",
    "sampling_config.top_p": "train.top_p",
    "sampling_config.top_k": rules.positive_or_none("train.top_k"),
    "parallelism.tp_size": "sampler.tensor_parallel",
    "parallelism.*": _PLACEMENT,
    "quantization": only("none"),
    "enable_chunked_prefill backend": _BUILT_IN,
}) | _under("rollout.multi_turn_config.", {
    "max_assistant_turns": lambda count, _: rules.turns(count),
    "enable": lambda on, _: {} if on else {"turn.max_turns": 1},
    "enable_tools": choice(f"{ENV}options.tools", {True: ["calc_gsm8k_reward"], False: []}),
    "enable_thinking": "context.think",
    "custom_chat_template_path": "context.chat_template",
    "add_generation_prompt continue_final_message": rules.prompt_ending,
}) | _under("policy.", {
    "model_name_or_path": "model.name",
    "model_max_length": "context.max_tokens",
    "model_gradient_checkpointing": "update.recompute_activations",
    "parallelism.n_init_replicas parallelism.dp_shard_size": rules.cosmos_workers,
    "parallelism.*": _PLACEMENT,
}) | _under("train.", {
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
    "optm_impl compile async_tp_enabled fsdp_reduce_dtype fsdp_reshard_after_forward": _PLACEMENT,
    "ckpt.save_freq": "checkpoints.every",
    "ckpt.enable_checkpoint": lambda on, _: {} if on else {"checkpoints.every": None},
    "ckpt.max_keep": "checkpoints.keep",
    "ckpt.save_mode": _STORAGE,
}) | _under(_COSMOS, {
    "type": choice("advantage.estimator", {"grpo": "grpo"}),
    "dataset.name": rules.cosmos_dataset,
    "dataset.subset dataset.split": rules.read_with(f"{_COSMOS}dataset.name"),
    "prompt_column_name": f"{ENV}options.columns.question",
    "response_column_name": f"{ENV}options.columns.answer",
    "reward_function": only("gsm8k", ["gsm8k"], "boxed_math", ["boxed_math"]),
    "temperature": "train.temperature",
    "epsilon_low": "loss.clip_low",
    "epsilon_high": "loss.clip_high",
    "lower_bound_ratio": "loss.dual_clip",
    "kl_beta": "kl.loss_coef",
    "mu_iterations": "update.epochs",
    "mini_batch": _MICRO_BATCHES,
    "min_filter_prefix_tokens": NoEffect("a start that a group's replies share keeps its loss"),
    "enable_dataset_cache dataloader_*": _STORAGE,
}) | _under("", {
    "logging.project_name": "wandb.project",
    "logging.experiment_name": "wandb.name",
    "logging.logger": rules.loggers,
    "redis": _PLACEMENT,
})
# fmt: on

TABLE: dict[str, Rule] = _RAGEN | _MEOW | _VERL | _VERL_TOOL | _COSMOS_RL

MODEL_KEYS = [key for key in reversed(TABLE) if TABLE[key] in ("model.name", rules.meow_actor)]
"""The keys that name the model, the one that wins first."""


def implied_env(theirs: Mapping[str, Any]) -> str | None:
    """The preset that is nearest to the trainer whose keys these are."""

    def has(*starts: str) -> bool:
        return any(key.startswith(starts) for key in theirs)

    if has("es_manager.train.env_configs"):
        return None
    if has("env_name", "task_prefix", "hf_instances_dir", "instance_id_", "agentic."):
        return "textworld"
    if has("rollout.multi_turn_config", _COSMOS):
        return "gsm8k"
    if has(AGENT, "reward_model.reward_manager") and not has(f"{ROLLOUT}multi_turn"):
        return "code" if theirs.get("reward_model.reward_manager") == "acecoder" else "math"
    if has(f"{ROLLOUT}multi_turn", "algorithm.aspo", "data.train_files"):
        return "calculator"
    return None
