"""The kinds of entry in the table, and the translations that take more than a line."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ragenv.textfiles import read_text

ENV = "<env>."
"""A key of ours that starts with this belongs to the run's one environment."""

AGENT, ROLLOUT = "actor_rollout_ref.agent.", "actor_rollout_ref.rollout."

Ours = Mapping[str, Any]

_USUAL_KL = 0.001


class Theirs(dict[str, Any]):
    below: Mapping[str, Any]
    """Our own settings that these go on top of, if the user chose a preset."""

    def first(self, *keys: str, default: Any = None) -> Any:
        return next((self[key] for key in keys if self.get(key) not in (None, "")), default)

    @property
    def samples(self) -> int:
        """verl counts batches in prompts, each of which has this many episodes."""
        is_ragen = any(key.startswith(("es_manager", "agent_proxy", "ppo_mini")) for key in self)
        usual = 1 if is_ragen else self.below.get("train.group_size", 1)
        return int(self.first(f"{ROLLOUT}n", f"{AGENT}n", default=usual))

    @property
    def uses_tools(self) -> bool:
        marks = (AGENT, f"{ROLLOUT}multi_turn.", "rollout.", "data.train_files")
        return any(key.startswith(marks) for key in self)


Function = Callable[[Any, Theirs], Ours | None]
"""It gives None if the key has no effect beside the others."""


class Plumbing(NamedTuple):
    reason: str


Rule = str | Function | Plumbing
"""Our key or keys for the same value; a function of the value and all of theirs; or no effect."""


def to(key: str, convert: Callable[[Any], Any]) -> Function:
    return lambda value, _: {key: convert(value)}


def choice(key: str, names: Mapping[Any, Any]) -> Function:
    def rule(value: Any, _: Theirs) -> Ours:
        if value not in names:
            raise ValueError(f"ragenv supports {', '.join(map(str, names))}.")
        return {key: names[value]}

    return rule


def only(*values: Any) -> Function:
    """A key of which ragenv has just the usual behaviour."""

    def rule(value: Any, _: Theirs) -> Ours:
        if value not in values:
            raise ValueError(f"ragenv supports only {', '.join(map(str, values))}.")
        return {}

    return rule


def when(condition: str | tuple[str, ...], rule: str | Function, ours: str = "") -> Function:
    """A key that is read only if a `condition` key is on; if none is given, if `ours` is."""
    keys = (condition,) if isinstance(condition, str) else condition

    def conditional(value: Any, theirs: Theirs) -> Ours | None:
        if not theirs.first(*keys, default=theirs.below.get(ours)):
            return None
        return {rule: value} if isinstance(rule, str) else rule(value, theirs)

    return conditional


def read_with(*keys: str) -> Function:
    """A key that the rule of one of these reads."""
    return when(keys, lambda *_: {})


def kl_switch(ours: str) -> Function:
    return lambda on, theirs: {ours: (theirs.below.get(ours) or _USUAL_KL) * bool(on)}


def positive_or_none(value: Any) -> int | None:
    return int(value) if int(value) > 0 else None


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [part.strip() for part in str(value).split(",")]


def estimator(value: str, theirs: Theirs) -> Ours:
    name = str(value).replace("_plus_plus", "_pp").removesuffix("_vectorized")
    bi_level = name == "gae" and theirs.get("algorithm.bi_level_gae")
    return {"advantage.estimator": "bi_level_gae" if bi_level else name}


def normalization(method: str, theirs: Theirs) -> Ours | None:
    """In RAGEN, this is what makes GRPO's advantage."""
    if theirs.get("agent_proxy.use_turn_scores"):
        return {"reward.normalization": "identity"}
    if theirs.get("algorithm.adv_estimator") != "grpo":
        return {"reward.normalization": method}
    if method == "asym_clip" or theirs.first("agent_proxy.reward_normalization.grouping") not in (
        None,
        "state",
    ):
        raise ValueError(
            "GRPO here takes mean or mean_std, within a group. Use reinforce_pp for this."
        )
    return None if method == "identity" else {"advantage.divide_by_std": method == "mean_std"}


def meow_actor(repo: str, theirs: Theirs) -> Ours:
    """Its critic starts from the base model, not from the actor."""
    base = theirs.first("base_model")
    return {"model.name": repo} | ({"critic.backbone": "own", "critic.model": base} if base else {})


def mini_batch(value: int, theirs: Theirs) -> Ours:
    return {"update.mini_batch_episodes": int(value) * theirs.samples}


def critic_mini_batch(value: int, theirs: Theirs) -> Ours:
    actors = theirs.first("actor_rollout_ref.actor.ppo_mini_batch_size", "ppo_mini_batch_size")
    if actors not in (None, value):
        raise ValueError(f"the critic shares the actor's mini-batches, of {actors}.")
    return mini_batch(value, theirs)


def prompts_per_step(value: int, theirs: Theirs) -> Ours:
    if "es_manager.train.env_groups" in theirs:
        return {}  # RAGEN sets it from its groups.
    if theirs.below:
        return {"train.groups": value}
    # verl has no rollout filter, and one sample per prompt unless told otherwise.
    return {"train.groups": value, "train.group_size": theirs.samples, "filter.ratio": 1}


def context_length(value: int, theirs: Theirs) -> Ours:
    """verl has a prompt limit and a response limit, and the context is their sum."""
    prompt, response = (
        theirs.first(f"{AGENT}{name}", f"data.{name}", name, default=0)
        for name in ("max_prompt_length", "max_response_length")
    )
    ours = {"context.max_tokens": prompt + response} if prompt and response else {}
    if response and theirs.uses_tools:
        ours["context.max_reply_tokens"] = response
    return ours | ({"context.max_episode_tokens": response} if response else {})


def validation_groups(value: int, theirs: Theirs) -> Ours:
    return {"val.groups": value * theirs.first("trainer.validation_steps", default=1)}


def validation_shares(value: list[int], theirs: Theirs) -> Ours:
    return {
        "val.n_groups": [n * theirs.first("trainer.validation_steps", default=1) for n in value]
    }


def critic_model(value: str, theirs: Theirs) -> Ours:
    actor = theirs.first(
        "actor_rollout_ref.model.path", "model_path", "actor_model_path", "base_model"
    )
    return {"critic.backbone": "own"} | ({} if value == actor else {"critic.model": value})


def workers(value: int, theirs: Theirs) -> Ours:
    nodes = theirs.first("trainer.nnodes", "nnodes", default=1)
    per_node = theirs.first("trainer.n_gpus_per_node", default=1 if nodes == 1 else 8)
    spread = {"cluster.workers_per_node": per_node, "cluster.address": "auto"} if nodes > 1 else {}
    return {"cluster.workers": nodes * per_node, **spread}


def loggers(value: Any, theirs: Theirs) -> Ours:
    if unknown := set(listed(value)) - {"console", "wandb"}:
        raise ValueError(f"ragenv logs to console and wandb, not to {min(unknown)}.")
    project = theirs.first("trainer.project_name", "logging.project_name", default="ragenv")
    return {"wandb.project": project if "wandb" in listed(value) else None}


def turns(count: int) -> Ours:
    return {"turn.max_turns": count, f"{ENV}max_actions": count * 8}


def tool_rounds(value: int, theirs: Theirs) -> Ours:
    return turns(value + 1 if theirs.get(f"{AGENT}enable_agent", True) else 1)


def assistant_turns(value: int, theirs: Theirs) -> Ours:
    replies = theirs.first(f"{ROLLOUT}multi_turn.max_assistant_turns", default=10**6)
    return turns(
        min(replies, theirs.first(f"{ROLLOUT}multi_turn.max_user_turns", default=10**6) + 1)
    )


def stop_strings(value: Any, theirs: Theirs) -> Ours:
    """A list, or the path of a file that holds one with commas."""
    is_file = isinstance(value, str) and len(value) < 250 and Path(value).is_file()
    text = read_text(Path(value)).removesuffix("\n") if is_file else value
    if isinstance(text, str) and not is_file and "/" in text and "<" not in text:
        raise ValueError("there is no such file.")
    strings = text if isinstance(text, list) else text.split(",")
    return {"context.stop_strings": [string for string in strings if string]}


def own_turns(value: bool, theirs: Theirs) -> Ours:
    ours: dict[str, Any] = {"context.observations": "message" if value else "spliced"}
    if value and not theirs.first(f"{AGENT}action_stop_tokens"):  # Every reply is then an action.
        ours["turn.min_turns"] = theirs.first(f"{AGENT}max_turns", default=0)
    return ours


def observation_role(value: str, theirs: Theirs) -> Ours:
    separator = f"\n<|im_start|>{value}\n{{obs}}<|im_end|>\n<|im_start|>assistant\n"
    return {} if value == "user" else {"context.turn_separator": separator}


def data_files(value: Any, theirs: Theirs) -> Ours:
    held_out = theirs.first("data.val_files")
    files = {"train": theirs.first("data.train_files"), "val": held_out, "test": held_out}
    return {f"{ENV}options.dataset": files}


def aspo_marks(value: bool, theirs: Theirs) -> Ours:
    names = {
        "prefer_structured_tool_calls": "call",
        "markdown_backticks": "fence",
        "html_code_tags": "tag",
    }
    on = [
        mark
        for key, mark in names.items()
        if theirs.get(f"algorithm.aspo.code_detection.{key}", True)
    ]
    return {"aspo.marks": on}


def prompt_ending(value: bool, theirs: Theirs) -> Ours:
    header = theirs.get("rollout.multi_turn_config.add_generation_prompt", True)
    continues = theirs.get("rollout.multi_turn_config.continue_final_message", False)
    if header and continues:
        raise ValueError("continue_final_message needs add_generation_prompt = false.")
    return {"context.prompt_ending": "header" if header else "open" if continues else "closed"}


def cosmos_dataset(value: Any, theirs: Theirs) -> Ours:
    name, subset, split = (
        theirs.first(f"train.train_policy.dataset.{k}") for k in ("name", "subset", "split")
    )
    if not Path(name).suffix:
        name += f":{subset}" * bool(subset) + "@" + "+".join(listed(split or "train"))
    return {f"{ENV}options.dataset": {"train": name, "val": None, "test": None}}


def cosmos_workers(value: int, theirs: Theirs) -> Ours:
    sizes = (
        theirs.first(f"policy.parallelism.{k}", default=1)
        for k in ("n_init_replicas", "dp_shard_size")
    )
    return {"cluster.workers": max(1, next(sizes) * next(sizes))}


def meow_task(value: str, theirs: Theirs) -> Ours:
    if _meow_folder(theirs, "instances"):
        return {}  # The folder and its lists then say which games there are.
    return {f"{ENV}options.task": "tw-simple" if value in ("tw_dense", "tw_simple") else value}


def meow_ids(value: int, theirs: Theirs) -> Ours:
    ids = [
        theirs.first("instance_id_start", default=50001),
        theirs.first("instance_id_end", default=55000),
    ]
    return {f"{ENV}options.instance_ids.train": ids}


def meow_data(value: str, theirs: Theirs) -> Ours:
    folders = {
        "games": _meow_folder(theirs, "instances"),
        "lists": _meow_folder(theirs, "train_data"),
    }
    return {f"{ENV}options.{name}": folder for name, folder in folders.items() if folders["games"]}


def _meow_folder(theirs: Theirs, kind: str) -> str | None:
    """Its scripts download into the local folders, so one that is there needs no hub."""
    local, repo, inside = (
        theirs.first(k) for k in (f"local_{kind}_dir", "hf_data_repo", f"hf_{kind}_dir")
    )
    if repo and inside and not (local and Path(local).is_dir()):
        return f"hf://{repo}/{inside}"
    return local if local and Path(local).is_dir() else None
