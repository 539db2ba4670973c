"""Puts a run's two sources together from its settings."""

from ragenv.rollout.state_manager import first_seeds, groups_per_tag
from ragenv_train.config.settings import RunSettings
from ragenv_train.sources import Source
from ragenv_train.sources.curricula import ByLevel, BySuccess
from ragenv_train.sources.environments import Environments
from ragenv_train.sources.held_out import AvoidingHeldOut
from ragenv_train.sources.judged import Judged
from ragenv_train.sources.overlong import OverlongPenalised
from ragenv_train.sources.self_play import SeatBaselines, Seated
from ragenv_train.sources.tasks import NewTasks, Player, SameTasks, TaskOrder, TaskSource
from ragenv_train.sources.wrappers import Checked, PlayedAhead, Refilled


def training_source(settings: RunSettings, envs: Environments, player: Player) -> Source:
    seats = {tag: pool.self_play_seats for tag, pool in envs.training.manager.pools.items()}
    plays_itself = max(seats.values()) > 1
    if _may_share_tasks(settings, envs):
        player = AvoidingHeldOut(player, envs.training.manager.pools, envs.held_out)
    if plays_itself:
        player = Seated(player, seats)
    if settings.judge:
        player = Judged(player, settings.judge, in_groups=settings.judge.mode == "group")
    if settings.overlong.buffer:
        player = OverlongPenalised(player, settings.overlong, settings.reply_limits)
    tasks = TaskSource(_task_order(settings, envs), player)
    source: Source = tasks
    if settings.refill.rounds:
        source = Refilled(tasks, settings.refill, settings.train.groups)
    if plays_itself and settings.self_play.baseline_decay < 1:
        source = SeatBaselines(source, seats, settings.self_play.baseline_decay)
    if settings.sampler.staleness:
        source = PlayedAhead(source, settings.sampler.staleness, settings.steps)
    return Checked(source, settings.context.max_tokens, max_failed_steps=3)


def validation_source(settings: RunSettings, envs: Environments, player: Player) -> Source:
    if settings.judge:  # A rank within a group could not be compared from step to step.
        player = Judged(player, settings.judge, in_groups=False)
    tasks = SameTasks(envs.validation.manager.tasks(0))
    return Checked(TaskSource(tasks, player), settings.context.max_tokens)


def _may_share_tasks(settings: RunSettings, envs: Environments) -> bool:
    """A file can put a task into another split than the one that it has under another tag."""
    if len(settings.envs) == 1 or any(env.split_version == 1 for env in settings.envs.values()):
        return False
    has_training_file = any(pool.task_count for pool in envs.training.manager.pools.values())
    return has_training_file or bool(envs.held_out.listed_ids)


def _task_order(settings: RunSettings, envs: Environments) -> TaskOrder:
    shares = groups_per_tag(settings.envs, settings.train)
    seeds = first_seeds(shares, settings.train, settings.seed)
    if settings.curriculum.by == "level":
        return ByLevel(shares, seeds, settings.curriculum)
    if settings.curriculum.by == "success":
        counts = {tag: pool.task_count for tag, pool in envs.training.manager.pools.items()}
        return BySuccess(shares, seeds, counts, settings.curriculum, settings.seed)
    return NewTasks(shares, seeds)
