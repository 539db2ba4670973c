import json
from pathlib import Path

import pytest

from ragenv import UsageError
from ragenv.cli import main as ragenv
from ragenv.config.loader import flatten, parse_overrides
from ragenv.rollout import read_episodes
from ragenv_train.cli import main
from ragenv_train.config.resolve import resolve
from tests.runs import metrics

HERE = Path(__file__).parent
VERL_TOOL = """
reward_model.reward_manager=torl algorithm.adv_estimator=grpo data.train_batch_size=2
actor_rollout_ref.rollout.n=2 actor_rollout_ref.actor.ppo_mini_batch_size=1
""" + "".join(
    f" +actor_rollout_ref.agent.{setting}"
    for setting in """
enable_agent=True max_turns=1 min_turns=1 max_start_length=900 max_prompt_length=900 max_response_length=200
max_action_length=8 max_obs_length=32 truncate_obs_side=left truncate_response_side=left rolling_with_prompt=True
call_tool_first=False action_stop_tokens=stops.txt additional_eos_token_ids=5,6 mask_observations=True
force_finish_for_last_turn=True enable_mtrl=False mtrl_sep=null turn_end_token=END num_gpus=1 agent_records_dir=x
""".split()  # noqa: SIM905
)
RECIPE = """
data.train_files=sums/train.parquet data.val_files=[sums/val.parquet,sums/test.parquet] data.return_raw_chat=True
data.train_batch_size=2 data.max_prompt_length=1024 data.max_response_length=8 actor_rollout_ref.rollout.n=2
actor_rollout_ref.rollout.multi_turn.enable=True actor_rollout_ref.rollout.multi_turn.max_assistant_turns=6
actor_rollout_ref.rollout.multi_turn.tool_config_path=tools.yaml algorithm.aspo.enabled=True algorithm.aspo.delta=-2.5
algorithm.aspo.code_detection.html_code_tags=False custom_reward_function.path=reward.py custom_reward_function.name=score
trainer.critic_warmup=1 actor_rollout_ref.actor.clip_ratio_c=10 algorithm.adv_estimator=gae
"""
MEOW = """
env_name=textworld task_prefix=w2-o3-q4 instance_id_start=1 instance_id_end=2 reward_method=single
hf_data_repo= local_instances_dir=no/such base_model=Qwen/Qwen2.5-1.5B-Instruct hf_actor_repo_id= is_multiturn=True
is_async=False max_iter=2 rollout_temp=0.7 val_rollout_temp=0.4 max_prompt_length=3072 max_response_length=3072
adv_estimator=gae gamma=1.0 use_kl_loss=False use_kl_in_reward=True kl_coef=0.01 clip_ratio=0.2 train_batch_size=2
ppo_mini_batch_size=2 actor_lr=1e-6 critic_lr=1e-5 num_epochs=40 nnodes=1 save_freq=40 test_freq=5 reward_type=verified
resume_wandb_logs=True options.instance_ids.val=[3,4] options.instance_ids.test=[5,5]
"""


def resolved(*overrides, config=None):
    return flatten(
        resolve(config and HERE / config, parse_overrides(overrides), lambda: True).model_dump()
    )


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("stops.txt").write_text("```output,</python>\n")
    Path("tools.yaml").write_text("tools: [{class_name: recipe.calculator.CalculatorTool}]")
    Path("reward.py").write_text(
        "def score(solution_str, **_): return {'score': len(solution_str) % 2}"
    )
    Path("rows.jsonl").write_text(
        "".join(json.dumps({"question": f"Q{n}", "answer": "#### 1"}) + "\n" for n in range(40))
    )
    assert (
        ragenv(["data", "calculator", "--out", "sums", "--train", "4", "--val", "1", "--test", "1"])
        == 0
    )


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        ("task.yaml", "", {
            "env": None, "train.first_seed": 20000, "val.groups": 4, "val.n_groups": (2, 2),
            "context.max_reply_tokens": 8, "train.temperature": 0.9, "kl.reward_coef": 0, "kl.loss_coef": 0,
            "critic.betas": (0.7, 0.99), "critic.model": None, "filter.rank": "max_mean", "wandb.project": None,
            "envs.SimpleSokoban.options.size": [6, 7], "envs.OtherSymbols.options.symbols": "W.GCBA@",
            "checkpoints.every": None, "turn.length_penalty": -0.2, "context.history_window": None,
        }),
        (None, VERL_TOOL, {
            "env": "math", "turn.max_turns": 2, "context.max_tokens": 1100, "context.max_episode_tokens": 200,
            "context.max_reply_tokens": 8, "context.observation_keep": "end", "context.end_ids": (5, 6),
            "context.stop_strings": ("```output", "</python>"), "context.turn_end": None,
            "update.mini_batch_episodes": 2, "context.overflow": "roll_after_prompt", "filter.ratio": 1,
        }),
        (None, RECIPE, {
            "env": "calculator", "aspo.marks": ("call", "fence"), "aspo.delta": -2.5, "turn.max_turns": 6,
            "envs.calculator.options.reward_function": "reward.py:score", "update.critic_warmup": 1,
        }),
        (None, MEOW, {
            "env": "textworld", "kl.reward_coef": 0.01, "train.group_size": 1, "epochs": 40, "loss.clip_high": 0.2,
            "model.name": "Qwen/Qwen2.5-1.5B-Instruct", "envs.textworld.options.instance_ids.train": [1, 2],
        }),
        ("cosmos.toml", "", {
            "env": "gsm8k", "advantage.estimator": "grpo", "envs.gsm8k.options.tools": ["calc_gsm8k_reward"],
            "train.group_size": 2, "context.prompt_ending": "header", "envs.gsm8k.options.dataset.test": None,
        }),
    ],
    ids=["RAGEN", "verl-tool", "calculator recipe", "meow-tea-taro", "cosmos-rl"],
)  # fmt: skip
def test_it_is_translated_and_trains(files, config, overrides, expected):
    found = resolved(*overrides.split(), config=config)
    assert {key: found[key] for key in expected} == expected
    given = ["--config", str(HERE / config)] if config else []
    given += ["--model", "tiny", "--steps", "2", "--out", "run", *overrides.split()]
    assert main([*given, *["val.groups=2"] * (config != "task.yaml")]) == 0
    assert [line["learner/trained_tokens"] > 0 for line in metrics(Path("run"))[1:]] == [True, True]


def test_an_override_reaches_what_refers_to_it_and_ours_and_theirs_mix(caplog):
    given = [
        "model_path=mine",
        "algorithm.bi_level_gae=True",
        "actor_rollout_ref.actor.use_kl_loss=True",
    ]
    found = resolved(
        *given, "lora.rank=8", "critic.lr=0.5", "ppo_mini_batch_size=2", config="task.yaml"
    )
    keys = (
        "model.name",
        "advantage.estimator",
        "kl.loss_coef",
        "lora.rank",
        "critic.lr",
        "update.mini_batch_episodes",
    )
    assert [found[key] for key in keys] == ["mine", "bi_level_gae", 0.003, 8, 0.5, 2]
    assert "passes are sized by update.micro_batch_tokens: " in caplog.text
    assert "has no effect" not in caplog.text  # That warning is for native keys.


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        ("env=textworld kl_coef=0.05", "kl.reward_coef", 0.05),
        ("env=textworld use_kl_in_reward=True", "kl.reward_coef", 0.01),
        ("env=textworld trainer.total_training_steps=5", "epochs", None),
        ("env=math data.train_batch_size=32", "train.group_size", 16),
        (
            "env=math actor_rollout_ref.actor.ppo_mini_batch_size=8",
            "update.mini_batch_episodes",
            128,
        ),
        ("env=sokoban ppo_mini_batch_size=8", "update.mini_batch_episodes", 8),
        ("env=sokoban lora.enabled=True", "lora.rank", 64),
        (
            "env=sokoban algorithm.adv_estimator=grpo agent_proxy.reward_normalization.method=mean",
            "advantage.divide_by_std",
            False,
        ),
        ("env_name=textworld base_model=base hf_actor_repo_id=me/sft", "critic.model", "base"),
    ],
)
def test_their_keys_adjust_a_preset(overrides, key, value):
    assert resolved(*overrides.split())[key] == value


@pytest.mark.parametrize(
    ("actor_repo", "critic_repo", "actor", "critic"),
    [
        ("", "", "org/base", "org/base"),
        ("me/sft", "", "me/sft", "org/base"),
        ("", "me/value", "org/base", "me/value"),
        ("me/both", "me/both", "me/both", "me/both"),
    ],
)
def test_meow_tea_taros_download_folders_name_no_model(actor_repo, critic_repo, actor, critic):
    found = resolved(
        "env_name=textworld",
        "base_model=org/base",
        "actor_model_path=local/actor",
        "critic_model_path=local/critic",
        f"hf_actor_repo_id={actor_repo}",
        f"hf_critic_repo_id={critic_repo}",
    )
    assert (found["model.name"], found["critic.model"] or found["model.name"]) == (actor, critic)


def test_ragens_alfworld_tags_keep_their_reward_and_their_rooms():
    found = resolved("es_manager.val.env_configs.tags=[House,NewHouse]", config="task.yaml")
    assert (found["envs.House.id"], found["envs.House.max_actions"]) == ("ragenv/ALFWorld-v0", 50)
    for tag, expected in {"House": [10, "seen"], "NewHouse": [2, "unseen"]}.items():
        assert [
            found[f"envs.{tag}.options.{key}"] for key in ("win_reward", "val_rooms")
        ] == expected


@pytest.mark.parametrize("task", ["env_name=alfworld", "env=alfworld_free_text"])
def test_meow_tea_taros_alfworld_plays_its_local_games_or_else_the_download(tmp_path, caplog, task):
    def options(*more):
        keys = "task_prefix=text_based instance_id_end=3553 reward_method=dense max_iter=30"
        found = resolved(task, *keys.split(), "hf_data_repo=a/b", "hf_instances_dir=games", *more)
        assert (found["recipe"], found["envs.alfworld.max_actions"]) == ("meow_ppo", 30)
        return {key.split(".")[-1]: value for key, value in found.items() if ".options." in key}

    usual = {"admissible": False, "max_steps": None}
    assert options() == usual and "hf_data_repo" in caplog.text
    local = options(f"local_instances_dir={tmp_path}", "hf_train_data_dir=lists")
    assert local == usual | {"games": str(tmp_path), "lists": "hf://a/b/lists"}


def test_overrides_beat_our_keys_in_the_file_only_where_they_change_something(tmp_path):
    config = tmp_path / "mixed.yaml"
    config.write_text(
        "data: {train_batch_size: 2}\ntrain: {groups: 6, group_size: 4}\nenvs: {a: {id: x}}"
    )
    assert resolved(config=config)["train.groups"] == 6
    found = resolved("data.train_batch_size=8", config=config)
    assert (found["train.groups"], found["train.group_size"]) == (8, 4)


def test_their_name_for_the_model_chooses_the_profile():
    assert resolved("model_path=tiny", config="task.yaml")["profile"] == "tiny"
    assert resolved("model_path=tiny", "model.name=big", config="task.yaml")["profile"] == "gpu"


def test_native_keys_are_not_translated_even_if_they_look_foreign(caplog):
    native = {"custom.micro_batch_size": 2, "envs.sokoban.options.micro_batch_size": 3}
    found = resolved("env=sokoban", "actor_lr=0.5", *(f"{k}={v}" for k, v in native.items()))
    assert {key: found[key] for key in native} == native and found["actor.lr"] == 0.5
    assert not caplog.messages


def test_a_key_whose_switch_is_off_is_listed(caplog):
    assert resolved("env=sokoban", "actor_rollout_ref.actor.kl_loss_coef=0.1")["kl.loss_coef"] == 0
    assert "is off or not given: actor_rollout_ref.actor.kl_loss_coef" in caplog.text


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("agent_proxy.max_turns=3", "Did you mean 'agent_proxy.max_turn'"),
        ("es_manager.val.env_configs.tags=[WebShop,Pictures]", "no environment of type webshop"),
        ("es_manager.val.env_configs.tags=[OwnHouse,House]", "reads no config_file"),
        ("critic.ppo_mini_batch_size=7", "shares the actor's"),
        ("algorithm.kl_penalty=full", "ragenv supports kl, mse"),
    ],
)
def test_what_cannot_be_honoured_is_refused(override, cause):
    with pytest.raises(UsageError, match=cause):
        resolved(override, config="task.yaml")


def test_ragen_s_render_mode_shows_images():
    settings = resolved("es_manager.val.env_configs.tags=[Pictures,FrozenLake]", config="task.yaml")
    assert settings["envs.Pictures.options.observation"] == "image"
    assert settings["envs.FrozenLake.options.observation"] == "compact"


FILTER = "actor_rollout_ref.rollout.rollout_filter_"
DISTILL = "distillation.enabled=True distillation.teacher_models.teacher_model.model_path=org/big"
BUFFER = "reward_model.reward_kwargs.overlong_buffer_cfg"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("actor_rollout_ref.actor.policy_loss.loss_mode=gspo", {"loss.policy": "gspo"}),
        ("actor_rollout_ref.actor.policy_loss.loss_mode=cispo", {"loss.policy": "cispo"}),
        (
            f"{BUFFER}.enable=True {BUFFER}.len=64 {BUFFER}.penalty_factor=0.5",
            {"overlong.buffer": 64, "overlong.penalty": 0.5},
        ),
        (f"{BUFFER}.enable=False {BUFFER}.len=4096", {"overlong.buffer": 0}),
        (
            "algorithm.filter_groups={enable:True,metric:acc,max_num_gen_batches:4}",
            {"refill.rounds": 3, "refill.metric": "success"},
        ),
        (
            "algorithm.filter_groups={enable:False,metric:null,max_num_gen_batches:0}",
            {"refill.rounds": 0},
        ),
        (
            f"{FILTER}value=0.9 {FILTER}type=largest {FILTER}include_zero=False",
            {"filter.rank": "top_p", "filter.ratio": 0.9, "filter.keep_zero": False},
        ),
        (f"{FILTER}value=0.9 {FILTER}top_p_prob_mode=softmax", {"filter.rank": "top_p_softmax"}),
        (
            f"{FILTER}strategy=top_k_abs {FILTER}value=3 {FILTER}metric=entropy_variance",
            {"filter.rank": "top_count", "filter.count": 3, "filter.metric": "entropy_std"},
        ),
        (
            f"{FILTER}ratio=0.5 {FILTER}type=smallest",
            {"filter.rank": "top_share", "filter.ratio": 0.5, "filter.prefer": "low"},
        ),
        (
            f"{FILTER}type=std_rev {FILTER}empty_stop_steps=5",
            {"filter.rank": "std_rev", "filter.max_empty_steps": 5},
        ),
        (
            "actor_rollout_ref.actor.filter_loss_scaling=sqrt algorithm.soft_advantage_reweight=True",
            {"filter.scale_loss": "sqrt", "advantage.weigh_by_spread": True},
        ),
        (
            "algorithm.zero_task_advantage=True algorithm.adv_estimator=grpo",
            {"advantage.estimator": "none"},
        ),
        (
            f"{DISTILL} distillation.distillation_loss={{loss_mode:k1,use_task_rewards:False}} distillation.nnodes=1",
            {"distill.teacher": "org/big", "advantage.estimator": "none", "filter.ratio": 1},
        ),
    ],
)
def test_newer_methods_under_their_names(theirs, ours):
    found = resolved("env=sokoban", *(word.replace(":", ": ") for word in theirs.split()))
    assert {key: found[key] for key in ours} == ours


def test_a_distillation_loss_that_ragenv_lacks_is_refused():
    with pytest.raises(UsageError, match="supports only k1"):
        resolved(
            "env=sokoban",
            *DISTILL.split(),
            "distillation.distillation_loss.loss_mode=forward_kl_topk",
        )


@pytest.mark.parametrize("switch", ["distillation.enabled", f"{BUFFER}.enable"])
def test_a_switch_without_what_it_switches_on_is_refused(switch):
    with pytest.raises(UsageError, match="it needs"):
        resolved("env=sokoban", f"{switch}=True")


NEWER_RAGEN = """
defaults: [{here}/task]
collapse_detection: {{compute_freq: 5, num_samples: 64}}
agent_proxy: {{context_window_mode: limited_multi_turn, max_context_window: 2, batch_adjust_mode: copy}}
actor_rollout_ref: {{rollout: {{gradient_analysis_num_buckets: 6, rollout_filter_type: largest, rollout_filter_value: 1.0}}}}
trainer: {{local_log_dir: results, max_critic_ckpt_to_keep: 1, gradient_analysis_mode: false, gradient_analysis_every: 50}}
es_manager:
  train: {{env_groups: 3, env_configs: {{tags: [Boxes, Lake, Arms], n_groups: [1, 1, 1]}}}}
custom_envs:
  Boxes: {{env_type: sokoban, parallel_friendly: false, max_workers: 32, env_config: {{observation_format: grid_coord}}}}
  Lake: {{env_type: frozen_lake, env_config: {{observation_format: coord, success_rate: 1}}}}
  Arms: {{env_type: bandit, max_actions_per_traj: 1, env_config: {{split: test}}}}
"""


@pytest.fixture
def newer_ragen(tmp_path):
    (tmp_path / "newer.yaml").write_text(NEWER_RAGEN.format(here=HERE))
    return tmp_path / "newer.yaml"


def test_ragens_newer_keys_load_and_train(newer_ragen, tmp_path):
    given = ["--config", str(newer_ragen), "--model", "tiny", "--steps", "1", "saved_groups=3"]
    assert main([*given, "--out", str(tmp_path / "run"), "context.max_tokens=2000"]) == 0
    episodes = read_episodes(tmp_path / "run/episodes/train-000001.jsonl")
    shown = {episode.tag: episode.turns[0].observation for episode in episodes}
    assert "Walls: (0, 0), (0, 1)" in shown["Boxes"] and shown["Boxes"].endswith("\n######")
    assert shown["Lake"].startswith("Size: 4 rows") and "_" not in shown["Lake"]
    assert "Dragon" not in shown["Arms"]


def test_one_message_lists_all_that_is_unknown_or_lacking(newer_ragen):
    given = {
        "agent_proxy.one=1": "Unknown setting 'agent_proxy.one'",
        "trainer.two=2": "Unknown setting 'trainer.two'",
        "section={three: 3, four: 4}": "Unknown setting 'section.four'",
        "trainer.gradient_analysis_mode=True": "gradient_analysis_mode=True: ragenv supports only",
        "agent_proxy.context_window_mode=single_turn": "not as text in one message",
        "custom_envs.Lake.env_config={five: 5, six: 6}": "unknown key env_config.six",
        "custom_envs.Arms.env_type=chess": "no environment of type chess",
        "actor_rollout_ref.agent.action_stop_tokens=7": "is of the wrong type",
    }
    with pytest.raises(UsageError) as refusal:
        resolved(*given, config=newer_ragen)
    assert [line for line in given.values() if line not in str(refusal.value)] == []


def test_the_rest_of_cosmos_rls_and_meow_tea_taros_keys(caplog):
    resolved("train.train_policy.min_filter_prefix_tokens=1", config="cosmos.toml")
    assert "keeps its loss: train.train_policy.min_filter_prefix_tokens" in caplog.text
    found = resolved(
        *MEOW.split(), "rollout_mode=sync", "save_hf_repo_id=your-hf-repo-id", "rollout_n=8"
    )
    sizes = found["train.group_size"], found["update.mini_batch_episodes"]
    assert (found["checkpoints.repo"], sizes) == (None, (8, 16))
