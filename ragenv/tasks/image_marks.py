"""Where a row's images stand in its text, and what they add to its task's id.

While a row is read, its messages stay text. Each image is a mark in it, such as
`<image:1f3a9c0b7d2e4a65>`, which names the image's file by its id.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ragenv.chat.image_tokens import ROLES_WITH_IMAGES
from ragenv.chat.message import Content, Message
from ragenv.errors import UsageError
from ragenv.splits import in_split_of, task_id, text_id
from ragenv.tasks.chats import read_chat, skip_image
from ragenv.tasks.image_files import ImageFile, ImageReader, sources_in
from ragenv.tasks.tables import TableRow

PLACEHOLDER = "<image>"
"""Says where the next image goes, in the datasets of verl, EasyR1 and LLaVA."""

Images = Mapping[str, ImageFile]
"""The images that a task's marks name, by id."""

_MARK = re.compile(r"<image:([0-9a-f]{16})>")
_NAME_THE_COLUMN = "Name the images' column with options.columns.image, or set that to false."


class RowImages:
    """Puts the images of one row into its question or its chat.

    `columns` are those of its images. Without a `reader`, all images are left out.
    """

    def __init__(
        self, row: TableRow, columns: Sequence[str] = (), reader: ImageReader | None = None
    ) -> None:
        self._row, self._reader, self._has_column = row, reader, bool(columns)
        self._listed = reader.in_columns(row, columns) if reader else []
        self.files = {file.id: file for file in self._listed}
        """All the images that have been read."""

    def in_question(self, question: str) -> str:
        return self._filled([Message.of("user", question)])[0].text

    def in_chat(self, cell: Any) -> list[Message]:
        """A part of a message either has an image of its own, or takes one from the row's columns."""
        if (reader := self._reader) is None:
            return read_chat(cell, self._row, skip_image)
        taken: list[int] = []
        own: list[ImageFile] = []

        def mark_of(part: Mapping[str, Any]) -> str:
            if files := [reader.read(source, self._row) for source in sources_in(part)]:
                own.extend(files)
                return "".join(map(_mark, files))
            taken.append(part["index"] if isinstance(part.get("index"), int) else len(taken))
            return "".join(map(_mark, self._listed[taken[-1] :][:1]))

        chat = read_chat(cell, self._row, mark_of)
        self.files |= {file.id: file for file in own}
        if taken and set(taken) != set(range(len(self._listed))):
            raise self._mismatch(len(taken))
        if not taken and not (own and set(own).issuperset(self._listed)):
            chat = self._filled(chat)
        for message in chat if self.files else ():
            if message.role not in ROLES_WITH_IMAGES and files_in([message.text], self.files):
                raise UsageError(
                    f"{self._row.place}: a message in the role {message.role} has an image. Only "
                    "those of the user and of tools may."
                )
        return chat

    def _filled(self, chat: list[Message]) -> list[Message]:
        """Each placeholder takes the next image. With none, they open the user's first message."""
        if not self._has_column:
            return chat
        places = [n for n, message in enumerate(chat) if message.role in ROLES_WITH_IMAGES]
        count = sum(chat[n].text.count(PLACEHOLDER) for n in places)
        if count not in (0, len(self._listed)):
            raise self._mismatch(count)
        marks, texts = map(_mark, self._listed), {}
        if count:
            texts = {n: re.sub(PLACEHOLDER, lambda _: next(marks), chat[n].text) for n in places}
        elif self._listed:
            first = next(n for n in places if chat[n].role == "user")
            texts = {first: "".join(marks) + chat[first].text}
        return [
            Message.of(message.role, texts[n], message.calls) if n in texts else message
            for n, message in enumerate(chat)
        ]

    def _mismatch(self, places: int) -> UsageError:
        remedy = "Mark a place for each image, or none." if self._has_column else _NAME_THE_COLUMN
        return UsageError(
            f"{self._row.place}: the number of images is {len(self._listed)}, but the text has "
            f"places for {places}, as {PLACEHOLDER} or as parts of a message. {remedy}"
        )


def refuse_unfilled_places(rows: Sequence[TableRow], openings: Sequence[str]) -> None:
    """Refuse a dataset that was written for images, though none was found.

    `openings` are the rows' first questions. Elsewhere in one, a placeholder may be its subject.
    """
    marked = [
        row.place
        for row, text in zip(rows, map(str.strip, openings), strict=True)
        if text.startswith(PLACEHOLDER) or text.endswith(PLACEHOLDER)
    ]
    if 2 * len(marked) > len(rows):
        raise UsageError(
            f"{marked[0]}: the question has {PLACEHOLDER} for an image, but the dataset has none. "
            f"{_NAME_THE_COLUMN}"
        )


def files_in(texts: Iterable[str], images: Images) -> list[ImageFile]:
    """The image of each mark, in order."""
    return [images[id] for text in texts for id in _MARK.findall(text) if id in images]


def replace_marks(text: str, images: Images, by: str) -> str:
    return _MARK.sub(lambda mark: by if mark[1] in images else mark[0], text) if images else text


def bare_words(text: str, images: Images) -> str:
    """The text of a task with these images, without their marks or placeholders."""
    return replace_marks(text, images, " ").replace(PLACEHOLDER, " ").strip() if images else text


def content_of(text: str, images: Images) -> Content:
    """The text with each mark decoded to its image."""
    parts: list[Any] = []
    end = 0
    for mark in _MARK.finditer(text) if images else ():
        if mark[1] in images:
            parts += [text[end : mark.start()], images[mark[1]].decode()]
            end = mark.end()
    return (*parts, text[end:])


def id_with_images(text: str, files: Sequence[ImageFile]) -> str:
    """A task's id. All tasks with the same images fall in one split, whatever they ask about them."""
    if not files:
        return text_id(text)
    ids = [file.id for file in files]
    words = bare_words(text, {file.id: file for file in files})
    return in_split_of(task_id(" ".join(sorted(set(ids)))), text_id(" ".join([words, *ids])))


def remarks_on_images(rows: Sequence[TableRow], images: Sequence[Images]) -> list[str]:
    """Says if some rows have no image, or share theirs. `images` are those of each row."""
    sets = [frozenset(each) for each in images if each]
    bare = [row.place for row, each in zip(rows, images, strict=True) if not each]
    remarks = []
    if sets and bare:
        remarks.append(
            f"There is no image in {len(bare)} of the {len(rows)} rows, such as {bare[0]}."
        )
    if len(set(sets)) < len(sets):
        remarks.append(
            f"Rows with the same images share a split, so {len(sets)} rows are split as "
            f"{len(set(sets))}."
        )
    return remarks


def _mark(file: ImageFile) -> str:
    return f"<image:{file.id}>"
