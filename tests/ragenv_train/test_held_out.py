"""No held-out task reaches training, whichever way it comes. OpenEnv's tests cover a server's tasks."""

import json
import random
import unicodedata

import gymnasium as gym
import pytest

import ragenv
from ragenv import UsageError
from ragenv.config import EnvSettings, StreamSettings
from ragenv.endpoint import AgentEnv
from ragenv.evaluation.held_out import HeldOut, Phrases
from ragenv.evaluation.seen import Seen
from ragenv.rollout import EnvStateManager
from ragenv.splits import split_of, task_id, using_split_version
from tests.runs import call_train

FORMS = [
    str,
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: text.replace("?", "\uff1f").replace(" ", "\u00a0"),
    lambda text: f"\u200e{text.replace(' ', '  ')} ",
]


def question(number):
    return f"Où est le café n°{number}?"


def number_in(text):
    return int(text.partition("°")[2].replace("\uff1f", "?").partition("?")[0])


@pytest.fixture
def write(tmp_path):
    """Writes these questions, each in a random Unicode form, as a dataset or, with `openings`, as chats."""
    rng = random.Random(0)

    def write(name, numbers, forms=FORMS, openings=None):
        rows = [{"question": rng.choice(forms)(question(n)), "answer": str(n)} for n in numbers]
        if openings:
            said = [(rng.choice(openings) + r["question"], r["answer"]) for r in rows]
            rows = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in said]  # fmt: skip
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return write


def played(dataset, split):
    env = gym.make("ragenv/QA-v0", dataset=dataset, split=split)
    return {number_in(env.reset(seed=seed)[0]) for seed in range(env.unwrapped.task_count)}


def datasets(write):
    everything = write("all.jsonl", [*range(40)] * 3)
    val, test = write("val.jsonl", range(30, 45)), write("test.jsonl", range(20, 35))
    return {
        "one file": [everything],
        "a test file": [{"train": everything, "test": test}],
        "a validation file": [{"train": everything, "val": val}],
        "three files": [{"train": everything, "val": val, "test": test}],
        "another tag's files": [everything, {"train": everything, "test": test}],
    }


@pytest.mark.parametrize(
    "layout", ["one file", "a test file", "a validation file", "three files", "another tag's files"]
)
def test_no_held_out_task_is_trained_on(write, tmp_path, monkeypatch, layout):
    given = datasets(write)[layout]
    trained, add = set(), Seen.add

    def note(seen, episodes):
        trained.update(number_in(episode.turns[0].observation) for episode in episodes)
        add(seen, episodes)

    monkeypatch.setattr(Seen, "add", note)
    envs = {tag: {"id": "ragenv/QA-v0", "options": {"dataset": each}} for tag, each in zip(["qa", "more"], given, strict=False)}  # fmt: skip
    chats = write("chats.jsonl", range(50), openings=["", "Answer this: "])
    settings = {"envs": envs, "warm_start": {"source": chats, "epochs": 1}, "val.groups": 2}
    settings |= {"train": {"groups": 40, "group_size": 2}, "context.max_reply_tokens": 2}
    call_train(tmp_path / "run", settings, env="qa", model="micro", steps=1)

    held_out = {n for each in given for split in ("val", "test") for n in played(each, split)}
    assert trained == set(range(50)) - held_out
    assert all(played(each, "val").isdisjoint(played(each, "test")) for each in given)


def test_what_a_warm_start_taught_counts_as_met(write, tmp_path):
    chats = write("chats.jsonl", range(100, 120), FORMS[:3], openings=[""])
    settings = {"warm_start": {"source": chats, "epochs": 1}, "context.max_reply_tokens": 2}
    dataset = write("own.jsonl", range(40))
    call_train(tmp_path / "run", settings, env="qa", dataset=dataset, model="micro", steps=0)
    later = {"test": write("later.jsonl", range(100, 120), FORMS[:3])}
    result = ragenv.evaluate(model=tmp_path / "run", dataset=later, baselines=False, out=tmp_path / "e")  # fmt: skip
    assert result.metrics["seen"]["share"] == 1


def as_ticket(number, reply):
    cells = [("ticket", question(number)), ("shop", "the one on the corner")]
    return dict(cells if reply == "brief" else reversed(cells))


def as_chat(number, reply):
    turns = {"system": "Be right.", "user": question(number), "assistant": reply}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


@pytest.mark.parametrize(
    "row",
    [
        as_chat,
        lambda number, reply: {"question": question(number), "answer": reply},
        as_ticket,
    ],
)
def test_an_agents_held_out_rows_are_found_in_chats(tmp_path, row):
    rows = [row(number, reply) for number in range(60) for reply in ("brief", "kind")]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    options = {"dataset": str(path), "command": ["true"]}
    held_out = HeldOut({"agent": EnvSettings(id="ragenv.endpoint:AgentEnv", options=options)}, {})
    training = {number_in(task.question) for task in AgentEnv(split="train", **options).tasks.tasks}
    allowed = {n for n in range(60) if not held_out.is_in_chat("", f"Say: {question(n)} Now.")}
    assert allowed == training != set(range(60))


def test_a_question_without_spaces_is_found_inside_a_line():
    phrases = Phrases(["第7个盒子里有什么"])
    assert phrases.occur_in("请问第7个盒子里有什么请简短回答")
    assert not phrases.occur_in("请问第77个盒子里有什么")


def test_files_keep_all_that_they_can(write, caplog):
    train, test = write("train.jsonl", range(200)), write("test.jsonl", range(198, 205))
    files = {"train": train, "test": test}
    assert played(files, "test") == set(range(198, 205))
    assert played(files, "train") | played(files, "val") == set(range(198))
    assert "2 of the tasks in" in caplog.text
    assert played(files | {"val": test}, "val") == played(files, "test")
    assert played({"test": test}, "val") == played(files, "test")
    with pytest.raises(UsageError, match="none is left for the train split"):
        played({"train": test, "test": test}, "train")
    few = {"train": write("few.jsonl", range(2)), "test": test}
    assert len(played(few, "train")) == len(played(few, "val")) == 1


def test_a_stored_run_keeps_its_splits(write, tmp_path):
    texts = [unicodedata.normalize("NFD", question(n)) for n in range(60)]
    (path := tmp_path / "nfd.jsonl").write_text("".join(json.dumps({"question": text, "answer": "1"}) + "\n" for text in texts))  # fmt: skip
    then = {number_in(text) for text in texts if split_of(task_id(text)) == "test"}
    files = {"train": str(path), "test": write("test.jsonl", range(5))}
    with using_split_version(1):
        assert played(str(path), "test") == then
        assert (played(files, "train"), played(files, "val")) == (set(range(60)), set(range(5)))
    assert played(str(path), "test") != then


class Unsplit(ragenv.TextEnv):
    def reset(self, *, seed=None, options=None):
        return f"Task {seed}", {}


def test_an_environment_without_splits_is_tested_on_other_seeds_than_it_is_validated_on():
    envs = {"own": EnvSettings(id=f"{__file__}:Unsplit")}
    val, test = (EnvStateManager(envs, StreamSettings(), split=s).tasks(0) for s in ("val", "test"))
    assert set(val).isdisjoint(test)


@pytest.mark.parametrize("seed", range(20))
def test_phrases_are_found_as_a_plain_search_finds_them(seed):
    rng = random.Random(seed)

    def words(count):
        return " ".join(rng.choices(["a", "ab", "b"], k=count))

    phrases = [words(rng.randint(2, 7)) for _ in range(6)]
    search = Phrases(phrases)
    for text in (words(rng.randint(0, 12)) for _ in range(50)):
        places = [f" {p} " in f" {text} " if p.count(" ") > 2 else f" {text}".endswith(f" {p}") for p in phrases]  # fmt: skip
        assert search.occur_in(text.upper()) == any(places)
