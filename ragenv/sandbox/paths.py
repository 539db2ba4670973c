"""Which of the host's files a sandboxed program may read: Python, and the named packages."""

import importlib.metadata
import importlib.util
import re
import site
import sys
import sysconfig
import zoneinfo
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_DISTRIBUTION_OF = {"sklearn": "scikit-learn", "yaml": "PyYAML", "PIL": "pillow"}


@dataclass(frozen=True)
class Readable:
    roots: list[Path]
    """The standard library, shared libraries and time zones."""
    hidden: list[Path]
    """Folders of installed packages, which may lie inside the roots. They can hold answers."""
    packages: list[Path]
    """The top-level files and folders of the packages that may be imported."""

    def leaves(self) -> list[Path]:
        """`roots` and `packages` without `hidden`, as whole files and folders."""
        roots = dict.fromkeys(root.resolve() for root in self.roots)
        return [leaf for root in roots for leaf in self._without_hidden(root)] + self.packages

    def _without_hidden(self, path: Path) -> Iterator[Path]:
        if not any(hidden.is_relative_to(path) for hidden in self.hidden):
            yield path
        elif path not in self.hidden:
            for child in path.iterdir():
                if not child.is_symlink():
                    yield from self._without_hidden(child)


def readable(packages: Iterable[str]) -> Readable:
    libraries = {sysconfig.get_config_var(name) for name in ("LIBDIR", "DESTSHARED")}
    libraries |= {sysconfig.get_path("stdlib"), f"{sys.base_prefix}/lib", *_SYSTEM_LIBRARIES}
    libraries |= set(zoneinfo.TZPATH)
    roots = sorted(Path(path) for path in libraries if path and Path(path).exists())
    hidden = {*map(Path, site.getsitepackages()), Path(__file__).parents[1]}
    for root in roots:
        hidden.update(path for name in _PACKAGE_FOLDERS for path in root.glob(f"python*/{name}"))
    packages = (*packages, "tzdata")  # zoneinfo reads it on a system that has no time zones.
    top_level = sorted({path for name in packages for path in _package_files(name)})
    return Readable(roots, sorted({path.resolve() for path in hidden if path.is_dir()}), top_level)


def _package_files(module: str) -> Iterator[Path]:
    """The top-level files and folders of a package and of all that it needs; none if absent."""
    spec = importlib.util.find_spec(module)
    if spec is None:
        return
    for place in spec.submodule_search_locations or [spec.origin or ""]:
        if place and Path(place).exists():
            yield Path(place).parent.resolve() / Path(place).name
    wanted = [_DISTRIBUTION_OF.get(module, module)]
    for name in wanted:  # The list grows by each distribution's requirements.
        try:
            distribution = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            continue
        folder = Path(str(distribution.locate_file(""))).resolve()
        record = distribution.read_text("RECORD") or ""
        top_level = set(re.findall(r"^[^/,\n]+", record, re.MULTILINE)) - {"..", "__pycache__"}
        yield from (folder / top for top in top_level if (folder / top).exists())
        for requirement in distribution.requires or ():
            needed = re.split(r"[^\w.-]", requirement)[0]
            if "extra" not in requirement.partition(";")[2] and needed not in wanted:
                wanted.append(needed)
