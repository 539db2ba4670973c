"""`python -m ragenv_train`. Torch is loaded only once the arguments have been read."""

import argparse
import importlib.util
import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ragenv.config.loader import Layer, dump, merge, parse_overrides
from ragenv.errors import UsageError
from ragenv_train.config.resolve import resolve

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    _prepare_process()
    try:
        return _run(args)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _run(args: argparse.Namespace) -> int:
    given = merge([_flags(args), parse_overrides(args.overrides)])
    for package in ("torch", "transformers", "tqdm", "jinja2"):
        if importlib.util.find_spec(package) is None:
            raise UsageError(f"Training needs {package}. Install ragenv with its 'train' extra.")
    from ragenv_train.models import hardware

    settings = resolve(args.config, given, hardware.has_gpu)
    model = settings.model.model_copy(update={"dtype": hardware.choose_dtype(settings.model)})
    settings = settings.model_copy(update={"model": model})
    logger.info("Profile %s: %s in %s.", settings.profile, model.name, model.dtype)
    if args.dry_run:
        print(dump(settings.model_dump(mode="json")), end="")
        return 0
    from ragenv_train.loop import train
    from ragenv_train.trainer import RunFailure

    hardware.reuse_freed_memory()
    try:
        print(train(settings))
    except (RunFailure, FloatingPointError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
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
    add("--config", metavar="FILE", type=Path, help="a YAML file of settings")
    add("--profile", metavar="NAME", help="gpu, laptop or tiny (default: by model and machine)")
    add("--steps", metavar="N", type=int, help="rounds of sampling and updating")
    add("--seed", metavar="N", type=int, help="the run's seed (default: 0)")
    add("--out", metavar="DIR", help="the run folder (default: runs/<env>-<model>-<seed>)")
    add("--dtype", choices=["auto", "float32", "bfloat16"], help="the type of matrix products")
    add("--dry-run", action="store_true", help="print the resolved settings and stop")
    add("overrides", nargs="*", default=[], metavar="key=value", help="such as actor.lr=1e-5")
    return parser


def _flags(args: argparse.Namespace) -> Layer:
    def given(**values: object) -> Layer:
        return {name: value for name, value in values.items() if value is not None}

    run = given(env=args.env, profile=args.profile, steps=args.steps, seed=args.seed, out=args.out)
    return {**run, "model": given(name=args.model, dtype=args.dtype)}


def _prepare_process() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Boards and replies are not ASCII.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ragenv_train").setLevel(logging.INFO)
