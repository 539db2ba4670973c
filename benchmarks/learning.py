"""Scores finished runs on the test split, as the rows of a table, and draws their validation curves.

    python -m benchmarks.learning RUN [RUN ...] [--curves FILE.png]

A run with a warm start is compared in pairs with the model that RL started from. The curves need the
extra `bench`.
"""

import argparse
from pathlib import Path

from ragenv.config.loader import read_layer
from ragenv.errors import require
from ragenv.evaluation.evaluate import Contestant, Evaluation
from ragenv.evaluation.formats import settings_for
from ragenv.evaluation.scores import Figures, paired
from ragenv.rollout import Episode
from ragenv.runs import read_metrics


def tested(model: Path, tasks: int, baselines: bool) -> tuple[Figures, list[Episode]]:
    player = Contestant(model=str(model))
    evaluation = Evaluation(settings_for(player, None), player, tasks=tasks, baselines=baselines)
    return evaluation.run(model.with_name(f"test-{model.name}"))


def row(run: Path, tasks: int) -> str:
    config, (result, episodes) = read_layer(run / "config.yaml"), tested(run / "model", tasks, True)
    warm = gain = ""
    if (run / "warm_model").exists():
        before, earlier = tested(run / "warm_model", tasks, False)
        warm, gain = (
            _interval(before, "success"),
            _interval(paired(episodes, earlier), "difference"),
        )
    baselines = (f"{result['baselines'][name]['success']:.1%}" for name in ("random", "blind"))
    cells = (
        config["env"],
        config["seed"],
        result["tasks"],
        warm,
        _interval(result, "success"),
        gain,
    )
    return f"| {' | '.join(map(str, (*cells, *baselines)))} |"


def _interval(figures: Figures, name: str) -> str:
    return f"{figures[name]:.1%} ({100 * figures['ci_low']:.1f} to {100 * figures['ci_high']:.1f})"


def draw(runs: list[Path], path: Path) -> None:
    configs = {run: read_layer(run / "config.yaml") for run in runs}
    envs = list(dict.fromkeys(config["env"] for config in configs.values()))
    size = (3.2 * len(envs), 2.8)
    figure = require("matplotlib.figure", "bench").Figure(size, layout="constrained")
    panels = figure.subplots(1, len(envs), sharey=True, squeeze=False)[0]
    for run, config in configs.items():
        panel, lines = panels[envs.index(config["env"])], read_metrics(run)
        lines[0]["val/success"] = lines[0].get(
            "warm_start/val/success", lines[0].get("val/success")
        )
        color = f"C{config['seed']}"
        for key, style in (("train/success", {"alpha": 0.3}), ("val/success", {"marker": "o"})):
            points = [
                (line["step"], 100 * line[key]) for line in lines if line.get(key) is not None
            ]
            panel.plot(*zip(*points, strict=True), color=color, **style)
        panel.set(title=config["env"], xlabel="RL step", ylim=(0, 102))
    panels[0].set(ylabel="Success, %")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--tasks", type=int, default=256)
    parser.add_argument("--curves", type=Path)
    args = parser.parse_args()
    print("| Preset | Seed | Tasks | Warm start | After RL | RL's gain | Random | Blind |")
    for run in args.runs:
        print(row(run, args.tasks), flush=True)
    if args.curves:
        draw(args.runs, args.curves)


if __name__ == "__main__":
    main()
