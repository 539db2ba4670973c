"""`python -m ragenv_train`. Torch is loaded only once the arguments have been read."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from ragenv.config.loader import Layer, merge, parse_overrides
from ragenv.errors import missing_extra
from ragenv.terminal import run_command


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    return run_command(lambda: _run(args))


def _run(args: argparse.Namespace) -> int:
    given = merge([_flags(args), parse_overrides(args.overrides)])
    for package in ("torch", "transformers", "tqdm", "jinja2"):
        if importlib.util.find_spec(package) is None:
            raise missing_extra(package, "train")
    from ragenv_train.config.resolve import resolve
    from ragenv_train.models import hardware

    settings = resolve(args.config, given, hardware.has_gpu)
    if args.dry_run:
        from ragenv_train.dry_run import dry_run

        dry_run(settings)
        return 0
    from ragenv_train.loop import train

    hardware.tune_process()
    print(train(settings))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m ragenv_train",
        description="Train a language model as a multi-turn agent.",
        epilog="Later wins: profile, preset, --config, flags, overrides.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--env", metavar="NAME", help="a preset such as sokoban, or a Gymnasium id")
    add("--model", metavar="M", help="a Hugging Face name, a local folder, or tiny")
    add(
        "--config", metavar="FILE", type=Path, help="settings: YAML, another trainer's too, or TOML"
    )
    add("--profile", metavar="NAME", help="gpu, laptop or tiny (default: by model and machine)")
    add("--steps", metavar="N", type=int, help="rounds of sampling and updating")
    add("--seed", metavar="N", type=int, help="the run's seed (default: 0)")
    add("--out", metavar="DIR", help="the run folder (default: runs/<env>-<model>-<seed>)")
    add("--save-every", metavar="N", type=int, help="steps between checkpoints")
    add("--workers", metavar="N", type=int, help="learner processes, one per GPU, on Ray")
    add("--dtype", choices=["auto", "float32", "bfloat16"], help="the type of matrix products")
    add("--dry-run", action="store_true", help="print the resolved settings and stop")
    add("overrides", nargs="*", default=[], metavar="key=value", help="such as actor.lr=1e-5")
    return parser


def _flags(args: argparse.Namespace) -> Layer:
    def given(**values: object) -> Layer:
        return {name: value for name, value in values.items() if value is not None}

    run = given(env=args.env, profile=args.profile, steps=args.steps, seed=args.seed, out=args.out)
    sections = {
        "model": given(name=args.model, dtype=args.dtype),
        "checkpoints": given(every=args.save_every),
        "cluster": given(workers=args.workers),
    }
    return run | {name: section for name, section in sections.items() if section}
