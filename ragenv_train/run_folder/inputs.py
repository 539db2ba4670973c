"""What a run reads from outside its settings, so that a resumed run can tell if that has changed."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from ragenv.config.files import checksum, named_files
from ragenv_train.config.settings import RunSettings


class Inputs(BaseModel):
    paths: dict[str, str] = {}
    """The absolute path of each file or folder that the settings name."""
    checksums: dict[str, int] = {}
    """Those of the files among them, by the same names."""
    task_files: list[str] = []
    """The names of those that hold tasks, and not code or demonstrations."""
    variables: dict[str, str] = {}
    """A short hash of each setting that reads an environment variable, unless that is a secret."""
    validation_tasks: str | None = None
    """A hash of the validation tasks. It also covers folders and datasets on the hub."""

    @classmethod
    def of(cls, settings: RunSettings) -> Self:
        parts = {"envs", "context", "filter", "advantage", "loss", "warm_start"}
        paths = named_files(settings.model_dump(mode="json", include=parts))
        files = {name: Path(path) for name, path in paths.items() if Path(path).is_file()}
        of_envs = named_files(settings.model_dump(mode="json", include={"envs"}))
        return cls(
            task_files=[name for name in of_envs if not name.endswith(".py")],
            paths=paths,
            variables=settings.variable_digests(),
            checksums={name: checksum(path) for name, path in files.items()},
        )

    def changed_files(self, earlier: "Inputs") -> list[str]:
        return [
            name for name, now in self.checksums.items() if earlier.checksums.get(name, now) != now
        ]

    def changed_variables(self, earlier: "Inputs") -> list[str]:
        return [
            key for key, now in self.variables.items() if earlier.variables.get(key, now) != now
        ]

    def task_changes(self, earlier: "Inputs") -> list[str]:
        """What makes results from now on incomparable with earlier ones, in words."""
        if data := [name for name in self.changed_files(earlier) if name in self.task_files]:
            return data
        is_same = earlier.validation_tasks in (None, self.validation_tasks)
        return [] if is_same else ["the set of validation tasks"]
