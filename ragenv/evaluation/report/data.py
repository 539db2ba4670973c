"""All that the page shows, as the JSON that its script reads."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote

from ragenv.evaluation import results, scores
from ragenv.evaluation.report import episodes, wording
from ragenv.evaluation.report.comparison import Row, Table
from ragenv.evaluation.report.folders import (
    has_results,
    is_evaluation,
    read_figures,
    read_run_settings,
    read_test,
    why_unfinished,
)
from ragenv.evaluation.report.groups import UNSET, differing
from ragenv.evaluation.report.log import Log, read_log
from ragenv.files.runs import (
    BASELINES_FILE,
    METRICS_FILE,
    REPORT_FILE,
    read_lines,
    read_versioned,
    tasks_have_changed,
)

MAX_VALIDATIONS = 1000


def page_data(
    folders: Mapping[str, Path], tables: Sequence[Table], notes: Sequence[str], page: Path
) -> dict[str, Any]:
    """The more folders there are, the fewer episodes each shows, so that the page stays small."""
    shown = {name: path for name, path in folders.items() if has_results(path)}
    share = 1 / max(len(shown), 1)
    entries: list[dict[str, Any]] = [
        {"name": name, "link": _link(path / REPORT_FILE, page)}
        | (_evaluation(path, share) if is_evaluation(path) else _run(path, share))
        for name, path in shown.items()
    ]
    images: dict[str, Any] = {}
    for entry in entries:  # The page holds each image once, and a batch only lists its ids.
        images |= {id: image for batch in entry["batches"] for id, image in batch["images"].items()}
        entry["batches"] = [batch | {"images": list(batch["images"])} for batch in entry["batches"]]
    return {
        "folders": entries,
        "images": images,
        "tables": list(map(_table, tables)),
        "settings": _differing_settings(tables),
        "notes": notes,
    }


def _link(target: Path, page: Path) -> str | None:
    if not target.exists() or target == page.resolve():
        return None
    return "./" + quote(os.fsencode(os.path.relpath(target, page.resolve().parent)))


def _evaluation(folder: Path, share: float) -> dict[str, Any]:
    played = list(results.read_played(folder).values())
    figures = read_figures(folder)
    if figures is None and scores.by_task(played):
        figures = {**scores.figures(played), "baselines": {}, "unfinished": True}
    size = round(episodes.MAX_BATCHES * episodes.BATCH_BYTES * share)
    return {"kind": "evaluation", "result": figures, **episodes.of_evaluation(folder, played, size)}


def _run(folder: Path, share: float) -> dict[str, Any]:
    log, settings = read_log(folder / METRICS_FILE), read_run_settings(folder)
    baselines, have_changed = folder / BASELINES_FILE, tasks_have_changed(folder)
    success = log.success_by_step
    best = max(success, key=success.__getitem__) if success and not have_changed else None
    batches = episodes.MAX_BATCHES * share
    size = round(episodes.BATCH_BYTES * min(batches, 1))
    return {
        "kind": "run",
        "task": settings.get("env") or "+".join(settings.get("envs", ())),
        "model": settings.get("model", {}).get("name"),
        "recipe": settings.get("recipe"),
        "seed": settings.get("seed"),
        "steps": log.step,
        "plannedSteps": settings.get("steps"),
        "isFinished": not why_unfinished(folder),
        "warmed": any(each.is_after_warm_start for each in log.validations),
        "tasksChanged": have_changed,
        "curves": log.curves,
        "own": log.own_metrics,
        "averaged": log.steps_per_point,
        "validations": _validations(log, best),
        "best": best,
        "test": read_test(folder),
        "seen": log.validations[-1].figures["seen"] if log.validations else None,
        "seconds": log.seconds,
        "baselines": read_versioned(baselines, 1)["baselines"] if baselines.exists() else {},
        "warnings": read_lines(folder / "warnings.jsonl"),
        **episodes.of_run(folder, math.ceil(batches), size),
    }


def _validations(log: Log, best: int | None) -> list[list[float]]:
    """Rows of a step, its success and its interval. The first, the best and the last are never skipped."""
    stride = math.ceil(len(log.validations) / MAX_VALIDATIONS)
    return [
        [step, *(round(figures[key], 6) for key in ("success", "ci_low", "ci_high"))]
        for number, (step, figures, _) in enumerate(log.validations)
        if number % stride == 0 or step in (0, best, log.validations[-1].step)
    ]


def _table(table: Table) -> dict[str, Any]:
    return {
        "title": wording.title(table),
        "columns": wording.columns(table),
        "verdict": " ".join(wording.verdict(table)),
        "method": wording.method(table),
        "notes": table.notes,
        "rows": [
            {
                "name": row.group.name,
                "members": [member.name for member in row.group.members],
                "values": row.finished,
                "mean": row.mean,
                "interval": row.interval,
                "curve": _mean_curve(row),
            }
            for row in table.rows
        ],
    }


def _mean_curve(row: Row) -> list[list[float]]:
    """Rows of a step and the mean, lowest and highest validation success of the group's seeds.

    Each point has the same seeds: the finished ones, or all as long as none has finished.
    """
    members = [each for each in row.group.members if not each.unfinished] or row.group.members
    curves = [each.log.success_by_step for each in members if each.log and each.log.validations]
    steps = sorted(set(curves[0]).intersection(*curves)) if curves else []
    stride = len(steps) // MAX_VALIDATIONS + 1
    return [
        [step, *(round(of([curve[step] for curve in curves]), 6) for of in (fmean, min, max))]
        for step in steps[:-1:stride] + steps[-1:]
    ]


def _differing_settings(tables: Sequence[Table]) -> dict[str, Any]:
    """A row for each setting that differs between the groups of runs: its key, and their values."""
    groups = [row.group for table in tables for row in table.rows if row.group.members[0].log]
    all_settings = [group.settings for group in groups]
    keys = differing(all_settings)
    return {
        "groups": [group.name for group in groups],
        "rows": [[key, *(each.get(key, UNSET) for each in all_settings)] for key in keys],
    }
