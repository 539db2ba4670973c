"""Small random models, and plain transformers as the reference for every fast path."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ragenv.config.loader import parse_overrides
from ragenv.config.presets import read_task
from ragenv.rollout import Row
from ragenv.rollout.rows import JoinedRows
from ragenv_train.algorithms.estimators import estimate_advantages
from ragenv_train.config.resolve import resolve
from ragenv_train.learner.batch import Batch
from ragenv_train.learner.estimate import estimate
from ragenv_train.learner.learner import Learner
from ragenv_train.learner.optimise import optimise
from ragenv_train.learner.ranks import Ranks
from ragenv_train.learner.score import score
from ragenv_train.learner.select import Selection, cut_mini_batches
from ragenv_train.models.policy import Policy
from ragenv_train.models.tiny import tiny_tokenizer
from ragenv_train.plan.automatic import fill_in

VOCABULARY = len(tiny_tokenizer())
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,  # Large enough for the context to matter.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 0,
}


def small_model(kind="llama", device="cpu", seed=0, **config):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **SHAPE | config)
    return AutoModelForCausalLM.from_config(config).eval().to(device)


def save_model(model, folder):
    """Save it with the tiny tokenizer, and return the name under which a run finds it."""
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def small_policy(device="cpu", dtype=torch.float32, packed=True, **config):
    return Policy(small_model(device=device, **config), dtype, packed)


def run_settings(*overrides):
    """The tiny model, under the recipe that the task has for a GPU."""
    given = parse_overrides(["env=sokoban", "model.name=tiny", "model.dtype=float32", *overrides])
    named = read_task(given["env"]).get("recipe", {})
    recipe = named if isinstance(named, str) else named.get("pretrained", "long_starpo_s")
    return fill_in(resolve(None, {"profile": "gpu", "recipe": recipe} | given, lambda: False))


def make_learner(policy, *overrides):
    settings = run_settings("update.recompute_activations=false", *overrides)
    return Learner(policy, settings, Ranks(policy.backbone.device))


def make_batch(rows):
    bounds = np.cumsum([0, *(len(row.ids) for row in rows)]).tolist()
    names = ("ids", "loss_mask", "sampled", "logprobs", "rewards", "turn_ends")
    arrays = [np.concatenate([getattr(row, name) for row in rows] or [[]]) for name in names]
    allowed = {
        start + position: ids
        for row, start in zip(rows, bounds, strict=False)
        for position, ids in row.allowed.items()
    }
    images = tuple(
        image.moved(start) for row, start in zip(rows, bounds, strict=False) for image in row.images
    )
    tokens = Row(0, *arrays, allowed, images)
    return Batch(JoinedRows([row.episode for row in rows], bounds, tokens))


def update_on(learner, rows, step=1, estimator=None, has_loss=None, imitated=()):
    """Score, estimate and optimise on episodes in groups of three, and return the metrics.

    `estimator` stands in for the real one: (batch, rewards [N], values [N]) -> advantages, returns.
    """
    batch, settings = make_batch(rows), learner.settings
    groups = [number // 3 for number in range(len(batch.mask_ET))]
    episodes = [SimpleNamespace(group=group, turns=(), success=False) for group in groups]
    rng = np.random.default_rng([0, step])
    parts = cut_mini_batches(batch, groups, has_loss or [True] * len(groups), settings.update, rng)

    def stand_in(experience, _):
        given = map(batch.by_token, (experience.rewards_ET, experience.values_ET))
        return map(batch.by_episode, estimator(batch, *given))

    scores = score(learner, batch, parts, step)
    used = stand_in if estimator else estimate_advantages
    with patch("ragenv_train.learner.estimate.estimate_advantages", used):
        selection = Selection(episodes, np.zeros(len(groups)), batch, parts, {})
        estimates = estimate(selection, scores, settings.kl.reward_coef, step, settings, None)
    return estimates.metrics | optimise(learner, batch, parts, scores, estimates, step, imitated)


def plain_scores(model, row, temperature=1.0):
    """The log-prob and entropy at each of a row's trained tokens, from its full logits."""
    ids = torch.tensor(row.ids, device=model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0] / temperature
    scores = []
    for position in np.flatnonzero(row.loss_mask).tolist():
        allowed = list(row.allowed.get(position, range(logits.shape[1])))
        logprobs = logits[position - 1, allowed].log_softmax(-1)
        entropy = -(logprobs.exp() * logprobs).sum()
        scores.append(torch.stack([logprobs[allowed.index(row.ids[position])], entropy]))
    return torch.stack(scores).unbind(1)


def plain_logprobs(model, rows, temperature=1.0):
    with torch.no_grad():
        return torch.cat([plain_scores(model, row, temperature)[0] for row in rows]).cpu().numpy()


def make_row(episode, ids, mask, reward=0.0, allowed=None):
    mask = np.array(mask, dtype=bool)
    ends = np.zeros(len(ids), dtype=bool)
    ends[np.flatnonzero(mask)[-1:]] = True
    zeros = np.zeros(len(ids))
    return Row(episode, np.array(ids), mask, mask, zeros, ends * reward, ends, allowed or {})


def random_rows(seed, count=12):
    """Rows that repeat, extend and branch off one another, with free and restricted tokens."""
    rng = np.random.default_rng(seed)
    rows = []
    for episode in range(count):
        parent = rows[rng.integers(len(rows))].ids.tolist() if rows else []
        ids = parent[: rng.integers(len(parent) * 2 + 1)]
        ids += rng.integers(2, 6, size=rng.integers(0 if len(ids) > 1 else 2, 40)).tolist()
        ids = ids[:90]
        mask = rng.random(len(ids)) < 0.4
        mask[0], mask[-1] = False, True
        allowed = {
            position: tuple(sorted({ids[position], *rng.integers(2, 9, size=2).tolist()}))
            for position in np.flatnonzero(mask).tolist()
            if rng.random() < 0.3
        }
        rows.append(make_row(episode, ids, mask, rng.normal(), allowed))
    return rows
