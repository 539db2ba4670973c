"""Checks that `ragenv/ALFWorld-v0` has the games and the text of the `alfworld` package, and times both.

    pip install --no-deps alfworld termcolor
    python -m benchmarks.alfworld_text FOLDER/json_2.1.1

It plays the first and the last game of each task type: the seen ones as they are, and the unseen ones
under the rules and the wording of the installed package. An episode is random commands, some of them
wrong, and then the oracle's.
"""

import argparse
import json
import random
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import textworld
from alfworld.agents.environment.alfred_tw_env import AlfredDemangler, AlfredTWEnv
from alfworld.info import ALFRED_PDDL_PATH, ALFRED_TWL2_PATH

from ragenv.envs.alfworld import engine, games
from ragenv.envs.alfworld.env import ALFWorldEnv

RANDOM_MOVES = 30

counts = Counter[str]()
seconds = defaultdict[str, float](float)


def timed(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    start = time.process_time()
    result = function(*arguments)
    seconds[name] += time.process_time() - start
    counts[name] += 1
    return result


def same_games(folder: Path) -> list[Path]:
    """Check that both choose the same games. Returns the first and the last of each task type."""
    config = {
        "env": {"goal_desc_human_anns_prob": 0, "task_types": [1, 2, 3, 4, 5, 6]},
        "dataset": {"data_path": str(folder), "num_train_games": -1},
    }
    ours = games.in_folders({"test": str(folder)}, "test").tasks
    assert {str(game.path) for game in ours} == set(AlfredTWEnv(config).game_files)
    last = {game.task_type: game.path for game in ours}
    first = {game.task_type: game.path for game in reversed(ours)}
    return sorted({*first.values(), *last.values()})


def reworded(path: Path, folder: Path) -> Path:
    game = json.loads(path.read_bytes())
    goal = re.findall(r'Your task is to: (.*)\."', game["grammar"])[0]
    game["grammar"] = Path(ALFRED_TWL2_PATH).read_text().replace("UNKNOWN GOAL", goal)
    game["pddl_domain"] = Path(ALFRED_PDDL_PATH).read_text()
    (copy := folder / path.parent.name / path.name).parent.mkdir()
    copy.write_text(json.dumps(game))
    return copy


def random_command(commands: Sequence[str], rng: random.Random) -> str:
    """The verb is drawn first, since most commands are `go to`."""
    verb = rng.choice([*sorted({each.split()[0] for each in commands}), "go", "take", "wrong"])
    return rng.choice([each for each in commands if each.startswith(verb)] or ["take moon 1"])


def same_text(path: Path) -> None:
    def load_theirs() -> tuple[Any, Any]:
        infos = textworld.EnvInfos(won=True, admissible_commands=True)
        env = textworld.start(str(path), infos, wrappers=[AlfredDemangler()])
        return env, env.reset()

    ours = ALFWorldEnv(games={"test": path.parent}, split="test", max_steps=None)
    observation, _ = ours.reset()
    theirs, state = timed("alfworld's load", load_theirs)
    # The workers' time is not this process's, so the engine is also run here.
    timed("ragenv's load", engine.play, ours.task, ())
    history: tuple[str, ...] = ()
    rng, moves = random.Random(path.parent.name), 0
    while True:
        commands = list(ours.actions or ())
        assert (observation, commands) == (state.feedback, state.admissible_commands), path
        plan = ours.solve() if moves >= RANDOM_MOVES else [random_command(commands, rng)]
        if state.won or not plan:
            counts["won" if state.won else "lost by a random move"] += 1
            return
        observation, reward, is_over, _, info = ours.step(plan[0])
        state, *result = timed("alfworld's step", theirs.step, plan[0])
        assert [reward, is_over] == result, path
        if info["valid"]:
            history += (plan[0],)
            timed("ragenv's step", engine.play, ours.task, history)
        moves += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    seen, unseen = same_games(folder / "valid_seen"), same_games(folder / "valid_unseen")
    with tempfile.TemporaryDirectory() as scratch:
        for path in (*seen, *(reworded(each, Path(scratch)) for each in unseen)):
            same_text(path)
    print("All text is the same.")
    for name, count in counts.items():
        print(f"{name}: {count}", f"of {seconds[name] / count:.3f} s" * (name in seconds))


if __name__ == "__main__":
    main()
