"""A tool that searches the user's documents with BM25, in this process."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, PositiveInt

from ragenv.chat.calls import function_schema
from ragenv.config.validation import Settings
from ragenv.errors import UsageError, require
from ragenv.files.text import read_text
from ragenv.tasks.tables import cell_text, read_table
from ragenv.tasks.task_sets import paths_as_text
from ragenv.tools.protocol import Tool, ToolResult

logger = logging.getLogger(__name__)

_TEXT_SUFFIXES = (".txt", ".md", ".rst")
_TEXT_COLUMNS = ("contents", "text", "content", "document", "passage", "body")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_PIECE = re.compile(rf"(?:[{_UNSPACED}]|[^\s{_UNSPACED}]{{1,40}})\s*")


class SearchSettings(Settings):
    search: Annotated[str, BeforeValidator(paths_as_text)]
    """The documents: a text file, a folder of them, or a dataset with one document in each row."""
    column: str | None = None
    """The dataset's column that holds the text. By default it is `contents`, `text` or the like."""
    top_k: PositiveInt = 3
    """How many passages a search returns."""
    passage_words: PositiveInt = 100
    """A longer document is cut into passages of this many words."""
    name: str = Field(default="search", pattern=r"^[\w-]+$")
    """The tool's name."""
    description: str = "Finds the passages of the documents that best match some keywords."
    """What the model is told about the tool."""


class _Passage(NamedTuple):
    title: str
    text: str


class Search(Tool):
    blocking = False

    def __init__(self, settings: SearchSettings) -> None:
        bm25s = require("bm25s", "search")
        logging.getLogger("bm25s").setLevel(logging.WARNING)  # It sets its own to DEBUG.
        self.schema = function_schema(settings.name, settings.description, query="The keywords")
        self._passages = [
            _Passage(title, text)
            for title, document in _documents(settings)
            for text in _cut(document, settings.passage_words)
        ]
        words = [_words(f"{title} {text}") for title, text in self._passages]
        if not any(words):
            raise UsageError(f"{settings.search} holds no text to search.")
        self._top_k = settings.top_k
        self._index = bm25s.BM25()
        self._index.index(words, show_progress=False)

    def execute(self, state: Any, arguments: dict[str, Any], **kwargs: Any) -> ToolResult:
        found = self._best(_words(arguments["query"]))
        lines = [
            f"[{number}] {title}: {text}" if title else f"[{number}] {text}"
            for number, (title, text) in enumerate(found, start=1)
        ]
        return ToolResult("\n".join(lines) or "No passage matches.", metrics={"hits": len(found)})

    def _best(self, words: list[str]) -> list[_Passage]:
        """Of passages that match equally well, the earlier one comes first."""
        if not words:
            return []
        scores = self._index.get_scores(words)
        matching = scores.nonzero()[0]
        best = matching[(-scores[matching]).argsort(kind="stable")[: self._top_k]]
        return [self._passages[index] for index in best]


def _documents(settings: SearchSettings) -> Iterator[tuple[str, str]]:
    """Each document's title and text."""
    path = Path(settings.search).expanduser()
    if path.suffix.lower() in _TEXT_SUFFIXES and not path.is_dir():
        yield path.stem, read_text(path)
    elif path.is_dir():
        for file in _text_files(path):
            yield file.relative_to(path).with_suffix("").as_posix(), read_text(file)
    else:
        columns = [settings.column] if settings.column else _TEXT_COLUMNS
        for row in read_table(settings.search, [*columns, "title"]).rows:
            if (text := row.find(*columns)) is None:
                raise row.missing(
                    settings.column or "text", " Name one with the tool's setting 'column'."
                )
            parts = text if isinstance(text, list) else [text]  # Such as a document's sentences.
            title = cell_text(row.find("title") or "", row)
            yield title, " ".join(cell_text(part, row) for part in parts)


def _text_files(folder: Path) -> list[Path]:
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(folder).parts)
    ]
    texts = [file for file in files if file.suffix.lower() in _TEXT_SUFFIXES]
    if len(texts) < len(files):
        kinds = ", ".join(_TEXT_SUFFIXES)
        others = len(files) - len(texts)
        logger.warning("%d files in %s are not searched, as only %s are.", others, folder, kinds)
    return texts


def _cut(document: str, words: int) -> Iterator[str]:
    pieces = _PIECE.findall(document)
    for start in range(0, len(pieces), words):
        yield " ".join("".join(pieces[start : start + words]).split())


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
