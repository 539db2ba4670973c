"""A critic that is told how far the episode has got."""

import numpy as np
import pytest
import torch

from ragenv_train.learner.critic import Critic
from tests.models import make_batch, make_learner, make_row, small_policy
from tests.scripted import BARE, run, sokoban
from tests.selecting import END, select


@pytest.mark.parametrize("window", [None, 1])
def test_each_token_knows_the_turns_and_the_wasted_turns_before_its_own(
    tokenizer, tmp_path, window
):
    (tmp_path / "level.txt").write_text("########\n#@  $ .#\n########\n")
    replies = [move + END for move in ("Right", "Up", "Sing", "Right", "Right")]
    context = BARE | {"history_window": window}
    env = sokoban(levels=str(tmp_path / "level.txt"))
    [episode], *_ = run(tokenizer, replies, env, context=context)
    selection, *_ = select(tokenizer, [episode])
    by_turn = [(0, 0), (1, 0), (2, 1), (3, 2), (4, 2)]  # Up hits the wall, and Sing is no move.
    lengths = [len(turn.reply.ids) for turn in episode.turns]
    assert selection.batch.progress_N2.tolist() == np.repeat(by_turn, lengths, axis=0).tolist()


def test_tokens_after_the_same_text_get_the_values_of_their_own_progress():
    learner = make_learner(small_policy(), "critic.sees_progress=true")
    learner.networks.critic.by_progress.data.copy_(torch.arange(128) / 100)
    batch = make_batch([make_row(n, [2, 3, 4], [0, 0, 1]) for n in range(3)])
    batch.progress_N2 = np.array([(0, 0), (2, 1), (500, 500)])
    [micro] = learner.passes.plan(batch, np.arange(3))
    values = np.zeros(3)
    micro.store(values, learner.passes.run_critic(batch, micro, None))
    assert values == pytest.approx([0, 9, 127])


def test_it_learns_from_progress_alone_at_an_ordinary_learning_rate():
    states = torch.zeros(4, 8)
    progress = torch.tensor([(0, 0), (1, 0), (1, 1), (2, 0)])
    returns = torch.tensor([0.5, 0.75, 0, 1])
    critic = Critic(None, 8, sees_progress=True)
    adam = torch.optim.Adam(critic.parameters(), lr=3e-4)
    for _ in range(100):
        values = critic(states, torch.arange(4), progress)
        (values - returns).square().mean().backward()
        adam.step()
        adam.zero_grad()
    torch.testing.assert_close(values, returns, atol=0.05, rtol=0)
