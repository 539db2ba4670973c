"""The kinds of entry in the table, and the translations that take more than a line."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ragenv.files.text import read_text

ENV = "<env>."
"""A key of ours that starts with this belongs to the run's one environment."""

AGENT, ROLLOUT = "actor_rollout_ref.agent.", "actor_rollout_ref.rollout."

Ours = Mapping[str, Any]

_DEFAULT_KL_COEF = 0.001


class Theirs(dict[str, Any]):
    """Their dotted keys. `preset` has the settings of ours that they adjust, if `--env` is given."""

    def __init__(self, values: Mapping[str, Any], preset: Ours) -> None:
        super().__init__(values)
        self.preset = preset

    def first(self, *keys: str, default: Any = None) -> Any:
        """The value of the first of `keys` that is neither missing nor empty."""
        return next((self[key] for key in keys if self.get(key) not in (None, "")), default)

    @property
    def group_size(self) -> int:
        """verl counts batches in prompts, each of which has this many episodes."""
        is_ragen = any(key.startswith(("es_manager", "agent_proxy", "ppo_mini")) for key in self)
        default = 1 if is_ragen else self.preset.get("train.group_size", 1)
        return int(self.first(f"{ROLLOUT}n", f"{AGENT}n", "rollout_n", default=default))


class NoEffect(NamedTuple):
    reason: str


Function = Callable[[Any, Theirs], Ours | None]
"""Our settings for one value of theirs, or None if their other keys leave it without effect."""

Rule = str | Function | NoEffect


def apply_rule(rule: str | Function, value: Any, theirs: Theirs) -> Ours | None:
    """A string names the keys of ours that take the value as it is, with spaces between them."""
    return dict.fromkeys(rule.split(), value) if isinstance(rule, str) else rule(value, theirs)


def to(key: str, convert: Callable[[Any], Any]) -> Function:
    return lambda value, _: {key: convert(value)}


def choice(key: str, names: Mapping[Any, Any]) -> Function:
    def rule(value: Any, _: Theirs) -> Ours:
        if value not in names:
            raise ValueError(f"ragenv supports {', '.join(map(str, names))}.")
        return {key: names[value]}

    return rule


def only(*values: Any) -> Function:
    """A key that is accepted only at the values which describe what ragenv does anyway."""

    def rule(value: Any, _: Theirs) -> Ours:
        if value not in values:
            raise ValueError(f"ragenv supports only {', '.join(map(str, values))}.")
        return {}

    return rule


def when(condition: str | tuple[str, ...], rule: str | Function, ours: str = "") -> Function:
    """A key that counts only if a `condition` key is on or, with none given, the preset's `ours`."""
    keys = (condition,) if isinstance(condition, str) else condition

    def conditional(value: Any, theirs: Theirs) -> Ours | None:
        if not theirs.first(*keys, default=theirs.preset.get(ours)):
            return None
        return apply_rule(rule, value, theirs)

    return conditional


def read_with(*keys: str) -> Function:
    """A key that sets nothing itself, because the rule for one of `keys` reads it."""
    return when(keys, lambda *_: {})


def switch_for(off: Ours, *needs: str) -> Function:
    """A key that switches on what one of the keys in `needs` then describes."""

    def rule(on: bool, theirs: Theirs) -> Ours:
        if on and theirs.first(*needs) is None:
            raise ValueError(f"it needs {needs[0]}.")
        return {} if on else off

    return rule


def kl_switch(ours: str) -> Function:
    return lambda on, theirs: {ours: (theirs.preset.get(ours) or _DEFAULT_KL_COEF) if on else 0.0}


def kl_target(kind: str, theirs: Theirs) -> Ours | None:
    target = theirs.first("algorithm.kl_ctrl.target_kl", default=0.1)
    return choice("kl.target", {"fixed": None, "adaptive": target})(kind, theirs)


def positive_or_none(key: str) -> Function:
    return to(key, lambda value: int(value) if int(value) > 0 else None)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [part.strip() for part in str(value).split(",")]


def tags(key: str) -> Function:
    return to(key, lambda value: list(map(str, as_list(value))))


def context_mode(mode: str, theirs: Theirs) -> Ours:
    """With no history, RAGEN's three modes give the same prompt. `max_context_window` sets it."""
    if mode == "single_turn" and theirs.get("agent_proxy.max_context_window") != 1:
        raise ValueError(
            "ragenv keeps earlier turns as messages, and not as text in one message. Use "
            "limited_multi_turn."
        )
    return only("full", "limited_multi_turn", "single_turn")(mode, theirs) or {}


def hub_repo(name: str, _: Theirs) -> Ours | None:
    """meow-tea-taro's scripts come with a placeholder."""
    return None if name == "your-hf-repo-id" else {"checkpoints.repo": name}


def estimator(value: str, theirs: Theirs) -> Ours:
    name = str(value).replace("_plus_plus", "_pp").removesuffix("_vectorized")
    bi_level = name == "gae" and theirs.get("algorithm.bi_level_gae")
    return {"advantage.estimator": "bi_level_gae" if bi_level else name}


def normalization(method: str, theirs: Theirs) -> Ours | None:
    """RAGEN computes GRPO's advantage by normalising rewards, so there this sets the advantage."""
    if theirs.get("agent_proxy.use_turn_scores"):
        return {"reward.normalization": "identity"}
    if theirs.get("algorithm.adv_estimator") != "grpo":
        return {"reward.normalization": method}
    grouping = theirs.first("agent_proxy.reward_normalization.grouping", default="state")
    if method == "asym_clip" or grouping != "state":
        raise ValueError(
            "GRPO here takes mean or mean_std, within a group. Use reinforce_pp for this."
        )
    return None if method == "identity" else {"advantage.divide_by_std": method == "mean_std"}


def meow_actor(repo: str, theirs: Theirs) -> Ours:
    """meow-tea-taro's critic starts from the base model, not from the actor."""
    base = theirs.first("base_model")
    return {"model.name": repo} | ({"critic.backbone": "own", "critic.model": base} if base else {})


def meow_critic(value: str, theirs: Theirs) -> Ours:
    start = theirs.first("hf_critic_repo_id", "base_model", default=value)
    if start == theirs.get("hf_actor_repo_id"):  # Named anew, as the actor may be in a subfolder.
        return {"critic.backbone": "own", "critic.model": start}
    return critic_model(start, theirs)


def mini_batch(value: int, theirs: Theirs) -> Ours:
    return {"update.mini_batch_episodes": int(value) * theirs.group_size}


def critic_mini_batch(value: int, theirs: Theirs) -> Ours:
    actors = theirs.first("actor_rollout_ref.actor.ppo_mini_batch_size", "ppo_mini_batch_size")
    if actors not in (None, value):
        raise ValueError(f"the critic shares the actor's mini-batches, of {actors}.")
    return mini_batch(value, theirs)


def prompts_per_step(value: int, theirs: Theirs) -> Ours:
    if "es_manager.train.env_groups" in theirs:
        return {}  # RAGEN sets it from its groups.
    if theirs.preset:
        return {"train.groups": value}
    # verl has no rollout filter, and one sample per prompt unless told otherwise.
    return {"train.groups": value, "train.group_size": theirs.group_size, "filter.ratio": 1}


def context_length(value: int, theirs: Theirs) -> Ours:
    """verl has a prompt limit and a response limit, and the context is their sum."""
    prompt, response = (
        theirs.first(f"{AGENT}{name}", f"data.{name}", name, default=0)
        for name in ("max_prompt_length", "max_response_length")
    )
    if not response:
        return {}
    ours = {"context.max_episode_tokens": response}
    if prompt:
        ours["context.max_tokens"] = prompt + response
    tool_keys = (AGENT, f"{ROLLOUT}multi_turn.", "rollout.", "data.train_files")
    if any(key.startswith(tool_keys) for key in theirs):
        ours["context.max_reply_tokens"] = response
    return ours


def validation_groups(value: int, theirs: Theirs) -> Ours:
    return {"val.groups": value * theirs.first("trainer.validation_steps", default=1)}


def validation_shares(value: list[int], theirs: Theirs) -> Ours:
    rounds = theirs.first("trainer.validation_steps", default=1)
    return {"val.n_groups": [groups * rounds for groups in value]}


def critic_model(value: str, theirs: Theirs) -> Ours:
    actor = theirs.first(
        "hf_actor_repo_id",
        "base_model",
        "actor_model_path",
        "actor_rollout_ref.model.path",
        "model_path",
    )
    return {"critic.backbone": "own"} | ({} if value == actor else {"critic.model": value})


def workers(value: int, theirs: Theirs) -> Ours:
    nodes = theirs.first("trainer.nnodes", "nnodes", default=1)
    per_node = theirs.first("trainer.n_gpus_per_node", default=1 if nodes == 1 else 8)
    spread = {"cluster.workers_per_node": per_node, "cluster.address": "auto"} if nodes > 1 else {}
    return {"cluster.workers": nodes * per_node, **spread}


def loggers(value: Any, theirs: Theirs) -> Ours:
    if unknown := set(as_list(value)) - {"console", "wandb"}:
        raise ValueError(f"ragenv logs to console and wandb, not to {min(unknown)}.")
    project = theirs.first("trainer.project_name", "logging.project_name", default="ragenv")
    return {"wandb.project": project if "wandb" in as_list(value) else None}


def turns(count: int) -> Ours:
    return {"turn.max_turns": count, f"{ENV}max_actions": count * 8}


def tool_rounds(value: int, theirs: Theirs) -> Ours:
    return turns(value + 1 if theirs.get(f"{AGENT}enable_agent", True) else 1)


def assistant_turns(value: int, theirs: Theirs) -> Ours:
    replies = theirs.first(f"{ROLLOUT}multi_turn.max_assistant_turns", default=10**6)
    tool_results = theirs.first(f"{ROLLOUT}multi_turn.max_user_turns", default=10**6)
    return turns(min(replies, tool_results + 1))


def stop_strings(value: Any, theirs: Theirs) -> Ours:
    """A list, or the path of a file that holds one with commas."""
    is_file = isinstance(value, str) and len(value) < 250 and Path(value).is_file()
    text = read_text(Path(value)).removesuffix("\n") if is_file else value
    if isinstance(text, str) and not is_file and "/" in text and "<" not in text:
        raise ValueError("there is no such file.")
    strings = text if isinstance(text, list) else text.split(",")
    return {"context.stop_strings": [string for string in strings if string]}


def observation_turns(value: bool, theirs: Theirs) -> Ours:
    ours: dict[str, Any] = {"context.observations": "message" if value else "spliced"}
    if value and not theirs.first(f"{AGENT}action_stop_tokens"):  # Every reply is then an action.
        ours["turn.min_turns"] = theirs.first(f"{AGENT}max_turns", default=0)
    return ours


def observation_role(value: str, theirs: Theirs) -> Ours:
    separator = f"\n<|im_start|>{value}\n{{obs}}<|im_end|>\n<|im_start|>assistant\n"
    return {} if value == "user" else {"context.turn_separator": separator}


def data_files(value: Any, theirs: Theirs) -> Ours:
    val_files = theirs.first("data.val_files")
    files = {"train": theirs.first("data.train_files"), "val": val_files, "test": val_files}
    return {f"{ENV}options.dataset": files}


def aspo_marks(value: bool, theirs: Theirs) -> Ours:
    marks = {
        "prefer_structured_tool_calls": "call",
        "markdown_backticks": "fence",
        "html_code_tags": "tag",
    }
    on = [key for key in marks if theirs.get(f"algorithm.aspo.code_detection.{key}", True)]
    return {"aspo.marks": [marks[key] for key in on]}


def prompt_ending(value: bool, theirs: Theirs) -> Ours:
    header = theirs.get("rollout.multi_turn_config.add_generation_prompt", True)
    continues = theirs.get("rollout.multi_turn_config.continue_final_message", False)
    if header and continues:
        raise ValueError("continue_final_message needs add_generation_prompt = false.")
    return {"context.prompt_ending": "header" if header else "open" if continues else "closed"}


def cosmos_dataset(name: str, theirs: Theirs) -> Ours:
    if not Path(name).suffix:  # It is on the hub: `name:subset@split+split`.
        subset = theirs.first("train.train_policy.dataset.subset")
        splits = "+".join(as_list(theirs.first("train.train_policy.dataset.split") or "train"))
        name = f"{name}:{subset}@{splits}" if subset else f"{name}@{splits}"
    return {f"{ENV}options.dataset": {"train": name, "val": None, "test": None}}


def cosmos_workers(value: int, theirs: Theirs) -> Ours:
    replicas = theirs.first("policy.parallelism.n_init_replicas", default=1)
    shards = theirs.first("policy.parallelism.dp_shard_size", default=1)
    return {"cluster.workers": max(1, replicas * shards)}


def meow_task(value: str, theirs: Theirs) -> Ours:
    if _meow_folder(theirs, "instances"):
        return {}  # The folder and its lists then say which games there are.
    return {f"{ENV}options.task": "tw-simple" if value in ("tw_dense", "tw_simple") else value}


def meow_ids(value: int, theirs: Theirs) -> Ours:
    first = theirs.first("instance_id_start", default=50001)
    last = theirs.first("instance_id_end", default=55000)
    return {f"{ENV}options.instance_ids.train": [first, last]}


def meow_data(value: str, theirs: Theirs) -> Ours:
    games = _meow_folder(theirs, "instances")
    lists = _meow_folder(theirs, "train_data")
    return {f"{ENV}options.games": games, f"{ENV}options.lists": lists} if games else {}


def _meow_folder(theirs: Theirs, kind: str) -> str | None:
    """meow-tea-taro downloads into its local folders, so one that exists needs no hub."""
    local = theirs.first(f"local_{kind}_dir")
    if local and Path(local).is_dir():
        return str(local)
    repo = theirs.first("hf_data_repo")
    subfolder = theirs.first(f"hf_{kind}_dir")
    return f"hf://{repo}/{subfolder}" if repo and subfolder else None


def refill(on: bool, theirs: Theirs) -> Ours:
    """verl counts the first batch too, and has no limit at 0. ragenv then stops at ten batches."""
    batches = int(theirs.first("algorithm.filter_groups.max_num_gen_batches", default=0))
    return {"refill.rounds": (batches if batches > 0 else 10) - 1 if on else 0}


def overlong(section: str) -> dict[str, Rule]:
    """The keys of one of the places where verl has had its overlong buffer."""
    switch = f"{section}.enable"
    return {
        switch: switch_for({"overlong.buffer": 0}, f"{section}.len"),
        f"{section}.len": when(switch, "overlong.buffer"),
        f"{section}.penalty_factor": when(switch, "overlong.penalty"),
        f"{section}.log": NoEffect("the penalty is always part of train/score"),
    }
