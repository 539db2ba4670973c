import subprocess
import sys
import threading

import pytest

from ragenv import UsageError
from ragenv.rollout import Ending, episode_metrics, read_episodes, write_episodes
from tests.scripted import BARE, ScriptedEnv, run, scripted_env, sokoban

GO = ["go<|im_end|>"]


def test_an_episode_does_not_wait_for_the_turn_of_another(tokenizer):
    other_is_done = threading.Event()

    def on_step(env, action):
        if env.seed == 10_001 and env.steps == 2:
            other_is_done.set()
        if env.seed == 10_000 and not other_is_done.wait(timeout=20):
            raise TimeoutError

    env = scripted_env(threaded=True, on_step=on_step)
    episodes, *_ = run(tokenizer, GO, env, context=BARE, groups=2)
    assert [episode.success for episode in episodes] == [True, True]


def test_outages_are_counted_and_left_out_of_baselines(tokenizer):
    def on_step(env, action):
        if action == "crash":
            raise ConnectionError("the worker is gone")
        env.rewards = [float(action)]

    replies = [f"{action}<|im_end|>" for action in ("1", "0", "crash", "nan")]
    env, reward = scripted_env(on_step=on_step), {"normalization": "mean"}
    episodes, rows, _ = run(tokenizer, replies, env, context=BARE, reward=reward, group_size=4)
    assert [row.rewards.sum() for row in rows] == [0.5, -0.5]
    assert [episode.ending for episode in episodes[2:]] == [Ending.ERROR] * 2
    assert episodes[2].error.startswith("ConnectionError: the worker is gone\n  File ")
    metrics = episode_metrics(episodes)
    assert (metrics["errors"], metrics["episodes"], metrics["score"]) == (2, 2, 0.5)


def test_a_failing_sampler_is_not_taken_for_an_outage(tokenizer):
    class Broken:
        async def sample(self, request):
            raise MemoryError

    with pytest.raises(MemoryError):
        run(tokenizer, Broken(), sokoban(), group_size=3)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (3, "must be text, or a dict .* not int"),
        ({"text": "", "images": []}, r"not one with the keys \['text', 'images'\]"),
        ({"text": None, "image": []}, "`text` must be text, and not NoneType"),
    ],
)
def test_an_observation_in_another_form_is_refused(tokenizer, observation, message):
    with pytest.raises(UsageError, match=message):
        run(tokenizer, GO, scripted_env(observations=[observation]))


def test_every_turn_has_its_own_seed(tokenizer):
    def seeds(seed):
        *_, sampler = run(
            tokenizer, GO, scripted_env(), context=BARE, seed=seed, groups=2, group_size=2
        )
        return [request.seed for request in sampler.requests]

    assert seeds(5) == seeds(5)
    assert len({*seeds(5), *seeds(6)}) == 2 * 4 * 3


def test_episodes_round_trip(tokenizer, tmp_path):
    env = scripted_env(observations=["√ é\u2028"])
    episodes, *_ = run(tokenizer, GO, env, context=BARE, group_size=2)
    path = tmp_path / "episodes.jsonl"
    write_episodes(path, episodes)
    assert read_episodes(path) == episodes
    text = path.read_text()
    path.write_text(text[:-20])
    with pytest.raises(UsageError, match="line 2 is not an episode"):
        read_episodes(path)
    path.write_text(text.replace('"format_version":2', '"format_version":3'))
    with pytest.raises(UsageError, match="line 1 has format version 3"):
        read_episodes(path)


def test_playing_does_not_load_torch():
    code = (
        "import sys, gymnasium, ragenv.rollout, ragenv_train.cli;"
        "gymnasium.make('ragenv/Sokoban-v0').reset();"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("reply", "executed", "penalty"),
    [("open || enter", ("open", "enter"), 0), ("enter || open || open", ("open",), -0.1)],
)
def test_each_action_meets_the_list_of_its_own_moment(
    tokenizer, monkeypatch, reply, executed, penalty
):
    monkeypatch.setattr(ScriptedEnv, "actions", ("open",))
    env = scripted_env(on_step=lambda env, _: setattr(env, "actions", ("enter",)))
    [episode], *_ = run(tokenizer, [f"{reply}<|im_end|>"], env, context=BARE, turn={"max_turns": 1})
    assert (episode.turns[0].outcome.executed, episode.turns[0].outcome.penalty) == (
        executed,
        penalty,
    )
