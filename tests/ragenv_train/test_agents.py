"""Training the user's own agent."""

import asyncio
import json
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import ragenv
from ragenv import UsageError
from ragenv.rollout import read_episodes
from ragenv_train.algorithms.estimators import ESTIMATORS
from ragenv_train.cli import main
from tests import fake_vllm
from tests.own_agents import as_anthropic, ask, user, write_rows
from tests.pictures import noise
from tests.ragenv.endpoint.test_agents import PROGRAM
from tests.ragenv.endpoint.test_images import image_block, image_url, text
from tests.ragenv.endpoint.test_terminal import coder
from tests.ragenv.test_judge import ByLength
from tests.runs import call_train, metrics
from tests.servers import stand_in

SHORT = {"context.max_reply_tokens": 6, "filter.ratio": 1, "val.before_training": False}


async def branching(task, client):
    """It goes on from its first call after two parallel ones."""
    chat = [user(task["question"])]
    texts = [(await ask(client, chat)).choices[0].message.content]
    helpers = await asyncio.gather(ask(client, "Left?"), ask(client, "Right?"))
    chat += [{"role": "assistant", "content": texts[0]}, user("Sure?")]
    texts += [each.choices[0].message.content for each in (*helpers, await ask(client, chat))]
    return {"score": len("".join(texts)) % 5, "letters": len(texts[0])}


def train_agent(tmp_path, settings=None, **keywords):
    keywords = {"env": None, "agent": branching, "steps": 1} | keywords
    rows = write_rows(tmp_path / "rows.jsonl")
    return call_train(tmp_path / "run", SHORT | (settings or {}), dataset=rows, **keywords)


def assert_trained(row):
    assert row["logprob_gap"] < 1e-4 and row["policy/grad_norm"] > 0 and row["train/errors"] == 0


@pytest.mark.parametrize("estimator", [name for name in ESTIMATORS.built_in if name != "none"])
def test_every_estimator_trains_on_branches(tmp_path, estimator):
    row = train_agent(tmp_path, {"advantage.estimator": estimator}).metrics[1]
    assert_trained(row)
    assert (
        row["learner/trained_tokens"] == 8 * row["train/reply_tokens"] and row["train/turns"] == 4
    )


def test_a_model_that_sees_trains_on_an_agents_images(tmp_path):
    def looking(task, client):
        """It goes on from OpenAI's API in Anthropic's."""
        first, second = (noise(task["n"] + more).to_base64() for more in (0, 100))
        said = ask(client, [user([image_url(first), text("What?")])]).choices[0].message.content
        chat = [user([image_block(first), text("What?")]), {"role": "assistant", "content": said}]
        chat.append(user([text("And"), image_block(second)]))
        reply = as_anthropic(client).messages.create(model="m", max_tokens=6, messages=chat)
        return len(said + reply.content[0].text) % 5

    result = train_agent(tmp_path, agent=looking, model="tiny-vision")
    assert_trained(result.metrics[1])
    first, second = read_episodes(result.out / "episodes/train-000001.jsonl")[0].turns
    assert second.prompt.continues and len({*first.images, *second.images}) == 2


def test_it_trains_with_vllm(tmp_path, monkeypatch):
    fake_vllm.install(monkeypatch)
    train_agent(tmp_path, steps=0)
    (tmp_path / "run").rename(tmp_path / "start")
    result = train_agent(tmp_path, {"sampler.engine": "vllm"}, model=tmp_path / "start/model")
    assert_trained(result.metrics[1])


def test_a_run_resumes_and_its_model_is_evaluated_with_its_agent(tmp_path):
    train_agent(tmp_path)
    result = train_agent(tmp_path, steps=2)
    assert [row["step"] for row in result.metrics] == [0, 1, 2]
    assert "train/env/letters" in (result.out / "report.html").read_text("utf-8")
    assert "letters" in ragenv.evaluate(model=result.out, out=tmp_path / "a").metrics["metrics"]
    shared = result.model.rename(tmp_path / "shared")
    with pytest.raises(UsageError, match=r"options\.agent, which can run code"):
        ragenv.evaluate(model=shared)
    assert ragenv.evaluate(model=shared, agent=branching, out=tmp_path / "b").metrics["turns"] == 4


def test_an_agent_trains_in_the_terminal_after_a_warm_start_and_is_evaluated_there(tmp_path):
    settings = SHORT | {
        "warm_start": {"source": "oracle", "episodes": 2, "epochs": 1},
        "context.max_reply_tokens": 128,
        "train": {"groups": 1, "group_size": 2},
        "val.groups": 1,
    }
    result = call_train(tmp_path / "run", settings, env="terminal", agent=coder, steps=1)
    assert result.metrics[0]["warm_start/episodes"] == 2
    assert result.metrics[1]["logprob_gap"] < 1e-4 and result.metrics[1]["train/errors"] == 0
    short = {"episodes": 1, "settings": {"context.max_reply_tokens": 4}}
    [episode] = ragenv.evaluate(model=result.out, out=tmp_path / "eval", **short).episodes
    assert (episode.tag, episode.error, len(episode.turns)) == ("terminal", None, 1)


def test_a_program_trains_from_the_command_line(tmp_path):
    (tmp_path / "my agent.py").write_text(PROGRAM + "print(len(ask()) % 3)")
    command = shlex.join([sys.executable, "-S", str(tmp_path / "my agent.py")])
    flags = ["--agent-command", command, "--dataset", write_rows(tmp_path / "rows.jsonl")]
    flags += ["--model", "tiny", "--steps", "1", "--out", str(tmp_path / "run")]
    assert (
        main(
            [
                *flags,
                "train={groups: 2, group_size: 3}",
                "val.groups=1",
                "context.max_reply_tokens=8",
            ]
        )
        == 0
    )
    assert_trained(metrics(tmp_path / "run")[1])


def test_a_warm_start_plays_the_agent_with_the_rows_replies_or_with_saved_ones(tmp_path):
    def agent(task, client):
        return ask(client, task["question"]).choices[0].message.content == task["answer"]

    settings = {
        "options.columns.solution": "answer",
        "warm_start": {"source": "oracle", "episodes": 6},
    }
    first = train_agent(tmp_path, settings, agent=agent, steps=0).metrics[0]
    given = {"agent": agent, "dataset": tmp_path / "rows.jsonl", "out": tmp_path / "teacher"}
    ragenv.evaluate(
        policy="oracle",
        split="train",
        episodes=5,
        settings={"options.columns.solution": "answer"},
        **given,
    )
    (tmp_path / "run").rename(tmp_path / "first")
    saved = {"warm_start.source": f"{tmp_path}/teacher/episodes.jsonl"}
    second = train_agent(tmp_path, saved, agent=agent, steps=0).metrics[0]
    assert (first["warm_start/episodes"], second["warm_start/episodes"]) == (6, 5)


def test_a_judge_ranks_training_groups_and_scores_validation_one_by_one(tmp_path, monkeypatch):
    monkeypatch.setenv("RAGENV_CACHE", str(tmp_path))
    (tmp_path / "open.json").write_text(json.dumps([{"question": f"{n}?"} for n in range(60)]))
    with stand_in(judge := ByLength()) as url:
        settings = {
            "judge": {
                "url": url,
                "model": "j",
                "rubric": "Be long.",
                "mode": "group",
                "success_at": 0.5,
            }
        }
        settings |= SHORT | {
            "options.match": "none",
            "context.max_reply_tokens": 3,
            "val.groups": 2,
        }
        result = call_train(
            tmp_path / "run", settings, env="qa", dataset=tmp_path / "open.json", steps=1
        )
    assert [len(json.loads(material)["attempts"]) for _, material in judge.requests] == [4, 4, 1, 1]
    assert_trained(result.metrics[1])
    for episode in read_episodes(result.out / "episodes/train-000001.jsonl"):
        assert episode.score == min(len(episode.turns[0].text), 10) / 10
    with pytest.raises(UsageError, match=r"judge\.url"):
        ragenv.evaluate(model=result.model.rename(tmp_path / "shared"))


def test_the_sql_example_gives_its_reference_queries_the_full_reward(tmp_path, monkeypatch):
    example = Path(__file__).parents[2] / "examples/text_to_sql"
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example / "make_data.py"))
    given = {"agent": f"{example}/agent.py:agent", "dataset": "questions.jsonl", "episodes": 4}
    for column, score in (("sql", 1.2), ("question", 0)):
        settings = {"options.columns.solution": column}
        result = ragenv.evaluate(policy="oracle", settings=settings, **given)
        assert result.metrics["return"] == pytest.approx(score)
