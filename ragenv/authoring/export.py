"""Writes an environment's tasks, and its oracle's play, as files that other trainers read too."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ragenv.chat.format import keeping_images
from ragenv.chat.message import Message
from ragenv.chat.openai import as_openai
from ragenv.config import StreamSettings
from ragenv.config.play import PlaySettings
from ragenv.console.progress import counting, progress
from ragenv.envs.countdown import CountdownEnv
from ragenv.envs.sokoban.env import SokobanEnv
from ragenv.envs.textworld.env import TextWorldEnv
from ragenv.envs.textworld.games import SPLIT_FILES
from ragenv.envs.tool_env import ToolEnv
from ragenv.errors import Outage, UsageError
from ragenv.files.text import write_text
from ragenv.images import file_as_data_url
from ragenv.rollout import Ending, EnvStateManager
from ragenv.rollout.conversation import Conversation, Kept
from ragenv.rollout.instance import Instance
from ragenv.rollout.loop import play_all
from ragenv.rollout.scripts import TextPlayer, oracle
from ragenv.runtime.threads import run_async
from ragenv.splits import Split
from ragenv.tasks.image_files import ImageFile
from ragenv.tasks.image_marks import PLACEHOLDER, replace_marks
from ragenv.tasks.parquet import as_json_text, write_parquet

FORMAT_VERSION = 1
DEMONSTRATIONS = "demonstrations.jsonl"

_END_OF_COMMAND = "<|im_end|>"
_EPISODES_AT_ONCE = 64

_Json = dict[str, Any]


def export(
    settings: PlaySettings,
    folder: Path,
    sizes: Mapping[Split, int],
    file_format: str | None,
    demonstrations: bool,
    first_seed: int = 0,
) -> Iterator[tuple[Path, int]]:
    """Each file as it is written, with its number of records. No task is written twice."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is in use. Choose another folder with --out.")
    try:
        yield from _write_files(settings, folder, sizes, file_format, demonstrations, first_seed)
    except (Exception, KeyboardInterrupt):
        # The folder was empty, and a part of the files would be in the way of the next try.
        for path in list(folder.glob("*")):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        raise


def _write_files(
    settings: PlaySettings,
    folder: Path,
    sizes: Mapping[Split, int],
    file_format: str | None,
    demonstrations: bool,
    first_seed: int,
) -> Iterator[tuple[Path, int]]:
    tag = settings.only_tag()
    for split, size in sizes.items():
        if not size:
            continue
        stream = StreamSettings.parse({"groups": size, "group_size": 1, "first_seed": first_seed})
        with progress(f"Preparing the {split} tasks"):
            manager = EnvStateManager(settings.envs, stream, settings.turn, split=split, fixed=True)
        with manager:
            seeds = [seed for _, seed in manager.tasks(0)]
            with progress(f"Writing the {split} tasks"), manager.pools[tag].borrow() as env:
                path = _write_tasks(env, seeds, split, folder, file_format)
                env.end_episode()
            if path:
                yield path, len(seeds)
            elif not demonstrations:
                raise UsageError(f"{tag} has no file format for tasks. Try --demonstrations.")
            if demonstrations and split == "train":
                chats = list(_demonstrations(manager.instances(0), settings))
                if not chats:
                    raise UsageError(f"The oracle of {tag} won no episode within its limits.")
                yield _write_jsonl(folder / DEMONSTRATIONS, chats), len(chats)


def _write_tasks(
    env: object, seeds: list[int], split: Split, folder: Path, file_format: str | None
) -> Path | None:
    if isinstance(env, ToolEnv | CountdownEnv):
        rows = [_problem_row(env, seed, split, index) for index, seed in enumerate(seeds)]
        if any(row.get("images") for row in rows):
            stored = _as_data_url if file_format == "jsonl" else lambda file: {"bytes": file.read()}
            rows = [row | {"images": list(map(stored, row.get("images", ())))} for row in rows]
        if file_format == "jsonl":
            return _write_jsonl(folder / f"{split}.jsonl", rows)
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{split}.parquet"
        write_parquet(path, rows)
        return path
    if isinstance(env, TextWorldEnv) and file_format != "parquet":
        games = (_game_row(env, seed, folder / "instances") for seed in seeds)
        return _write_jsonl(folder / f"{SPLIT_FILES[split]}.jsonl", games)
    if file_format is not None:
        raise UsageError(f"This environment's tasks cannot be written as {file_format}.")
    if not isinstance(env, SokobanEnv):
        return None
    levels = []
    for seed in seeds:
        _, info = env.reset(seed=seed)
        levels.append("\n".join([f"; {info['task_id']}", *env.board.rows()]))
    return _write_text(folder / f"{split}.txt", "\n\n".join(levels) + "\n")


def _problem_row(env: ToolEnv | CountdownEnv, seed: int, split: Split, index: int) -> _Json:
    env.reset(seed=seed)
    if isinstance(env, CountdownEnv):
        return {"nums": list(env.task.numbers), "target": env.task.target}
    task = env.task
    extra = {**task.extra_info, "split": split, "index": index}
    if not task.is_chat:  # The prompt adds instructions, which are no part of the task's id.
        extra.setdefault("question", replace_marks(task.question, task.images, PLACEHOLDER))
    if task.solution is not None:
        extra["solution"] = task.solution
    if task.scenario:
        extra["scenario"] = task.scenario
    if task.tests and task.tests.cases:
        inputs, outputs = zip(*task.tests.cases, strict=True)
        extra["inputs_outputs"] = json.dumps({"inputs": inputs, "outputs": outputs})
    elif task.tests:
        extra["test_cases"] = list(task.tests.asserts)
        extra |= {"entry_point": task.tests.entry_point, "setup": task.tests.setup}
    truth = list(task.accepted) if task.other_answers else task.answer or ""
    question = [{"role": "user", "content": f"{env.instructions}\n{task.question}"}]
    prompt = task.opening(env.instructions) or question
    return {
        "data_source": task.data_source,
        "agent_name": "tool_agent",
        "prompt": [
            {**message, "content": replace_marks(message["content"], task.images, PLACEHOLDER)}
            for message in prompt
        ],
        **({"images": task.image_files} if task.images else {}),
        "ability": "code" if task.tests else "math",
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": extra,
    }


def _as_data_url(file: ImageFile) -> str:
    return file_as_data_url(file.read(), file.kind)


def _game_row(env: TextWorldEnv, seed: int, instances: Path) -> _Json:
    observation, _ = env.reset(seed=seed)
    instances.mkdir(parents=True, exist_ok=True)
    for file in (env.task.path, env.task.path.with_suffix(".json")):
        if file.exists():
            shutil.copyfile(file, instances / file.name)
    prefix, _, instance = env.task.path.stem.rpartition("_")
    if not instance.isdigit():
        raise UsageError(f"{env.task.path} is not named PREFIX_ID.z8.")
    return {
        "prompt": f"{env.instructions}\n{observation}",
        "response": "".join(command + _END_OF_COMMAND for command in env.solve() or ()),
        "task_prefix": prefix,
        "instance_id": int(instance),
    }


def _demonstrations(instances: list[Instance], settings: PlaySettings) -> Iterator[_Json]:
    """Whole chats for any trainer, with what ragenv needs to play them again in its own tokens."""
    actions = defaultdict[Instance, list[str]](list)
    conversations: dict[Instance, Conversation] = {}  # They are whole, whatever a prompt keeps.

    async def script(instance: Instance, seed: int) -> Sequence[str]:
        if instance not in conversations:
            model = player.model_for(instance)
            conversations[instance] = Conversation(instance.game, instance.turns, model)
        conversations[instance].observe()
        actions[instance] += (chosen := await oracle(instance, seed))
        return chosen

    player = TextPlayer(script, settings.context)
    starts = range(0, len(instances), _EPISODES_AT_ONCE)
    for start in counting("The oracle plays", starts, "batches of episodes"):
        batch = instances[start : start + _EPISODES_AT_ONCE]
        episodes = run_async(play_all(batch, player))
        for instance, episode in zip(batch, episodes, strict=True):
            if episode.ending is Ending.ERROR:
                raise Outage(episode.error)
            if episode.success:
                yield {
                    "format_version": FORMAT_VERSION,
                    "messages": as_openai(_whole_chat(conversations.pop(instance))),
                    "tag": episode.tag,
                    "env_seed": episode.env_seed,
                    "task_id": episode.task_id,
                    "actions": actions.pop(instance),
                }


def _whole_chat(conversation: Conversation) -> Sequence[Message]:
    chat_format = conversation.model.format
    messages = [*conversation.messages(Kept()), conversation.reply(-1)]
    said = keeping_images(chat_format.laid_out, messages)
    return chat_format.with_system(said, conversation.game.tools)


def _write_jsonl(path: Path, records: Iterable[_Json]) -> Path:
    return _write_text(path, "".join(as_json_text(record) + "\n" for record in records))


def _write_text(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, text)
    return path
