"""One PPO step with a critic of its own, on Sokoban: 8 groups of 16 episodes, 5 turns each.

A reply has up to 100 tokens on a GPU, and 24 on a CPU. On a GPU, the first step is a warm-up.
Both sides play through ragenv's episode loop, keep the top quarter of the groups, and make the same
passes: the critic's without a gradient, and then the policy's and the critic's with one. The
plain side calls `generate` once per turn, pads its rows, and computes logits at every position.
"""

import argparse
import asyncio
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.speed.models import PLAIN_SAMPLING, run_settings
from benchmarks.speed.work import Done
from ragenv.rollout import Episode, Reply, Request, Stop
from ragenv.rollout.rewards import normalize_scores, place_rewards, sum_rewards, turn_rewards
from ragenv_train.algorithms.estimators import Experience, estimate_advantages
from ragenv_train.algorithms.losses import Tokens, ppo, value_loss
from ragenv_train.config.settings import RunSettings
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.select import select
from ragenv_train.loop import learn, play
from ragenv_train.models.loading import load_model
from ragenv_train.plan import hardware
from ragenv_train.play.environments import Environments
from ragenv_train.samplers.engine import Decode, StopRule
from ragenv_train.trainer import open_trainer

_CHANGES = {
    "context": {"max_reply_tokens": 100 if hardware.has_gpu() else 24},
    "val": {"groups": 1},
}
_ROWS_PER_PASS = {"cpu": 4, "cuda": 16}  # For the plain side.
_CPU_PASSES = {"update": {"micro_batch_tokens": 1536}}  # For ragenv.


def ragenv(args: argparse.Namespace) -> Iterator[Done]:
    changes = _CHANGES if hardware.has_gpu() else _CHANGES | _CPU_PASSES
    with open_trainer(run_settings(args, changes)) as trainer:
        if not hardware.has_gpu():
            yield Done()
        for step in itertools.count(1):
            episodes = play(trainer, step)
            metrics = learn(trainer, step, episodes).metrics
            yield _done(episodes, int(metrics["learner/row_tokens"]))


def plain(args: argparse.Namespace) -> Iterator[Done]:
    settings = run_settings(args, _CHANGES)
    envs, learner = Environments(settings), _PaddedLearner(settings)
    sampling_model = copy.deepcopy(learner.policy).to(getattr(torch, settings.model.dtype))
    sampler = _Lockstep(sampling_model, envs.tokenizer.decode)
    if not hardware.has_gpu():
        yield Done()
    for step in itertools.count(1):
        tasks = dict(enumerate(envs.training.tasks(step - 1)))
        episodes = asyncio.run(envs.play(sampler, step - 1, tasks))
        rewards = list(map(turn_rewards, episodes))
        scores = sum_rewards(rewards)
        normalized = normalize_scores(scores, episodes, settings.reward)
        rewards = place_rewards(rewards, normalized, settings.reward)
        batch = select(episodes, scores, rewards, step, settings).batch
        learner.update(batch)
        sampling_model.load_state_dict(learner.policy.state_dict())
        yield _done(episodes, sum(map(len, batch.rows)))


def _done(episodes: Sequence[Episode], trained: int) -> Done:
    sampled = sum(len(turn.reply.ids) for episode in episodes for turn in episode.turns)
    return Done(remark=f"{sampled} tokens sampled, {trained} in the rows kept")


class _Lockstep:
    """One call of `generate` per turn, for all the episodes."""

    def __init__(self, model: Any, decode: Decode) -> None:
        self._model, self._stop = model, StopRule(decode)
        self._waiting: list[tuple[Request, asyncio.Future[Reply]]] = []

    async def sample(self, request: Request) -> Reply:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._generate)
        self._waiting.append((request, future := loop.create_future()))
        reply: Reply = await future
        return reply

    def _generate(self) -> None:
        waiting, self._waiting = self._waiting, []
        rows, first = [torch.tensor(request.prompt_ids) for request, _ in waiting], waiting[0][0]
        ids = nn.utils.rnn.pad_sequence(rows, True, -1, "left").to(self._model.device)
        output = self._model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            **PLAIN_SAMPLING,
            max_new_tokens=first.max_tokens,
            eos_token_id=list(first.end_ids),
            pad_token_id=0,
        )
        for (request, future), reply in zip(
            waiting, output[:, ids.shape[1] :].tolist(), strict=True
        ):
            stops = ((n, self._stop(request, reply[:n])) for n in range(1, len(reply) + 1))
            length, stop = next(((n, stop) for n, stop in stops if stop), (len(reply), Stop.LENGTH))
            future.set_result(Reply(tuple(reply[:length]), (0.0,) * length, stop))


class _PaddedLearner:
    def __init__(self, settings: RunSettings) -> None:
        self._settings, self._device = settings, settings.model.device
        self.policy: Any = load_model(settings.model.name)
        self._critic = copy.deepcopy(self.policy.base_model)
        self._head = nn.Linear(self.policy.config.hidden_size, 1)
        self._all = nn.ModuleList([self.policy, self._critic, self._head]).to(self._device)
        self._adamw = torch.optim.AdamW(self._all.parameters(), settings.actor.lr, fused=True)

    def update(self, batch: Batch) -> None:
        loss, size = self._settings.loss, _ROWS_PER_PASS[self._device]
        parts = [range(at, at + size) for at in range(0, len(batch.rows), size)]
        with torch.no_grad():
            old = torch.cat([self._values(*self._padded(batch, part)[:2]) for part in parts])
        rewards, values = map(batch.by_episode, (batch.rewards_N, old.cpu().double().numpy()))
        experience = Experience(rewards, values, batch.mask_ET, batch.mask_ET, (), ())  # For GAE.
        advantages, returns = (
            old.new_tensor(batch.by_token(each))
            for each in estimate_advantages(experience, self._settings.advantage)
        )
        for part in parts:
            ids, at, tokens = self._padded(batch, part)
            with self._autocast():
                logits = self.policy(ids, use_cache=False).logits
            everything = logits[at].float().log_softmax(-1)
            logprobs = everything.gather(1, ids[at[0], at[1] + 1][:, None])[:, 0]
            terms = ppo(Tokens(logprobs, logprobs.detach(), advantages[tokens]), loss).loss_N
            terms = terms + loss.entropy * (everything.exp() * everything).sum(-1)
            (terms.sum() / len(batch)).backward()
            terms = value_loss(self._values(ids, at), old[tokens], returns[tokens], loss.value_clip)
            (terms.sum() / len(batch)).backward()
        nn.utils.clip_grad_norm_(self._all.parameters(), self._settings.actor.max_grad_norm)
        self._adamw.step()
        self._adamw.zero_grad()

    def _padded(self, batch: Batch, part: range) -> tuple[Tensor, tuple[Any, Any], Any]:
        """Rows padded on the right, the places that predict trained tokens, and those tokens."""
        rows = [torch.from_numpy(row) for row in batch.rows[part.start : part.stop]]
        tokens = np.flatnonzero(np.isin(batch.row_N, part))
        at = (batch.row_N[tokens] - part.start, batch.position_N[tokens] - 1)
        return nn.utils.rnn.pad_sequence(rows, True).to(self._device), at, tokens

    def _values(self, ids: Tensor, at: tuple[Any, Any]) -> Tensor:
        with self._autocast():
            hidden = self._critic(ids, use_cache=False).last_hidden_state
        values: Tensor = self._head(hidden[at].float())
        return values[:, 0]

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device, torch.bfloat16, self._settings.model.dtype != "float32")
