import pytest

from ragenv import UsageError
from ragenv.config.loader import PRESETS, dump, flatten, names_in, parse_overrides
from ragenv.config.presets import ADD_ONS, PROFILES, RECIPES, read_task
from ragenv.config.resolve import play_settings
from ragenv_train.config.resolve import resolve


def settings(*overrides, config=None, gpu=False):
    return resolve(config, parse_overrides(["env=sokoban", *overrides]), lambda: gpu)


def test_the_machine_and_the_model_choose_the_profile():
    gpu, laptop = settings(gpu=True), settings("env=frozen_lake")
    tiny = settings("env=frozen_lake", "model.name=tiny", gpu=True)
    assert (gpu.profile, laptop.profile, tiny.profile) == ("gpu", "laptop", "tiny")
    assert gpu.out == "runs/sokoban-Qwen2.5-0.5B-Instruct-0"
    assert (gpu.train.groups, gpu.train.group_size, gpu.actor.lr, gpu.turn.max_turns) == (
        8,
        16,
        1e-6,
        5,
    )
    assert laptop.model.name == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert tiny.context == laptop.context != gpu.context
    assert tiny.actor.lr > laptop.actor.lr
    assert settings("profile=gpu") == gpu
    assert settings("env=frozen_lake", "model.device=cpu", gpu=True).profile == "laptop"


def test_without_a_gpu_sokoban_is_ppo_from_the_grid_with_no_download():
    headline = settings()
    assert (headline.model.name, headline.advantage.estimator) == ("micro", "gae")
    assert not (headline.warm_start.source or headline.imitation.weight)
    assert list(headline.envs) == ["sokoban"] and not headline.envs["sokoban"].options
    assert method(headline) == method(settings("env=sokoban_ppo", gpu=True)) | {"env": "sokoban"}
    for choice in ("profile=laptop", "model.name=org/model", "recipe=listed_moves", "lora.rank=8"):
        assert (settings(choice).profile, settings(choice).recipe) == ("laptop", "listed_moves")


PUBLISHED = {"acecoder", "cosmos_grpo", "meow_ppo", "starpo_s", "torl", "verl_aspo"}


@pytest.mark.parametrize("env", names_in(PRESETS))
def test_our_own_default_recipes_update_often_on_raw_rewards(env):
    for each in under_each_profile(f"env={env}"):
        is_published = each.recipe.split("+")[0].removeprefix("long_") in {*PUBLISHED, "gigpo"}
        if isinstance(read_task(env).get("recipe"), str) or is_published:
            continue
        episodes = each.filter.groups_kept(each.train.groups) * each.train.group_size
        assert episodes >= 3 * each.update.mini_batch_episodes
        assert (each.reward.normalization, each.loss.entropy_on) == ("identity", "actions")


MACHINE = (
    "profile",
    "out",
    "model.name",
    "val.groups",
    "val.every",
    "val.baselines",
    "checkpoints.",
)


def under_each_profile(*given):
    return [settings(*given, f"profile={profile}") for profile in names_in(PROFILES)]


def method(resolved):
    flat = flatten(resolved.model_dump())
    return {key: value for key, value in flat.items() if not key.startswith(MACHINE)}


@pytest.mark.parametrize("recipe", names_in(RECIPES))
def test_a_recipe_is_the_same_method_under_every_profile(recipe):
    whole = f"small_ppo+{recipe}" if recipe in ADD_ONS else recipe
    first, *others = map(method, under_each_profile(f"recipe={whole}", "model.name=org/model"))
    assert others == [first] * 2 and first["recipe"] == whole


@pytest.mark.parametrize("env", names_in(PRESETS))
def test_a_task_is_the_same_under_every_profile_and_a_preset_keeps_its_method(env):
    def task(resolved):
        turn, context = resolved.turn, resolved.context
        actions = max(each.max_actions for each in resolved.envs.values())
        turns = resolved.val.max_turns or turn.max_turns  # A recipe may train on shorter episodes.
        limits = min(actions, turns * turn.max_actions), context.max_observation_tokens
        penalties = turn.format_penalty, turn.length_penalty, turn.unfinished_penalty
        return resolved.envs, resolved.curriculum, resolved.val_stream.tags, penalties, limits

    same = method if isinstance(read_task(env).get("recipe"), str) else task
    first, *others = map(same, under_each_profile(f"env={env}", "model.name=org/model"))
    assert others == [first] * 2


def test_the_model_chooses_the_default_recipe_and_only_random_weights_lose_the_rules():
    assert [each.recipe for each in under_each_profile()] == [
        "starpo_s",
        "listed_moves",
        "grid_ppo",
    ]
    assert settings("model.name=micro", "profile=gpu").recipe == "grid_ppo"
    assert settings("env=tictactoe", gpu=True).envs["tictactoe"].instructions == ""
    for pretrained in (
        settings("env=tictactoe", "model.name=org/model"),
        play_settings("tictactoe"),
    ):
        assert pretrained.envs["tictactoe"].instructions is None


def test_the_terminals_recipe_for_generated_tasks_is_not_the_default_for_other_tasks():
    assert settings("env=terminal").recipe == "warm_terminal"
    for tasks in ("options.tasks=mine", "envs.terminal.options.tasks=mine"):
        resolved = settings("env=terminal", tasks)
        assert resolved.turn.max_turns == 30 and resolved.context.show_tools
        assert not resolved.warm_start.source


def test_a_recipe_of_ones_own(tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("defaults: [listed_moves]\ncontext.think: true")
    resolved = settings(f"recipe={mine}+grpo", gpu=True)
    assert (resolved.advantage.estimator, resolved.loss.entropy) == ("grpo", 0.08)
    assert resolved.context.think and not resolved.context.restrict_actions
    assert play_settings("sokoban", recipe=mine).context == resolved.context
    mine.write_text("defaults: [sokoban]")
    with pytest.raises(UsageError, match="cannot set envs"):
        settings(f"recipe={mine}")


def test_an_add_on_needs_a_recipe_and_a_recipe_takes_no_profiles(tmp_path):
    with pytest.raises(UsageError, match=r"--recipe starpo_s\+grpo"):
        settings("recipe=grpo")
    (mine := tmp_path / "mine.yaml").write_text("profiles: {tiny: {steps: 3}}")
    with pytest.raises(UsageError, match="takes no profiles"):
        settings(f"recipe={mine}")


def test_a_file_finds_the_recipe_beside_it(tmp_path):
    (tmp_path / "mine.YAML").write_text("steps: 3")
    (config := tmp_path / "run.yaml").write_text("env: sokoban\nrecipe: small_ppo+mine.YAML")
    assert resolve(config, {}, bool).steps == 3


def test_a_file_that_includes_a_task_gets_its_recipe_and_its_own_sections(tmp_path):
    config = tmp_path / "mine.yaml"
    config.write_text("defaults: [textworld_ppo]\nprofiles: {laptop: {steps: 7}}")
    laptop, gpu = (resolve(config, {}, lambda has=has: has) for has in (False, True))
    assert (laptop.steps, gpu.steps, gpu.advantage.estimator) == (7, 48, "turn_gae")
    assert gpu.turn.max_turns == 5  # The recipe wins over the task that the file includes.
    config.write_text("defaults: [sokoban, recipes/torl]")
    with pytest.raises(UsageError, match="recipe: NAME"):
        resolve(config, {}, bool)


def test_later_layers_win(tmp_path):
    config = tmp_path / "mine.yaml"
    config.write_text("steps: 7\nturn.max_turns: 2\nseed: 1\ncritic: {lr: '${actor.lr}'}")
    resolved = settings("seed=2", "actor.lr=0.5", config=config)
    assert (resolved.steps, resolved.seed, resolved.critic.lr) == (7, 2, 0.5)
    assert (resolved.turn.max_turns, resolved.turn.max_actions) == (2, 1)


def test_a_saved_configuration_resolves_to_itself_on_another_machine(tmp_path):
    original = settings("envs.sokoban.options.size=[7,8]", "context.history_window=null")
    config = tmp_path / "config.yaml"
    config.write_text(dump(original.model_dump(mode="json")))
    assert resolve(config, {}, lambda: True) == original


def test_a_gymnasium_id_needs_no_preset():
    resolved = settings("env=my_module:mine/Maze-v2")
    assert {tag: env.id for tag, env in resolved.envs.items()} == {"Maze": "my_module:mine/Maze-v2"}


def test_validation_plays_the_training_tags_unless_told_otherwise():
    two = ("envs.other.id=x", "train.tags=[other]")
    assert settings(*two).val_stream.tags == ("other",)
    assert settings(*two, "val.tags=[sokoban]").val_stream.tags == ("sokoban",)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("env=sokobam", "Unknown task 'sokobam'. Did you mean 'sokoban'"),
        ("recipe=small_ppo+grop", "Unknown recipe 'grop'. Did you mean 'grpo'"),
        ("recipe=no.yaml", "Cannot read no.yaml"),
        ("env=null", "--env"),
        ("env=agent turn.min_turns=1", "turn.min_turns cannot be set"),
        ("profile=cloud", "one of gpu, laptop, tiny"),
        ("actor.lrr=1", "Unknown setting 'actor.lrr'. Did you mean 'actor.lr'"),
        ("acter.lr=1", "Did you mean 'actor.lr'"),
        ("max_turns=1", "Did you mean 'turn.max_turns'"),
        ("envs.sokoban.max_action=1", "Did you mean 'envs.sokoban.max_actions'"),
        ("actor.lr=fast", "actor.lr='fast'"),
        ("actor.lr=.nan", "finite"),
        ("model=tiny", "model='tiny'"),
        ("format_version=3", "format_version"),
        ("advantage.estimator=grpo train.group_size=1", "GRPO .* train.group_size"),
        ("train.group_size=1 filter.ratio=0.5", "filter.ratio=1"),
        ("filter.ratio=0.01", "keeps none"),
        ("context.think=true context.restrict_actions=true", "restrict_actions"),
        ("reward.placement=per_turn reward.normalization=mean", "identity"),
        ("actor.frozen_layers=2 actor.freeze_embeddings=false", "freeze_embeddings"),
        ("val.tags=[maze]", "val: tags names 'maze'"),
        (
            "train.first_seed=0 train.groups=10 steps=50 val.first_seed=450",
            "0 to 499, which overlap",
        ),
    ],
)
def test_mistakes_name_their_cause(overrides, cause):
    with pytest.raises(UsageError, match=cause):
        settings(*overrides.split())


@pytest.mark.parametrize(
    ("given", "key", "value"),
    [
        ("env=calculator profile=gpu sampler.staleness=1", "update.offload", None),
        ("env=calculator profile=gpu train.group_size=1", "aspo.enabled", False),
        ("advantage.estimator=grpo", "train.group_size", 4),
        ("advantage.estimator=mine.py:estimate", "train.group_size", 4),
        ("advantage.estimator=reinforce_pp", "train.group_size", 1),
        ("filter.ratio=0.5", "train.group_size", 4),
        ("context.think=true", "context.restrict_actions", False),
        ("context.dialect=answer", "context.restrict_actions", False),
        ("profile=gpu context.restrict_actions=true", "context.dialect", "bare"),
        ("reward.normalization=mean", "reward.placement", "last_token"),
        ("recipe=listed_moves train.group_size=1", "filter.ratio", 1),
        ("recipe=listed_moves train.groups=1", "filter.ratio", 1),
        ("recipe=listed_moves train.groups=2", "filter.ratio", 0.5),
    ],
)
def test_a_presets_choice_gives_way_to_the_users(given, key, value):
    resolved = flatten(settings(*given.split()).model_dump())
    assert resolved[key] == value
    asked = flatten(parse_overrides(given.split()))
    assert {name: resolved[name] for name in asked} == asked


@pytest.mark.parametrize("profile", ["gpu", "laptop", "tiny"])
def test_every_profile_keeps_a_checkpoint_to_fall_back_on(profile):
    assert settings(f"profile={profile}").checkpoints.keep == 2


@pytest.mark.parametrize(
    ("given", "warning"),
    [
        ("imitation.replay=50", "imitation.replay has no effect without imitation.weight."),
        (
            "imitation.weight=1 imitation.alone=true kl.loss_coef=1",
            "kl.loss_coef has no effect with imitation.alone.",
        ),
        ("imitation.weight=0", None),
        (
            "loss.policy=cispo loss.clip_low=0.1",
            "loss.clip_low has no effect with loss.policy=cispo.",
        ),
        ("filter.count=2", "filter.count has no effect with filter.rank=std."),
        ("filter.rank=mine.py:rank filter.count=2 train.group_size=4", None),
    ],
)
def test_a_setting_without_effect_gets_a_warning(caplog, given, warning):
    resolve(None, parse_overrides(["env=sokoban", *given.split()]), lambda: False)
    assert caplog.messages == ([warning] if warning else [])


@pytest.mark.parametrize("recipe", sorted(set(names_in(RECIPES)) - set(ADD_ONS)))
def test_only_published_recipes_end_an_episode_that_outgrows_its_context(recipe):
    is_published = recipe in {*PUBLISHED, "starpo", "meow_generated"}
    overflow = settings(f"recipe={recipe}", "steps=1", gpu=True).context.overflow
    assert overflow == ("end" if is_published else "drop")


@pytest.mark.parametrize("env", ["gymnasium:Own-v0", "ragenv/Terminal-v0", "babyai", "textarena"])
def test_on_a_gpu_other_tasks_than_ragens_drop_turns_unless_starpo_s_is_named(env):
    assert settings(f"env={env}", gpu=True).context.overflow == "drop"
    assert settings(f"env={env}", "recipe=starpo_s", gpu=True).context.overflow == "end"


@pytest.mark.parametrize("env", ["sokoban", "frozen_lake", "bandit", "countdown", "LargerSokoban"])
def test_on_a_gpu_ragens_tasks_keep_its_recipe(env):
    assert settings(f"env={env}", gpu=True).recipe == "starpo_s"


def test_another_trainers_run_ends_such_an_episode_too(tmp_path):
    (config := tmp_path / "verl.yaml").write_text("data: {train_batch_size: 4}")
    assert settings("env=calculator", config=config).context.overflow == "end"
    assert (
        settings("env=calculator", "context.overflow=mask", config=config).context.overflow
        == "mask"
    )
    assert settings("env=calculator", "data.train_batch_size=4").context.overflow == "drop"
