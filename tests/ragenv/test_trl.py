"""Real TRL, on our Sokoban."""

import json
from importlib import resources

import pytest
import torch
import transformers
from datasets import Dataset

import ragenv
from ragenv import UsageError
from ragenv_train.models.tiny import tiny_model
from tests.pictures import noise
from tests.scripted import scripted_env
from tests.vision_models import save_vision_model


def test_the_adapter_ignores_actions_after_the_end(level):
    env = ragenv.trl_factory("ragenv/Sokoban-v0", **level)()
    assert "Actions: Up, Down, Left, Right." in env.reset(seed=0, prompt=[])
    results = [env.act(action) for action in ("Left", "Up", "Up", "Down")]
    assert env.get_reward() == pytest.approx(10.7) and "Take no more actions" in results[2]
    with pytest.raises(UsageError, match="a seed"):
        env.reset(prompt=[])


def test_not_playing_is_no_better_than_losing():
    env = ragenv.trl_factory("textarena/TicTacToe-v0")()
    env.reset(seed=0)
    assert env.get_reward() == -1.2  # A loss by two invalid moves, with their format penalties.
    with pytest.raises(UsageError, match="own trainer does self-play"):
        ragenv.trl_factory("tictactoe")()


def test_grpo_trains_two_steps(tmp_path, tokenizer, monkeypatch):
    """A random model calls no tool, so its first reply in each episode is replaced by a call."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    import trl

    tokenizer.chat_template = (resources.files(trl) / "chat_templates/qwen2_5.jinja").read_text()
    model = tiny_model(0, "micro")
    generate, moves = model.generate, ["Up", "Down", "Left", "Right"]

    def with_calls(input_ids, **options):
        if "<tool_response>" in tokenizer.decode(input_ids[0]):
            return generate(input_ids=input_ids, **options | {"max_new_tokens": 2})
        calls = [
            json.dumps({"name": "act", "arguments": {"action": moves[n % 4]}})
            for n in range(len(input_ids))
        ]
        texts = [
            f"<tool_call>\n{call}\n</tool_call>" * (n + 1) + "<|im_end|>"
            for n, call in enumerate(calls)
        ]
        replies = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        return torch.cat([input_ids, replies["input_ids"]], dim=1)

    model.generate = with_calls
    before = model.lm_head.weight.detach().clone()
    settings = trl.GRPOConfig(
        tmp_path, max_steps=2, per_device_train_batch_size=2, num_generations=2, max_completion_length=600,
        learning_rate=1e-3, use_cpu=True, bf16=False, report_to="none", save_strategy="no", logging_steps=1,
        gradient_checkpointing=False,
    )  # fmt: skip
    rows = Dataset.from_list(
        [{"prompt": [{"role": "user", "content": ""}], "seed": n} for n in range(2)]
    )
    trainer = trl.GRPOTrainer(
        model, args=settings, train_dataset=rows, processing_class=tokenizer,
        environment_factory=ragenv.trl_factory("ragenv/Sokoban-v0"),
    )  # fmt: skip
    trainer.train()
    logs = trainer.state.log_history[:2]
    assert [log["tools/call_frequency"] for log in logs] == [1.5, 1.5]
    assert all(log["reward"] != 0 and log["tools/failure_frequency"] == 0 for log in logs)
    assert not torch.equal(model.lm_head.weight, before)


def test_images_need_a_model_that_sees():
    with pytest.raises(UsageError, match="vision=True"):
        ragenv.trl_factory("sokoban", observation="image")().reset(seed=0)
    late = ["Text.", {"text": "", "image": noise(0).pixels}]
    env = ragenv.trl_factory(scripted_env().id, observations=late)()
    env.reset(seed=0)
    for step in (lambda: env.act("go"), env.get_reward):  # TRL hides the error of the first.
        with pytest.raises(UsageError, match="vision=True"):
            step()


def test_grpo_shows_a_vision_model_every_board(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    import trl

    class WithoutVideos(transformers.Qwen3VLProcessor):
        """Videos would need torchvision."""

        def __init__(self, image_processor, tokenizer, chat_template):
            self.image_token, self.video_token = "<|image_pad|>", "<|video_pad|>"
            self.vision_start_token, self.vision_end_token = "<|vision_start|>", "<|vision_end|>"
            self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
            transformers.ProcessorMixin.__init__(
                self, image_processor, tokenizer, chat_template=chat_template
            )

    folder = save_vision_model("qwen3_vl", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    template = (resources.files(trl) / "chat_templates/qwen3_vl.jinja").read_text()
    processor = WithoutVideos(
        transformers.Qwen2VLImageProcessorPil.from_pretrained(folder), tokenizer, template
    )
    boards = []

    def generate(input_ids, image_grid_thw, **options):
        boards.append(len(image_grid_thw))
        call = json.dumps({"name": "act", "arguments": {"action": "Up"}})
        text = "Done." if len(boards) > 1 else f"<tool_call>\n{call}\n</tool_call>"
        replies = tokenizer([f"{text}<|im_end|>"] * len(input_ids), return_tensors="pt")
        return torch.cat([input_ids, replies["input_ids"]], dim=1)

    model.generate = generate
    settings = trl.GRPOConfig(
        tmp_path, max_steps=1, per_device_train_batch_size=2, num_generations=2, max_completion_length=300,
        use_cpu=True, bf16=False, report_to="none", save_strategy="no", gradient_checkpointing=False,
    )  # fmt: skip
    model.register_forward_pre_hook(
        lambda _, given, named: boards.append(len(named["image_grid_thw"])), with_kwargs=True
    )
    trl.GRPOTrainer(
        model, args=settings, processing_class=processor,
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": ""}], "seed": 0}]),
        environment_factory=ragenv.trl_factory("sokoban", vision=True, observation="image"),
    ).train()  # fmt: skip
    assert boards == [2, 4, 4]  # For the two replies of two episodes, and then for the loss.
