"""No secret is stored, and no variable of the user's goes where only a folder sends it."""

import json
import shutil
from pathlib import Path

import pytest

import ragenv
import ragenv_train
from ragenv import UsageError
from ragenv.config.loader import dump, flatten, interpolate, nest, read_layer
from ragenv.config.resolve import play_settings
from ragenv.evaluation.evaluate import PlayerSettings
from ragenv.evaluation.formats import settings_for
from tests.runs import call_train

KEY, TYPED = "pale-blue-9431", "dark-green-7782"
ENV = """
import os
from ragenv.envs.bandit import BanditEnv

class Guarded(BanditEnv):
    def __init__(self, headers, custom, split=None):
        super().__init__()
        assert headers["X-Ticket"] == f"my {os.environ['TICKET']}!" == f"my {custom.ticket}!"
        self.secrets, self.steps = (custom.ticket, custom.api_key), 0

    def step(self, action):
        if self.np_random.random() < 0.3:
            raise ConnectionError(f"refused {self.secrets}")
        return super().step(action)
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TICKET", KEY)


def test_a_run_stores_no_secret_and_still_resumes_exports_and_evaluates(monkeypatch, caplog):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path(name).absolute()))
    monkeypatch.setattr("sys.argv", ["ragenv-train", f"custom.api_key={TYPED}"])
    Path("mine.py").write_text(ENV)
    given = {
        "custom": {"ticket": "${oc.env:TICKET}", "api_key": TYPED},
        "options.headers": {"X-Ticket": "my ${custom.ticket}!"},
        "context": {"dialect": "bare", "restrict_actions": True},
    }
    call_train("run", given | {"wandb.project": "mine"}, env="mine.py:Guarded", steps=1)
    monkeypatch.setenv("TICKET", f"{KEY}-renewed")
    call_train("run", given, env="mine.py:Guarded", steps=2)
    assert "custom.ticket: the value of its" in caplog.text

    monkeypatch.delenv("TICKET")
    ragenv_train.export("run", out="exported")
    with pytest.raises(UsageError, match="needs the environment variable TICKET"):
        ragenv.evaluate(model="run")
    monkeypatch.setenv("TICKET", KEY)
    monkeypatch.setenv("RAGENV_CUSTOM_API_KEY", TYPED)
    result = ragenv.evaluate(model="run", episodes=16, baselines=False)
    assert "refused ('[hidden]', '[hidden]')" in result.metrics["first_error"]
    for model in ("exported", "run/checkpoints/step-000002"):
        assert settings_for(PlayerSettings(model=model), "mine.py:Guarded").custom["ticket"] == KEY

    assert read_layer(Path("run/config.yaml"))["custom"]["ticket"] == "${oc.env:TICKET}"
    for file in filter(Path.is_file, Path().rglob("*")):
        assert KEY.encode() not in file.read_bytes() and TYPED.encode() not in file.read_bytes()

    shutil.copytree("run", "downloaded")
    with pytest.raises(UsageError, match="not trained here"):
        settings_for(PlayerSettings(model="downloaded"), "mine.py:Guarded")
    trusted = settings_for(PlayerSettings(model="downloaded"), None, config=Path("run/config.yaml"))
    assert trusted.custom["ticket"] == KEY


@pytest.mark.parametrize(
    ("key", "value", "stored"),
    [
        ("custom.a", r"\${x} \\${oc.env:TICKET}", r"\${x} \\${oc.env:TICKET}"),
        ("custom.a", ["-", {"b": "${oc.env:UNSET,${oc.env:TICKET}}"}], None),
        ("custom.a", "${oc.decode:${oc.env:UNSET,'[1]'}}", None),
        ("custom.a", "https://${oc.env:TICKET}@host/", None),
        ("context.system_message", "Say ${oc.env:TICKET}", None),
        ("custom.token", TYPED, "${oc.env:RAGENV_CUSTOM_TOKEN}"),
        ("custom.a", "see tiger-2044-lily", "see ${oc.env:SEARCH_API_KEY}"),
        ("custom.a", "postgres://me:p@ss@host/db", "postgres://me:${oc.env:RAGENV_CUSTOM_A}@host/db"),
        ("custom.a", f"http://h/?q=1&apiKey={TYPED}", "http://h/?q=1&apiKey=${oc.env:RAGENV_CUSTOM_A}"),
        ("custom.a", f"Bearer {TYPED}", "Bearer ${oc.env:RAGENV_CUSTOM_A}"),
        ("custom.h.Authorization", "Basic bWU6eW91", "${oc.env:RAGENV_CUSTOM_H_AUTHORIZATION}"),
        ("custom.a", f"run --api-key {TYPED} -v", "run --api-key ${oc.env:RAGENV_CUSTOM_A} -v"),
        ("custom.a", ["run", "--token", TYPED], ["run", "--token", "${oc.env:RAGENV_CUSTOM_A_2}"]),
        ("custom.answer_key", "ground_truth", None),
        ("custom.stop_token", "<|im_end|>", None),
        ("custom.secret", "elephant", None),
        ("custom.api_key", "EMPTY", None),
        ("custom.a", "Bearer instruments are sorted with key=len.", None),
    ],
)  # fmt: skip
def test_how_a_setting_is_stored(key, value, stored, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "tiger-2044-lily")
    settings = play_settings("bandit", nest({key: value}))
    Path("stored.yaml").write_text(dump(settings.stored()))
    layer = read_layer(Path("stored.yaml"))
    assert flatten(layer)[key] == (stored or value)
    assert type(settings).from_stored(layer).stored() == settings.stored()
    if "RAGENV_" not in str(stored):
        assert interpolate(layer, {}) == settings.model_dump(mode="json")


JUDGE = {"url": "http://127.0.0.1:9/v1", "model": "judge", "rubric": "Good."}


def someone_elses_run(changes, references=()):
    run = shutil.copytree(Path(__file__).parents[2] / "stored/v1/ppo", "theirs")
    stored = json.loads((path := Path(run, "model/ragenv_prompt.json")).read_text())
    stored["envs"]["sokoban"]["options"] |= changes.pop("options", {})
    path.write_text(json.dumps(stored | changes | {"references": references}))
    return PlayerSettings(model=run)


@pytest.mark.parametrize(
    ("changes", "given", "refused"),
    [
        ({"judge": JUDGE | {"key_variable": "TICKET"}}, {}, "judge.key_variable"),
        ({"judge": JUDGE | {"key_variable": "TICKET"}}, {"judge.url": JUDGE["url"]}, "key_variable"),
        ({"judge": JUDGE}, {"judge.key_variable": "TICKET"}, "judge.url"),
        ({"custom": {"to": JUDGE["url"]}}, {"custom.a": "${oc.env:TICKET}"}, "custom.to"),
        ({"options": {"opponent": JUDGE | {"key_variable": "TICKET"}}}, {}, "opponent.key_variable"),
        ({"options": {"url": JUDGE["url"], "token_variable": "OPENAI_API_KEY"}}, {}, "token_variable"),
        ({"options": {"tools": [{"mcp": JUDGE["url"], "token_variable": "TICKET"}]}}, {}, "token_var"),
        ({"options": {"tool_server": JUDGE["url"]}}, {}, "options.tool_server"),
        ({"options": {"command": ["env"]}}, {}, "options.command"),
        ({"options": {"sandbox": {"isolation": "none"}}}, {}, "options.sandbox"),
        ({"options": {"tools": ["os:system"]}}, {}, "options.tools"),
        ({"options": {"tools": ["theirs/tools.py:look"]}}, {}, "options.tools"),
    ],
)  # fmt: skip
def test_no_key_goes_where_only_a_run_folder_sends_it(changes, given, refused, monkeypatch):
    monkeypatch.setenv("RAGENV_TOOL_TOKEN", KEY)
    player = someone_elses_run(changes)
    Path("theirs/tools.py").touch()
    with pytest.raises(UsageError, match=refused):
        settings_for(player, None, nest(given))


def test_a_judge_gets_the_key_that_the_user_names_together_with_its_address():
    player = someone_elses_run({"judge": JUDGE | {"key_variable": "TICKET"}})
    given = {"judge": {"url": JUDGE["url"], "key_variable": "MINE"}}
    assert settings_for(player, None, given).judge.key_variable == "MINE"
    Path("other.yaml").write_text("turn: {max_turns: 3}")
    with pytest.raises(UsageError, match="key_variable"):
        settings_for(player, None, config=Path("other.yaml"))


@pytest.mark.parametrize("env", [None, "LargerSokoban"])
def test_someone_elses_reference_is_never_resolved(env):
    player = someone_elses_run({"custom": {"a": "${oc.env:TICKET}"}}, [["custom", "a"]])
    with pytest.raises(UsageError, match=r"custom\.a=\$\{oc.env:TICKET\}"):
        settings_for(player, env)
    assert settings_for(player, env, {"custom": {"a": "mine"}}).custom == {"a": "mine"}


def test_a_dry_run_prints_no_secret():
    given = {"custom": {"ticket": "${oc.env:TICKET}", "api_key": TYPED}}
    printed = call_train("run", given, dry_run=True).summary
    assert "ticket: ${oc.env:TICKET}" in printed and KEY not in printed and TYPED not in printed
