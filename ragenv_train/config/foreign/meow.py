"""The variables of meow-tea-taro's scripts."""

from fnmatch import fnmatchcase
from pathlib import Path

from ragenv.config.loader import Layer
from ragenv_train.config.foreign import rules
from ragenv_train.config.foreign.rules import (
    ACTOR,
    BUILT_IN,
    ENV,
    KL_IN_LOSS,
    KL_IN_REWARD,
    STORAGE,
    ForeignKeys,
    NoEffect,
    only,
    under,
    when,
)

ENV_NAMES = ("env_name", "agentic.environment.name")


def _hub_repo(name: str, _: ForeignKeys) -> Layer | None:
    """meow-tea-taro's scripts come with a placeholder."""
    return None if name == "your-hf-repo-id" else {"checkpoints.repo": name}


def _actor(repo: str, foreign: ForeignKeys) -> Layer:
    """meow-tea-taro's critic starts from the base model, not from the actor."""
    base = foreign.first("base_model")
    return {"model.name": repo} | ({"critic.backbone": "own", "critic.model": base} if base else {})


def _critic(value: str, foreign: ForeignKeys) -> Layer:
    start = foreign.first("hf_critic_repo_id", "base_model", default=value)
    if start == foreign.get("hf_actor_repo_id"):  # Named anew, as the actor may be in a subfolder.
        return {"critic.backbone": "own", "critic.model": start}
    return rules.critic_model(start, foreign)


def _plays_alfworld(foreign: ForeignKeys) -> bool:
    ids = [value for key, value in foreign.defaults.items() if fnmatchcase(key, "envs.*.id")]
    return "ragenv/ALFWorld-v0" in ids if ids else foreign.first(*ENV_NAMES) == "alfworld"


def _reward(value: str, foreign: ForeignKeys) -> Layer | None:
    """ALFWorld scores nothing but the win, so there the two methods are the same."""
    if _plays_alfworld(foreign):
        return only("single", "dense")(value, foreign)
    return {f"{ENV}options.reward": value}


def _task(value: str, foreign: ForeignKeys) -> Layer:
    if _plays_alfworld(foreign) or _folder(foreign, "instances"):
        return {}  # The folder and its lists then say which games there are.
    return {f"{ENV}options.task": "tw-simple" if value in ("tw_dense", "tw_simple") else value}


def _ids(value: int, foreign: ForeignKeys) -> Layer | None:
    if _plays_alfworld(foreign):
        return None
    first = foreign.first("instance_id_start", default=50001)
    last = foreign.first("instance_id_end", default=55000)
    return {f"{ENV}options.instance_ids.train": [first, last]}


def _data(value: str, foreign: ForeignKeys) -> Layer | None:
    games = _folder(foreign, "instances")
    lists = _folder(foreign, "train_data")
    if _plays_alfworld(foreign) and (games is None or games.startswith("hf://")):
        return None  # ALFWorld's own download is played.
    return {f"{ENV}options.games": games, f"{ENV}options.lists": lists} if games else {}


def _folder(foreign: ForeignKeys, kind: str) -> str | None:
    """meow-tea-taro downloads into its local folders, so one that exists needs no hub."""
    local = foreign.first(f"local_{kind}_dir")
    if local and Path(local).is_dir():
        return str(local)
    repo = foreign.first("hf_data_repo")
    subfolder = foreign.first(f"hf_{kind}_dir")
    return f"hf://{repo}/{subfolder}" if repo and subfolder else None


# fmt: off
KEYS = under("", {
    " ".join(ENV_NAMES): only("textworld", "alfworld"),
    "task_prefix": _task,
    "instance_id_start instance_id_end": _ids,
    "reward_method reward_density agentic.reward.density": _reward,
    "hf_data_repo hf_instances_dir hf_train_data_dir local_instances_dir local_train_data_dir":
        _data,
    "local_parquet_dir": STORAGE,
    # Its scripts only download into the two `_model_path` folders, so the later keys win over them.
    "actor_model_path base_model": "model.name",
    "hf_actor_repo_id": _actor,
    "hf_actor_model_path": when("hf_actor_repo_id", "model.subfolder"),
    "critic_model_path hf_critic_repo_id": _critic,
    "hf_critic_model_path": when("hf_critic_repo_id", lambda inside, foreign: {
        "critic.model": foreign["hf_critic_repo_id"], "critic.subfolder": inside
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
    "reward_type reward_manager rollout_name agentic.reward.type": BUILT_IN,
    "adv_estimator": rules.estimator,
    "gamma": "advantage.gamma",
    "use_kl_in_reward algorithm.use_kl_in_reward": rules.kl_switch("kl.reward_coef"),
    f"use_kl_loss {ACTOR}use_kl_loss": rules.kl_switch("kl.loss_coef"),
    "kl_coef": when(KL_IN_REWARD, "kl.reward_coef", "kl.reward_coef"),
    "kl_loss_coef": when(KL_IN_LOSS, "kl.loss_coef", "kl.loss_coef"),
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
    "save_hf_repo_id trainer.hf_kwargs.save_hf_repo_id": _hub_repo,
    "resume_wandb_logs trainer.hf_kwargs.resume_wandb_logs":
        NoEffect("a resumed run always goes on in the same W&B run"),
})
# fmt: on
