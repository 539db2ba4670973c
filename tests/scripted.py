"""Stand-ins for a model and an environment, and a short way to play them."""

import asyncio

import gymnasium

from ragenv import TextEnv
from ragenv.config import ContextSettings, EnvSettings, RewardSettings, StreamSettings, TurnSettings
from ragenv.rollout import ContextManager, EnvStateManager, Reply, Stop, play
from ragenv.rollout.game import Game
from ragenv.rollout.pool import EnvPool


class ScriptedSampler:
    """Gives its replies in order, then the last one for ever. A reply is text, ids or a Reply."""

    def __init__(self, tokenizer, replies):
        self.tokenizer, self.replies, self.requests = tokenizer, replies, []

    async def sample(self, request):
        reply = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request)
        if isinstance(reply, Reply):
            return reply
        ids = (
            self.tokenizer.encode(reply, add_special_tokens=False)
            if isinstance(reply, str)
            else reply
        )
        stop = Stop.END_TOKEN if ids[-1] in request.end_ids else Stop.STOP_STRING
        if len(ids) > request.max_tokens:
            ids, stop = ids[: request.max_tokens], Stop.LENGTH
        return Reply(tuple(ids), tuple(-0.01 * (n + 1) for n in range(len(ids))), stop)


class ScriptedEnv(TextEnv):
    """Takes any action, shows `observations` in turn, and is won with the last of `rewards`."""

    instructions = "Play."

    def __init__(self, observations=("42",), rewards=(0.0, 0.0, 1.0), on_step=None):
        super().__init__()
        self.observations, self.rewards, self.on_step = observations, rewards, on_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.steps = seed, 0
        return self.observations[0], {}

    def step(self, action):
        if self.on_step:
            self.on_step(self, action)
        self.steps += 1
        won = self.steps == len(self.rewards)
        observation = self.observations[min(self.steps, len(self.observations) - 1)]
        return observation, self.rewards[self.steps - 1], won, False, {"success": won}


gymnasium.register("tests/Scripted-v0", entry_point=ScriptedEnv, disable_env_checker=True)

BARE = {"dialect": "bare", "think": False, "show_status": False}


def scripted_env(threaded=False, **options):
    return EnvSettings(id="tests/Scripted-v0", options=options, threaded=threaded)


def sokoban(max_actions=10, **options):
    return EnvSettings(id="ragenv/Sokoban-v0", options=options, max_actions=max_actions)


def game_of(env_id, **options):
    pool = EnvPool("env", EnvSettings(id=env_id, options=options), "train")
    return Game.stepwise(pool, TurnSettings())


def run(tokenizer, sampler, env, *, context=None, reward=None, turn=None, seed=0, **stream):
    """Play one step. Returns the episodes, their rows and the sampler."""
    if isinstance(sampler, list):
        sampler = ScriptedSampler(tokenizer, sampler)
    sampling = stream.pop("sampling", None)
    keywords = {
        key: stream.pop(key)
        for key in ("end_ids", "finds_choices", "image_tokens")
        if key in stream
    }
    contexts = ContextManager(
        tokenizer, ContextSettings(**context or {}), RewardSettings(**reward or {}), **keywords
    )
    stream = StreamSettings(**{"groups": 1, "group_size": 1, **stream})
    envs = env if isinstance(env, dict) else {"env": env}
    with EnvStateManager(envs, stream, TurnSettings(**turn or {}), seed=seed) as manager:
        episodes = asyncio.run(play(manager, contexts, sampler, sampling=sampling))
    return episodes, contexts.rows(episodes), sampler
