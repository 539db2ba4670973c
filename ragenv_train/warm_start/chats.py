"""Reads a warm start's plain chats with their images, and tells which pose a held-out task."""

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing, suppress

from ragenv.chat.message import Call, Message
from ragenv.envs.tool_env import ToolEnv
from ragenv.errors import UsageError
from ragenv.images import with_image_names
from ragenv.rollout.pool import EnvPool
from ragenv.splits import Split, later_splits
from ragenv.tasks.chats import CHAT_COLUMNS, SYSTEM_COLUMNS
from ragenv.tasks.image_columns import image_columns
from ragenv.tasks.image_files import ImageReader
from ragenv.tasks.image_marks import RowImages, content_of
from ragenv.tasks.tables import TableRow
from ragenv.tasks.task_sets import Listed
from ragenv_train.play.environments import Environments


class ChatReader:
    """Images are found as in a dataset of tasks, also in the run's `options.image_folder`."""

    def __init__(self, envs: Environments, rows: Sequence[TableRow]) -> None:
        self._envs = envs
        folders = (env.options.get("image_folder") for env in envs.settings.envs.values())
        self._reader = ImageReader(next(filter(None, folders), None))
        names = list(dict.fromkeys(name for row in rows for name in row.values))
        self._columns, in_doubt = image_columns(rows, names, self._reader)
        if in_doubt:
            raise UsageError(
                f"{rows[0].place}: there are images in {', '.join(in_doubt)}. Keep those that the "
                "chats show in one column, named images, and remove any other."
            )

    def read(self, row: TableRow) -> tuple[list[Message], bool]:
        """The row's chat, and whether it poses a held-out task."""
        if (messages := row.find(*CHAT_COLUMNS)) is None:
            raise row.missing("messages")
        images = RowImages(row, self._columns, self._reader)
        marked = images.in_chat(messages)
        if (system := row.find(*SYSTEM_COLUMNS)) and marked[0].role != "system":
            marked.insert(0, Message.of("system", str(system)))
        chat = [
            Message(each.role, (*content_of(each.text, images.files), *map(Call, each.calls)))
            for each in marked
        ]
        opening = itertools.takewhile(lambda message: message.role != "assistant", chat)
        # A task's whole question has the marks of its images, and its bare question has none.
        texts = [*chat, *marked] if images.files else chat
        said = "\n".join(message.text for message in texts if message.role in ("system", "user"))
        return chat, self._is_held_out("\n".join(map(as_observation, opening)), said, images.files)

    def _is_held_out(self, start: str, said: str, files: Collection[str]) -> bool:
        """A dataset's task is known by an image that no training task has, or else by its question."""
        if files and self._held_out_files:
            if not (shared := self._held_out_files.intersection(files)):
                said = ""  # The same question about another image is another task.
            elif not shared <= self._training_files:
                return True
        return self._envs.held_out.is_in_chat(start, said)

    @functools.cached_property
    def _held_out_files(self) -> set[str]:
        return self._files_of(later_splits("train"))

    @functools.cached_property
    def _training_files(self) -> set[str]:
        return self._files_of(["train"])

    def _files_of(self, splits: Iterable[Split]) -> set[str]:
        """The ids of the images that the datasets' tasks in those splits show."""
        files: set[str] = set()
        datasets = [it for it in self._envs.settings.envs.items() if it[1].options.get("dataset")]
        for (tag, settings), split in itertools.product(datasets, splits):
            with (
                suppress(UsageError),  # It has no task in this split.
                closing(EnvPool(tag, settings, split)) as pool,
                pool.borrow() as env,
            ):
                if isinstance(env, ToolEnv) and isinstance(env.tasks, Listed):
                    files.update(id for task in env.tasks.tasks for id in task.images)
        return files


def as_observation(message: Message) -> str:
    """The message as `Game.observation` would have it."""
    return (
        with_image_names(message.text.strip(), message.images) if message.images else message.text
    )
