"""The user's own environment, tool, reward function, filter, estimator and loss."""

import functools
import json
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import ragenv
import ragenv_train
from ragenv import UsageError
from ragenv.cli import main as command
from ragenv.tools import Tool
from ragenv.user.metrics import collect_metrics
from ragenv_train.algorithms import estimators, filters, losses
from tests.runs import call_train, metrics, names, train, weights

OWN_CODE = """
import ragenv

class Coin(ragenv.TextEnv):
    instructions = "Call it."
    actions = ("heads", "tails")

    def __init__(self, custom):
        super().__init__()
        self.prize = custom.coin.prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return f"Toss {seed}.", {"task_id": seed}

    def step(self, action):
        ragenv.log_metric("prize", self.prize)
        return "Done.", self.prize * (action == "heads"), True, False, {"success": action == "heads"}

def first(groups, settings, custom):
    ragenv.log_metric("sizes", [len(group) for group in groups.episodes])
    return range(custom.keep)

def centered(experience, settings):
    ragenv.log_metric("step", experience.step)
    return (experience.scores_E - experience.scores_E.mean())[:, None] * experience.mask_ET

def reinforce(tokens, settings, custom):
    ragenv.log_metric("entropy", tokens.entropies_N)
    return -custom.scale * tokens.advantages_N * tokens.logprobs_N
"""
LISTED = {"context": {"dialect": "bare", "restrict_actions": True}, "update.micro_batch_tokens": 1}
CUSTOM = {"coin": {"prize": 3}, "keep": 1, "scale": 2}


def with_own_code(out, find, **keywords):
    own = {"filter.rank": "first", "advantage.estimator": "centered", "loss.policy": "reinforce"}
    settings = {key: find(name) for key, name in own.items()} | LISTED | {"custom": CUSTOM}
    settings |= {"actor.decay_share": 0, **keywords.pop("settings", {})}
    return call_train(out, settings, env=find("Coin"), **keywords)


def as_objects():
    """They belong to no module, like those of a function's body."""
    exec(OWN_CODE, defined := {"__name__": "nowhere"})
    return defined.get


def test_objects_and_files_train_alike_with_their_settings_and_metrics(tmp_path, caplog):
    (tmp_path / "own.py").write_text(OWN_CODE)
    from_file = with_own_code(tmp_path / "file", lambda name: f"{tmp_path}/own.py:{name}", steps=3)
    with_own_code(tmp_path / "objects", as_objects(), steps=2)
    resumed = with_own_code(tmp_path / "objects", as_objects(), steps=3)
    assert weights(resumed.out) == weights(from_file.out) and "Nothing has read" not in caplog.text

    row = resumed.metrics[-1]
    assert (row["train/env/prize"], row["val/env/prize"], row["filter/kept"]) == (3, 3, 1)
    assert (row["custom/sizes"], row["custom/step"]) == (4, 3)
    assert row["custom/entropy"] == pytest.approx(row["policy/entropy"])
    assert any(row["policy/grad_norm"] > 0 for row in resumed.metrics[1:])
    assert yaml.safe_load((resumed.out / "config.yaml").read_text())["custom"] == CUSTOM
    report = (resumed.out / "report.html").read_text("utf-8")
    assert (
        '"custom/step":[[1,1.0],[2,2.0],[3,3.0]]' in report and '"train/env/prize":[[1,3' in report
    )

    # Later, the stored settings come back, and an object that is missing is named.
    with pytest.raises(UsageError, match="<object>:Coin was given to ragenv as a Python object"):
        ragenv.evaluate(model=resumed.model, out=tmp_path / "none")
    for number, env in enumerate([as_objects()("Coin"), f"{tmp_path}/own.py:Coin"]):
        scores = ragenv.evaluate(
            model=resumed.model, env=env, episodes=2, out=tmp_path / str(number)
        )
        assert [episode.metrics["prize"] for episode in scores.episodes] == [3, 3]
    assert command(["export", str(resumed.out), "--out", str(tmp_path / "exported")]) == 0
    assert command(["check", f"{tmp_path}/own.py:Coin", "custom.coin.prize=1"]) == 0


def test_own_functions_that_copy_the_built_in_ones_give_the_same_weights(tmp_path):
    def critic_estimator(experience, settings):
        return estimators.gae(experience, settings)

    critic_estimator.uses_critic = True
    copies = {
        "filter.rank": functools.partial(filters.std),
        "advantage.estimator": critic_estimator,
        "loss.policy": lambda tokens, settings: losses.ppo(tokens, settings).loss_N,
    }
    call_train(tmp_path / "own", {"update.epochs": 2} | copies)
    call_train(tmp_path / "built_in", {"update.epochs": 2})
    assert weights(tmp_path / "own") == weights(tmp_path / "built_in")


def test_experience_offers_raw_scores_log_probs_and_the_episodes(tmp_path):
    seen = []

    def record(experience, settings):
        seen.append(experience)
        return experience.rewards_ET

    settings = {"advantage.estimator": record, "kl.loss_coef": 0.1, "reward.normalization": "mean"}
    call_train(tmp_path, settings, steps=1)
    [found] = seen
    assert found.scores_E.tolist() == [episode.score for episode in found.episodes]
    assert found.rewards_ET.sum(axis=1) == pytest.approx(found.scores_E - found.scores_E.mean())
    sampled = [
        p for episode in found.episodes for turn in episode.turns for p in turn.reply.logprobs
    ]
    assert found.logprobs_ET[found.mask_ET].tolist() == pytest.approx(sampled)
    assert found.reference_logprobs_ET == pytest.approx(found.logprobs_ET, abs=1e-4)


def test_tools_and_reward_functions_as_objects(tmp_path):
    def shout(text: str, custom) -> str:
        """Shouts."""
        ragenv.log_metric("volume", custom.volume)
        return text.upper()

    class Idle(Tool):
        schema = {"type": "function", "function": {"name": "idle"}}  # noqa: RUF012

        def create(self, custom):
            ragenv.log_metric("created", custom["volume"] + 1)

    def reward(data_source, solution_str, ground_truth, extra_info, custom):
        ragenv.log_metric("graded", 1)
        return custom.prize()

    settings = {"options": {"tools": [shout, Idle], "reward_function": reward}}
    settings |= {"turn.call_tool_first": True, "context.max_reply_tokens": 4}
    settings |= {"custom": {"volume": 11, "prize": lambda: 7}, "turn.length_penalty": 0}
    result = call_train(tmp_path, settings, env="calculator", steps=1)
    row = result.metrics[-1]
    assert [row[f"train/env/{name}"] for name in ("volume", "created", "graded")] == [11, 12, 1]
    assert row["train/score"] == pytest.approx(7, abs=1)
    first = ragenv.rollout.read_episodes(tmp_path / "episodes/train-000001.jsonl")[0]
    assert (
        "custom"
        not in ragenv.tools.function_tool(shout).schema["function"]["parameters"]["required"]
    )
    assert first.metrics["volume"] == 11


def test_an_evaluation_with_objects_never_reuses_episodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for prize in (1, 2):
        settings = {"options.reward_function": lambda prize=prize, **_: prize}
        settings |= {"context.max_reply_tokens": 2, "turn.length_penalty": 0}
        result = ragenv.evaluate(
            model="tiny", env="ragenv/Calculator-v0", episodes=1, baselines=False, settings=settings
        )
        assert result.metrics["return"] == prize


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"filter.rank": lambda groups, _: [True, False]}, "indices of the groups to keep, from 0 to 1"),
        ({"filter.rank": lambda groups, _: [2]}, "indices of the groups to keep"),
        ({"filter.rank": lambda groups, _: None}, "not None"),
        ({"loss.policy": lambda tokens, _: tokens.logprobs_N.mean()}, "one loss per token"),
        ({"loss.policy": lambda tokens, _: tokens.advantages_N}, "has no gradient"),
        ({"advantage.estimator": lambda e, _: e.scores_E}, "must return advantages of shape"),
        (
            {"advantage.estimator": lambda e, _, custom: custom.scael, "custom.scale": 1},
            "custom.scael is not set. Did you mean 'scale'",
        ),
    ],
)  # fmt: skip
def test_a_function_that_breaks_its_contract_is_named(tmp_path, settings, cause):
    with pytest.raises(UsageError, match=cause):
        call_train(tmp_path, settings | {"val.before_training": False})


def test_an_error_in_an_estimator_loses_no_finished_step(tmp_path):
    def fragile(experience, settings):
        return experience.rewards_ET * (1 / (3 - experience.step))

    with pytest.raises(ZeroDivisionError):
        call_train(tmp_path, {"advantage.estimator": fragile}, steps=5)
    assert names(tmp_path / "checkpoints") == ["step-000002"]
    with pytest.raises(UsageError, match="the run has no critic"):
        call_train(tmp_path, {"advantage.estimator": "gae"}, steps=5)
    assert len(call_train(tmp_path, {"advantage.estimator": "grpo"}, steps=3).metrics) == 4


def test_an_edited_file_counts_from_the_next_call_on(tmp_path):
    def write(number):
        (tmp_path / "edited.py").write_text(
            "import ragenv\n"
            f"def keep(groups, settings): return ragenv.log_metric('filter', {number}) or [0]\n"
            f"def tool(text: str) -> str: return str(ragenv.log_metric('tool', {number}))\n"
        )

    settings = {"filter.rank": f"{tmp_path}/edited.py:keep", "turn.call_tool_first": True}
    settings |= {"options.tools": f"{tmp_path}/edited.py:tool", "context.max_reply_tokens": 1}
    settings |= {"val.groups": 1, "turn.max_turns": 1}
    write(1)
    for number in (1, 2):
        result = call_train(
            tmp_path / str(number), settings, env="calculator", on_step=lambda _: write(2)
        )
        logged = [(row["custom/filter"], row["train/env/tool"]) for row in result.metrics[1:]]
        assert logged == [(number, number)] * 2


def test_an_exported_model_needs_each_of_its_objects_again(tmp_path):
    reward = {"options.reward_function": lambda custom, **_: custom.prize()}
    prize = {"custom.prize": lambda: 7}
    short = {"context.max_reply_tokens": 1, "turn.length_penalty": 0, "val.groups": 1}
    run = call_train(tmp_path / "run", reward | prize | short, env="calculator", steps=0)
    model = ragenv_train.export(run.out, out=tmp_path / "elsewhere/model")

    def evaluate(settings):
        out = tmp_path / str(len(settings))
        return ragenv.evaluate(model=model, episodes=1, baselines=False, out=out, settings=settings)

    with pytest.raises(UsageError, match="reward_function, which can run code here"):
        evaluate({})
    with pytest.raises(UsageError, match=r"lambda@custom\.prize was given"):
        evaluate(reward)
    assert evaluate(reward | prize).metrics["return"] == pytest.approx(7, abs=1)


def test_a_setting_that_nothing_reads_is_reported(tmp_path, caplog):
    assert train(tmp_path, "custom.scael=2", steps=1) == 0
    assert "Nothing has read custom.scael" in caplog.text


def test_custom_is_a_mapping_that_can_be_sent_to_workers():
    custom = pickle.loads(pickle.dumps(ragenv.Custom({"a": {"b": 1}})))
    assert (custom.a.b, custom.get("c", 5), getattr(custom, "c", 6), "a" in custom) == (
        1,
        5,
        6,
        True,
    )
    assert json.loads(json.dumps(custom, default=dict)) == {"a": {"b": 1}}
    with pytest.raises(UsageError, match="read-only"):
        custom.a.b += 1


def test_a_metric_is_the_mean_of_all_its_numbers():
    ragenv.log_metric("ignored", 1)
    with collect_metrics() as logged:
        for value in (True, np.array([2, 3]), torch.tensor([[4.0, 5]], requires_grad=True), []):
            ragenv.log_metric("x", value)
        for name, value in (("x", "1"), ("x", None), (1, "x")):
            with pytest.raises(UsageError, match="metric"):
                ragenv.log_metric(name, value)
    assert logged.result() == {"x": 3}


def test_the_dr_grpo_example_is_short_and_runs(tmp_path, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples/dr_grpo.py"
    monkeypatch.chdir(tmp_path)
    defined = runpy.run_path(str(example), run_name="__main__")
    assert len(example.read_text().splitlines()) < 30
    assert float(capsys.readouterr().out) == metrics(Path("runs/dr-grpo"))[-1]["custom/length_cost"]
    mask = np.array([[True, False], [True, True], [True, False]])
    experience = estimators.Experience(0, 0, mask, mask, [4, 4, 5], (), np.array([3.0, 1, 9]))
    found = defined["dr_grpo"](experience, None, ragenv.Custom({"length_cost": 1}))
    assert found.tolist() == [[1.5, 0], [-1.5, -1.5], [0, 0]]
