import json
import shutil
import sys

import gymnasium as gym
import pytest

from ragenv import UsageError
from ragenv.authoring.checks import JUNK, check
from ragenv.config import EnvSettings
from ragenv.envs.alfworld import env as alfworld
from ragenv.envs.textworld.workers import worker_for
from ragenv.splits import SPLITS
from tests.alfworld_games import GRAMMAR, PLAN, needs_planner, write_download, write_game
from tests.scripted import BARE, run

ID = "ragenv/ALFWorld-v0"


@pytest.fixture
def download(tmp_path):
    return write_download(tmp_path)


@pytest.fixture
def no_planner_needed(monkeypatch):
    """Only playing needs it, and not the reading of folders."""
    monkeypatch.setattr(alfworld, "_check_packages", lambda: None)


def tasks(split="train", **options):
    return gym.make(ID, split=split, **options).unwrapped.tasks.tasks


def rooms(split, **options):
    return [int(task.path.parent.name) for task in tasks(split, **options)]


def start(games, **options):
    env = gym.make(ID, games=games, **options).unwrapped
    return env, env.reset(options={"index": 0})[0]


@pytest.mark.usefixtures("no_planner_needed")
class TestFolders:
    @pytest.mark.parametrize("inside", ["", "json_2.1.1"])
    def test_its_own_splits_are_kept(self, download, inside):
        write_download(download, valid_train=(7,))
        assert [rooms(split, games=download / inside) for split in SPLITS] == [
            [1, 2, 3],
            [4, 5],
            [6],
        ]

    def test_the_default_is_where_alfworld_downloads_to(self, tmp_path, monkeypatch):
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("ALFWORLD_DATA", raising=False)
        with pytest.raises(UsageError, match=r"no folder .*\.cache/alfworld\. .*alfworld-download"):
            tasks()
        write_download(tmp_path / ".cache/alfworld", train=(1,))
        assert rooms("train") == [1]
        monkeypatch.setenv("ALFWORLD_DATA", str(write_download(tmp_path / "other")))
        assert rooms("train") == [1, 2, 3]

    def test_a_held_out_game_is_never_trained_on_in_any_wording(self, download):
        copy = download / "json_2.1.1/train/task/6/game.tw-pddl"
        game = json.loads(write_game(copy, 6, grammar=GRAMMAR.replace("move", "put")).read_text())
        game["pddl_problem"] = game["pddl_problem"].replace("\n", "\r\n\t")
        copy.write_text(json.dumps(game, indent=2), "utf-8-sig")
        assert rooms("train", games=download) == [1, 2, 3]

    @pytest.mark.parametrize(("name", "held"), [("valid_seen", [4, 5]), ("valid_unseen", [6])])
    def test_a_held_out_folder_alone_is_played_whole_but_never_trained_on(
        self, download, name, held
    ):
        folder = download / "json_2.1.1" / name
        assert rooms("val", games=folder) == rooms("test", games=folder) == held
        with pytest.raises(UsageError, match="has no train games"):
            tasks(games=folder)

    def test_the_training_folder_alone_is_split_by_hash(self, tmp_path):
        folder = write_download(tmp_path, train=range(40)) / "json_2.1.1/train"
        found = [rooms(split, games=folder) for split in SPLITS]
        assert all(found) and sorted(room for each in found for room in each) == list(range(40))

    def test_a_missing_split_is_an_error_unless_each_is_given_a_folder(self, tmp_path):
        root = write_download(tmp_path, valid_train=(1,), valid_seen=(2,)) / "json_2.1.1"
        for split, name in (("train", "train"), ("test", "valid_unseen")):
            with pytest.raises(UsageError, match=f"has no {name} games"):
                tasks(split, games=root)
        games = {"train": root / "valid_train", "val": root / "valid_seen"}
        assert [rooms(split, games=games) for split in ("train", "val")] == [[1], [2]]

    def test_validation_can_play_the_unseen_rooms(self, download):
        found = [rooms(split, games=download, val_rooms="unseen") for split in SPLITS]
        assert found == [[1, 2, 3], [6], [6]]
        with pytest.raises(UsageError, match="only one of a folder for each split and val_rooms"):
            tasks(games={"train": download}, val_rooms="unseen")

    def test_meow_tea_taros_folder_is_split_by_its_names_or_its_lists(self, tmp_path):
        names = ["alfworld_train_1", "alfworld_valid_seen_1", "alfworld_valid_unseen_1"]
        for room, name in enumerate(names):
            write_game(tmp_path / f"{name}.tw-pddl", room)
        assert [task.path.stem for s in SPLITS for task in tasks(s, games=tmp_path)] == names
        for name, file in zip(names, ("test", "train", "validation"), strict=True):
            row = {"task_prefix": name.removesuffix("_1"), "instance_id": 1}
            (tmp_path / f"{file}.jsonl").write_text(json.dumps(row))
        assert [task.path.stem for task in tasks(games=tmp_path, lists=tmp_path)] == names[1:2]

    def test_a_list_cannot_name_a_game_of_another_folder(self, tmp_path, download):
        write_game(tmp_path / "other_1.tw-pddl")
        row = {"task_prefix": str(tmp_path / "other"), "instance_id": 1}
        (tmp_path / "test.jsonl").write_text(json.dumps(row))
        with pytest.raises(UsageError, match="has the path"):
            tasks("test", games=download / "json_2.1.1", lists=tmp_path)

    def test_only_solvable_games_of_the_six_types_are_played(self, tmp_path):
        types = {
            "(isClean ?o)": "clean", "(isCool ?o)": "cool", "(isHot ?o)": "heat", "(isToggled ?o)": "look",
            "": "pick", "(not (= ?o ?o2))": "pick_two",
        }  # fmt: skip
        left_out = ["(isCool ?o) (isSliced ?o)", "(inReceptacleObject ?o ?pot)"]
        for number, condition in enumerate([*types, *left_out]):
            write_game(tmp_path / f"{number}.tw-pddl", condition=condition)
        write_game(tmp_path / "unsolvable.tw-pddl", 1, solvable=False)
        (tmp_path / "._0.tw-pddl").write_bytes(b"\0\5")
        found = tasks("test", games={"test": tmp_path})
        assert [task.task_type for task in found] == list(types.values())

    @pytest.mark.parametrize(
        ("damage", "cause"),
        [
            (lambda path: path.write_text(path.read_text()[:900]), "game.tw-pddl .* is not JSON"),
            (lambda path: path.write_bytes(b"\x80"), "is not JSON"),
            (lambda path: path.write_text("[]"), "has no pddl_domain"),
            (lambda path: write_game(path, grammar=None), "has no grammar"),
            (lambda path: write_game(path, pddl_problem="(define"), "no facts or no goal"),
            (lambda path: write_game(path, solvable=False), "None of the 1 games"),
            (lambda path: shutil.rmtree(path.parent), "holds no .tw-pddl file"),
        ],
    )
    def test_what_cannot_be_played_is_named(self, download, damage, cause):
        damage(download / "json_2.1.1/valid_unseen/task/6/game.tw-pddl")
        with pytest.raises(UsageError, match=cause):
            tasks("test", games=download)

    @pytest.mark.parametrize(
        ("options", "cause"),
        [({"split": "dev"}, "split='dev'"), ({"colour": 1}, "Unknown setting 'colour'")],
    )
    def test_bad_options(self, download, options, cause):
        with pytest.raises(UsageError, match=cause):
            gym.make(ID, games=download, **options)


def test_a_missing_planner_names_its_extra(download, monkeypatch):
    monkeypatch.setitem(sys.modules, "fast_downward", None)
    with pytest.raises(UsageError, match="'alfworld' extra"):
        tasks(games=download)


@needs_planner
class TestPlaying:
    def test_it_is_fit_to_train_on(self, download):
        findings = check("env", EnvSettings(id=ID, options={"games": str(download)}), episodes=3)
        assert [each.check for each in findings if each.status != "ok"] == ["tools"]

    def test_the_oracles_plan_wins(self, download):
        env, first = start(download, win_reward=10)
        assert first == f"A kitchen.\n\n{env.goal}" and env.goal.startswith("Your task is to: cool")
        assert env.actions[:3] == ("examine table 1", "go to fridge 1", "go to sinkbasin 1")
        assert env.solve() == PLAN
        steps = [env.step(command) for command in PLAN]
        assert steps[3][0] == "At table 1. Here: egg 1, and fork 1."
        assert [step[1:3] for step in steps] == [(0, False)] * 4 + [(10, True)]
        assert steps[-1][4]["metrics"] == {"success_cool": 1} and steps[-1][4]["success"]

    def test_the_oracle_plans_from_the_current_state(self, download):
        env, _ = start(download)
        env.solve()
        env.step("take fork 1 from table 1")
        assert env.solve() == ["move fork 1 to table 1", *PLAN]
        env.reset()
        env.step("take egg 1 from table 1")
        assert env.solve() is None

    def test_other_text_changes_nothing(self, download):
        env, _ = start(download, admissible=False)
        for text in (*JUNK, ". ".join(PLAN), "\n".join(PLAN), PLAN[-1], "{r.__class__}"):
            observation, reward, over, _, info = env.step(text)
            assert (observation, reward, over, info["valid"]) == (
                "Nothing happens.",
                0,
                False,
                False,
            )
        assert env.actions is None and env.solve() == PLAN
        infos = [env.step(text)[4] for text in (" Examine Table 1\n", PLAN[0])]
        assert [(info["valid"], info["effective"]) for info in infos] == [
            (True, False),
            (True, True),
        ]

    def test_episodes_that_share_a_worker_do_not_disturb_each_other(self, download):
        (one, _), (other, _) = start(download), start(download)
        for command in PLAN[:3]:
            one.step(command)
            other.step("go to fridge 1")
        worker_for(one.task.path).close()  # A new worker catches up from the history.
        assert other.step("go to table 1")[0] == "At table 1. Here: egg 1, fork 1, and mug 2."
        assert [one.step(command)[2] for command in PLAN[3:]] == [False, True]

    @pytest.mark.parametrize(("replies", "won"), [(PLAN, 1), (["dance"], 0)])
    def test_every_episode_counts_for_its_task_type(self, download, tokenizer, replies, won):
        settings = EnvSettings(id=ID, options={"games": str(download)})
        replies = [reply + tokenizer.eos_token for reply in replies]
        [episode], *_ = run(tokenizer, replies, settings, context=BARE)
        assert episode.metrics == {"success_cool": won}

    @pytest.mark.parametrize(
        ("parts", "cause"),
        [
            ({"pddl_domain": "(define"}, "does not load"),
            (
                {"grammar": GRAMMAR.replace("A kitchen", "{__import__('os').getpid()}")},
                "does not load",
            ),
            ({"condition": "(cold Table_bar_1)"}, "its goal cannot be reached"),
        ],
    )
    def test_a_game_that_does_not_load_is_named(self, tmp_path, parts, cause):
        write_game(tmp_path / "bad.tw-pddl", **parts)
        with pytest.raises(UsageError, match=f"bad.tw-pddl .*{cause}"):
            start({"test": tmp_path}, split="test")
