"""verl-tool's keys."""

from pathlib import Path
from typing import Any

from ragenv.config.loader import Layer
from ragenv.files.text import read_text
from ragenv_train.config.foreign import rules
from ragenv_train.config.foreign.rules import (
    AGENT,
    ENV,
    UNREAD,
    ForeignKeys,
    NoEffect,
    choice,
    to,
    under,
    when,
)


def _tool_rounds(value: int, foreign: ForeignKeys) -> Layer:
    return rules.turns(value + 1 if foreign.get(f"{AGENT}enable_agent", True) else 1)


def _stop_strings(value: Any, foreign: ForeignKeys) -> Layer:
    """A list, or the path of a file that holds one with commas."""
    is_file = isinstance(value, str) and len(value) < 250 and Path(value).is_file()
    text = read_text(Path(value)).removesuffix("\n") if is_file else value
    if isinstance(text, str) and not is_file and "/" in text and "<" not in text:
        raise ValueError("there is no such file.")
    strings = text if isinstance(text, list) else text.split(",")
    return {"context.stop_strings": [string for string in strings if string]}


def _observation_turns(value: bool, foreign: ForeignKeys) -> Layer:
    native: dict[str, Any] = {"context.observations": "message" if value else "spliced"}
    if value and not foreign.first(f"{AGENT}action_stop_tokens"):  # Every reply is then an action.
        native["turn.min_turns"] = foreign.first(f"{AGENT}max_turns", default=0)
    return native


def _observation_role(value: str, foreign: ForeignKeys) -> Layer:
    separator = f"\n<|im_start|>{value}\n{{obs}}<|im_end|>\n<|im_start|>assistant\n"
    return {} if value == "user" else {"context.turn_separator": separator}


# fmt: off
KEYS = under(AGENT, {
    "max_turns": _tool_rounds,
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
    "action_stop_tokens": _stop_strings,
    "additional_eos_token_ids": to("context.end_ids", lambda ids: list(map(int, rules.as_list(ids)))),
    "mask_observations": choice("context.train_on", {True: "replies", False: "observations"}),
    "force_finish_for_last_turn": lambda on, _: {"turn.force_last_answer": True} if on else {},
    "enable_mtrl": _observation_turns,
    "mtrl_role": when(f"{AGENT}enable_mtrl", _observation_role),
    "mtrl_sep": when(f"{AGENT}enable_mtrl", "context.turn_separator"),
    "turn_end_token": when(f"{AGENT}enable_mtrl", "context.turn_end"),
    "n": "train.group_size",
    "tool_server_url": f"{ENV}options.tool_server.url",
    "tool_call_timeout": when(f"{AGENT}tool_server_url", f"{ENV}options.tool_server.seconds"),
    "tool_call_max_retries": when(f"{AGENT}tool_server_url", f"{ENV}options.tool_server.retries"),
    "max_concurrent_trajectories": "sampler.max_replies",
    "mask_overlong_loss": "loss.skip_unfinished",
    "mask_void_traj": "loss.skip_void",
    "num_gpus agent_records_dir": UNREAD,
})
# fmt: on
