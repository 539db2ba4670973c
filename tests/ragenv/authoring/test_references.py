import json
import logging
from contextlib import closing

import pytest

from ragenv import TextEnv
from ragenv.authoring import checks
from ragenv.authoring.references import report_references
from ragenv.cli import main
from ragenv.config import EnvSettings
from ragenv.rollout.pool import EnvPool


def settings(tmp_path, *tests):
    rows = [{"question": f"{n}?", "code": "f = abs", "test": test} for n, test in enumerate(tests)]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {split: str(path.with_stem(split)) for split in ("val", "test")}
    for split, name in files.items():
        with open(name, "w") as file:  # noqa: PTH123
            json.dump({**rows[0], "question": split}, file)
    return EnvSettings(
        id="ragenv/CodeSandbox-v0", options={"dataset": {"train": str(path), **files}}
    )


@pytest.mark.parametrize(
    ("seconds", "said"),
    [
        (60, "code: 1 of 3 reference solutions fail their own tests. The first is "),
        (60, "line 2: ModuleNotFoundError: No module named 'absent'"),
        (0, "of 1 reference solutions fail their own tests, in a sample of the 3 tasks."),
    ],
)
def test_failing_references_are_counted(tmp_path, caplog, seconds, said):
    tasks = settings(tmp_path, "assert f(-1)", "import absent\nassert f(1)", "assert f(2)")
    with closing(EnvPool("code", tasks, "train")) as pool, caplog.at_level(logging.INFO):
        report_references({"code": pool}, seconds)
    assert said in caplog.text


@pytest.mark.parametrize(
    ("test", "statuses"),
    [
        ("assert f(-1) == 1", ["ok", "ok"]),
        ("assert f(-1) != -1", ["ok", "failed"]),
        ("assert f(-1) == 2", ["failed", "ok"]),
    ],
)
def test_check_tries_the_reference_and_idle_programs(tmp_path, monkeypatch, test, statuses):
    monkeypatch.setattr(checks, "_CHECKS", ("oracle",))
    findings = list(checks.check("code", settings(tmp_path, test), episodes=1))
    assert [finding.status for finding in findings] == statuses
    assert all("line 1" in each.detail for each in findings if each.status == "failed")


class Forgetful(TextEnv):
    """Its oracle always starts from the beginning."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.typed = ""
        return f"Spell it, {seed}.", {}

    def step(self, action):
        self.typed += action
        won = self.typed == "abc"
        return self.typed, float(won), len(self.typed) >= 3, False, {"success": won}

    def solve(self):
        return list("abc")


@pytest.mark.parametrize(("per_turn", "wins"), [(2, False), (3, True)])
def test_check_and_eval_play_the_oracle_alike(tmp_path, monkeypatch, capsys, per_turn, wins):
    monkeypatch.setattr(checks, "_CHECKS", ("oracle",))
    env, turn = f"{__file__}:Forgetful", f"turn.max_actions={per_turn}"
    assert main(["check", env, turn]) == (0 if wins else 1)
    capsys.readouterr()
    main(["eval", "--env", env, turn, "--policy", "oracle", "--out", str(tmp_path / "out")])
    assert ("100" in capsys.readouterr().out.partition("%")[0]) == wins


def reads_the_last_message(data_source, solution_str, ground_truth, extra_info, messages):
    return float(ground_truth in messages[-1]["content"])


def test_a_reward_function_is_shown_the_oracles_reply_in_a_check(monkeypatch):
    monkeypatch.setattr(checks, "_CHECKS", ("oracle",))
    options = {"reward_function": f"{__name__}:reads_the_last_message"}
    [finding] = checks.check("sums", EnvSettings(id="ragenv/Calculator-v0", options=options), 2)
    assert finding.detail == "it wins 2 of 2, with a mean return of 1"
