"""RAGEN's keys for its rollout filter, of which several together choose one filter."""

from typing import Any

from ragenv.config.loader import Layer
from ragenv_train.config.foreign.rules import ROLLOUT, ForeignKeys

_FILTER = f"{ROLLOUT}rollout_filter_"
_METRICS = {
    "reward_variance": "std",  # Despite its name, RAGEN takes the standard deviation.
    "reward": "mean",
    "reward_sum": "sum",
    "entropy": "entropy",
    "entropy_variance": "entropy_std",
    "length": "length",
}
_STRATEGIES = {"top_k": "top_share", "top_k_abs": "top_count", "min_p": "min_p", "top_p": "top_p"}
_TYPES = {"largest": "high", "smallest": "low", "std": "high", "std_rev": "low"}


def strategy(_: Any, foreign: ForeignKeys) -> Layer:
    """With no strategy or value given, the filter keeps a share of the groups, as in older files."""
    value = foreign.first(f"{_FILTER}value")
    name = foreign.first(f"{_FILTER}strategy", default="top_k" if value is None else "top_p")
    if name not in _STRATEGIES:
        raise ValueError(f"the strategy must be one of {', '.join(_STRATEGIES)}.")
    mode = foreign.first(f"{_FILTER}top_p_prob_mode", default="linear")
    if mode not in ("linear", "softmax"):
        raise ValueError("top_p_prob_mode must be linear or softmax.")
    rank = "top_p_softmax" if (name, mode) == ("top_p", "softmax") else _STRATEGIES[name]
    native: dict[str, Any] = {"filter.rank": rank}
    if f"{_FILTER}strategy" in foreign and value is None:
        value = foreign.first(f"{_FILTER}ratio", default=1)
    if value is not None:
        native |= {"filter.count": int(value)} if rank == "top_count" else {"filter.ratio": value}
    return native


def filter_type(value: str, foreign: ForeignKeys) -> Layer:
    """It is `largest` or `smallest`. In RAGEN's older files it names the whole filter."""
    newer_keys = (f"{_FILTER}{key}" for key in ("strategy", "value", "metric", "include_zero"))
    if value not in ("largest", "smallest") and foreign.first(*newer_keys) is None:
        return {"filter.rank": value}
    if value not in _TYPES:
        raise ValueError(f"ragenv supports {', '.join(_TYPES)}.")
    return {**strategy(value, foreign), "filter.prefer": _TYPES[value]}


def metric(value: str, foreign: ForeignKeys) -> Layer:
    if value not in _METRICS:
        raise ValueError(f"ragenv supports {', '.join(_METRICS)}.")
    return {**strategy(value, foreign), "filter.metric": _METRICS[value]}


def include_zero(value: bool, foreign: ForeignKeys) -> Layer:
    return {**strategy(value, foreign), "filter.keep_zero": value}
