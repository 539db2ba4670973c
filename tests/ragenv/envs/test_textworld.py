import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

from ragenv import Outage, UsageError
from ragenv.cli import main
from ragenv.config import EnvSettings
from ragenv.envs.textworld import workers
from ragenv.rollout import Ending
from ragenv.splits import using_split_version
from tests.own_agents import has_ended
from tests.scripted import BARE, run
from tests.servers import dataset_hub, python_on_hub

ID = "ragenv/TextWorld-v0"
QUEST = ["go north", "take paper towel from counter", "go south", "drop paper towel"]


def game(**options):
    env = gym.make(ID, **{"instance_ids": (45, 45), **options})
    return env, env.reset()[0]


def play(env, commands):
    return [env.step(command)[1:] for command in commands]


def test_the_game_is_the_one_that_tw_make_gives_and_its_text_is_clean():
    env, first = game()
    goal, room, feedback, inventory = first.split("\n")
    assert goal.startswith("Who's got") and goal == env.unwrapped.goal
    assert (room, inventory) == ("Room: Attic", "You are carrying nothing.")
    assert feedback.startswith("Guess what") and feedback.endswith("unblocked.")
    assert env.unwrapped.solve() == QUEST
    observations = [env.step(command)[0] for command in ("Go North.", *QUEST[1:])]
    assert observations[1] == (
        "Room: Sauna\nYou take the paper towel from the counter.\nYou are carrying: a paper towel."
    )
    assert not [text for text in observations if {">", "$", "="} & set(text) or "RESTART" in text]


def test_rewards_limits_and_the_oracle_in_mid_game():
    env, _ = game(max_steps=6)
    steps = play(env, ["look", *QUEST[:2]])
    assert [info["effective"] for *_, info in steps] == [False, True, True]
    assert env.unwrapped.solve() == QUEST[2:]
    assert [step[:3] for step in play(env, QUEST[2:])] == [(0, False, False), (1, True, False)]
    env.reset()
    assert play(env, ["look"] * 6)[-1][:3] == (0, False, True)


def test_dense_rewards_are_shares_of_the_highest_score_and_a_loss_is_no_success():
    env, _ = game(task="tw-simple", instance_ids=(1, 1), reward="dense")
    quest = env.unwrapped.solve()
    rewards = [step[0] for step in play(env, quest)]
    assert set(rewards) <= {0, 1 / 8} and sum(rewards) == 1
    env.reset()
    *_, (_, terminated, _, info) = play(env, [*quest[:-2], "eat milk"])
    assert (terminated, info["success"], env.unwrapped.solve()) == (True, False, None)


def test_admissible_commands_follow_the_state():
    env, _ = game(admissible=True)
    assert "go north" in env.unwrapped.actions and QUEST[1] not in env.unwrapped.actions
    env.step("go north")
    assert QUEST[1] in env.unwrapped.actions


ODD = [
    "open chest then go west", "look. look.", "a" * 600, "", "\n", "\0", "\\", "😀", "restart",
    "save", "quit", "script", "undo", "\\U", "look \\help", "é" * 99, "tw-print max_score", "again",
    "go north\ngo south", ". ".join(QUEST), "north, take towel", "go north and go south", "take",
]  # fmt: skip


@pytest.mark.parametrize("command", ODD, ids=lambda command: ascii(command[:20]))
def test_an_odd_command_makes_no_move_and_no_file(command):
    env, _ = game()
    observation, reward, terminated, _, info = env.step(command)
    assert (reward, terminated, info["effective"]) == (0, False, False)
    assert observation.startswith("Room: Attic")
    assert "an attic" in env.step("look")[0]
    worker = workers.worker_for(env.unwrapped.task.path)
    assert not list(Path(f"/proc/{worker.process.pid}/cwd").iterdir())


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_hung_or_dead_worker_costs_at_most_the_move_in_flight(fault):
    (env, _), (other, _) = game(seconds=1 + fault / 100), game(seconds=1 + fault / 100)
    play(other, QUEST[:2])
    worker = workers.worker_for(env.unwrapped.task.path)
    pid = worker.process.pid
    os.kill(pid, fault)
    if fault == signal.SIGSTOP:
        with pytest.raises(Outage, match="no answer within"):
            env.step("examine floor")
    else:
        worker.process.wait()
    assert play(other, QUEST[2:])[-1][0] == 1
    assert not Path(f"/proc/{pid}").exists()


def test_a_worker_that_exits_in_mid_step_ends_its_episode_as_an_error(tokenizer, monkeypatch):
    game()
    dies = (
        "import sys; from multiprocessing.connection import Connection as C;"
        "host = C(int(sys.argv[1])); host.send(0); host.recv()"
    )
    monkeypatch.setitem(workers._pools, os.getpid(), [workers.Worker([sys.executable, "-c", dies])])
    env = EnvSettings(id=ID, options={"instance_ids": {"train": (45, 45)}})
    [episode], rows, _ = run(tokenizer, ["look<|im_end|>"], env, context=BARE)
    assert (episode.ending, episode.error, rows) == (Ending.ERROR, "The TextWorld worker died.", [])


def test_opening_games_leaks_nothing():
    path = game()[0].unwrapped.task.path
    keeps_four = "import ragenv.envs.textworld.engine as e; e._MAX_OPEN_GAMES = 4; e.main()"
    worker = workers.Worker([sys.executable, "-c", keeps_four])

    def use(numbers):
        for number in numbers:  # No two of these share a history, so each opens the game anew.
            worker.play(path, (f"examine {number}",), "", 20)
        proc = Path(f"/proc/{worker.process.pid}")
        pages = int((proc / "statm").read_text().split()[1])
        return pages * 4096, [len(list((proc / name).iterdir())) for name in ("fd", "cwd")]

    (before, handles), (after, later_handles) = use(range(10)), use(range(10, 210))
    worker.close()
    assert after - before < 20 << 20 and handles == later_handles


def test_two_processes_build_one_game_at_once(tmp_path):
    code = f"import gymnasium, ragenv; print(gymnasium.make('{ID}', instance_ids=(45, 45)).reset())"
    own = os.environ | {"RAGENV_CACHE": str(tmp_path / "my cache")}
    both = [
        subprocess.Popen([sys.executable, "-c", code], env=own, stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    one, other = (process.communicate()[0] for process in both)
    assert "Attic" in one and one == other
    files = [path.name for path in tmp_path.rglob("*") if path.is_file() and path.name[0] != "."]
    assert sorted(files) == ["w2-o3-q4_45.json", "w2-o3-q4_45.z8"]


@pytest.fixture
def exported(tmp_path):
    ids = "options.instance_ids={train: [1, 2], val: [3, 3], test: [45, 45]}"
    sizes = ["--train", "2", "--val", "1", "--test", "1"]
    assert main(["data", "textworld", "--out", str(tmp_path / "set"), *sizes, ids]) == 0
    return tmp_path / "set"


def test_a_folder_with_lists(exported):
    record = json.loads((exported / "test.jsonl").read_text())
    assert record["response"] == "".join(f"{command}<|im_end|>" for command in QUEST)
    assert (record["task_prefix"], record["instance_id"]) == ("w2-o3-q4", 45)
    env = gym.make(ID, games=exported / "instances", lists=exported, split="test")
    assert env.reset() == gym.make(ID, instance_ids=(45, 45)).reset()
    whole = gym.make(ID, games=exported / "instances")
    assert len({whole.reset(options={"index": n})[1]["task_id"] for n in range(4)}) == 4
    (exported / "instances/w2-o3-q4_3.z8").unlink()
    with pytest.raises(UsageError, match=r"no game w2-o3-q4_3\.z8"):
        gym.make(ID, games=exported / "instances", lists=exported, split="val")


def test_a_game_in_two_lists_is_held_out(exported):
    def games(split):
        env = gym.make(ID, games=exported / "instances", lists=exported, split=split).unwrapped
        return {env.tasks.pick(seed, None, None).path.stem for seed in range(env.task_count)}

    lists = {path.stem: path.read_text() for path in exported.glob("*.jsonl")}
    before = [games(split) for split in ("train", "val", "test")]
    (exported / "train.jsonl").write_text("".join(lists.values()))
    (exported / "validation.jsonl").write_text(lists["validation"] + lists["test"])
    assert [games(split) for split in ("train", "val", "test")] == before
    with using_split_version(1):
        assert games("train") == set().union(*before)
    (exported / "train.jsonl").write_text(lists["test"])
    with pytest.raises(UsageError, match="leaves no train game"):
        games("train")


BUSY_HOST = f"""
import os, signal, sys, gymnasium
from ragenv.envs.textworld import workers
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
workers._pools[os.getpid()] = [workers.Worker([sys.executable, "-c", sys.argv[1]])]
gymnasium.make("{ID}").unwrapped.prepare([0])
"""
BUSY_WORKER = """
import subprocess, ragenv.envs.textworld.engine as engine
engine._OPERATIONS["describe"] = lambda *_: subprocess.run(["sh", "-c", "echo $PPID $$ $PWD >&2; sleep 90"])
engine.main()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_worker_and_its_compiler_end_quietly_with_their_host(tmp_path, number):
    command = [sys.executable, "-c", BUSY_HOST, BUSY_WORKER]
    variables = os.environ | {"RAGENV_CACHE": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as host:
        worker, compiler, scratch = host.stderr.readline().split()
        host.send_signal(number)
        assert has_ended(host.pid) and has_ended(int(worker)) and has_ended(int(compiler))
        assert host.stderr.read() == "" and not Path(scratch).exists()


def test_games_on_the_hub(exported, tmp_path):
    code = (
        f"import gymnasium, ragenv; folder = 'hf://me/games/set'; env = gymnasium.make('{ID}', "
        "games=folder + '/instances', lists=folder, split='test'); env.reset();"
        f"whole = gymnasium.make('{ID}', games=folder + '/instances').unwrapped.task_count;"
        "print(env.unwrapped.solve(), whole)"
    )
    with dataset_hub(tmp_path) as url:
        done = python_on_hub(url, tmp_path / "home", "-c", code)
    assert done.stdout == f"{QUEST} 4\n", done.stderr


def test_a_game_without_its_json_plays_with_no_oracle(tmp_path):
    described, first = game()
    shutil.copy(described.unwrapped.task.path, tmp_path / "mine.z8")
    env = gym.make(ID, games=tmp_path, reward="dense")
    assert (env.reset()[0], env.unwrapped.solve()) == (first, None)
    assert [env.step(command) for command in QUEST] == [described.step(each) for each in QUEST]
    (tmp_path / "broken.z8").write_bytes((tmp_path / "mine.z8").read_bytes()[:5000])
    with pytest.raises(UsageError, match=r"broken\.z8 is not a whole"):
        gym.make(ID, games=tmp_path)


def test_the_goal_outlives_a_history_window(tokenizer):
    env = EnvSettings(id=ID, options={"instance_ids": {"train": (45, 45)}})
    context = {**BARE, "history_window": 1}
    *_, sampler = run(tokenizer, ["look<|im_end|>"], env, context=context, turn={"max_turns": 2})
    prompts = [tokenizer.decode(list(request.prompt_ids)) for request in sampler.requests]
    assert [prompt.count("ditch the paper towel") for prompt in prompts] == [1, 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"task": "w2o3"}, "like w2-o3-q4"),
        ({"instance_ids": {"train": (0, 499), "val": (450, 549)}}, "overlap"),
        ({"games": "no/such"}, "Cannot read no/such"),
        ({"games": ".", "task": "w4-o6-q8"}, "task has no effect"),
        ({"lists": "."}, "lists has no effect without games"),
    ],
)
def test_bad_settings(options, cause):
    with pytest.raises(UsageError, match=cause):
        gym.make(ID, **options)


@pytest.mark.parametrize(
    ("challenge", "options"),
    [
        ("cooking", {"cooking": {"cut": True}}),
        ("coin_collector", {"level": 3}),
        ("treasure_hunter", {}),
    ],
)
def test_a_challenge_is_generated_and_its_oracle_wins(challenge, options):
    env, _ = game(challenge=challenge, **options)
    commands = []
    while plan := env.unwrapped.solve():
        commands.append(plan[0])
        info = env.step(plan[0])[4]
        assert info["valid"] and len(commands) < 30
    assert info["success"] and ("examine cookbook" in commands) == (challenge == "cooking")
    assert challenge != "coin_collector" or len(commands) == 3
