"""Which files this release ships, and which files in a folder are of some release of ours.

Each kind of module has one main file, which Salt loads. A site may well have its own file of
that name, so ours is known by words that every release has had in its docstring. The other files
are helpers: those with the prefix ``_saltutil_``, and those in a folder that has it. The prefix
alone would also match a site's files, so a helper is known by its exact name.
"""

from __future__ import annotations

import functools
import importlib
import os
import pathlib
from collections.abc import Iterable
from typing import NamedTuple

MAIN_FILES = {
    "modules": "saltutil.py",
    "states": "saltutil_refresh.py",
    "runners": "saltutil_rollout.py",
    "fileserver": "saltutil_lists.py",
}
KINDS = tuple(MAIN_FILES)
_MARKS = {
    "modules": b"with refreshes and syncs that can wait until the change is live",
    "states": b"States that refresh pillar, grains or modules and wait until the change is live",
    "runners": b"Adds ``rollout`` to Salt's ``saltutil`` runner",
    "fileserver": b"Drop the master's cached file list when it may lack a module",
}
# One line for each helper of an earlier release. A helper that is renamed or dropped must be named
# there, or an upgrade leaves it behind.
_EARLIER_HELPERS = pathlib.Path(__file__).with_name("earlier_helpers.txt").read_text().split()


def package(kind: str) -> str:
    """Name the package of one kind's files, in a clone or as pip installs it."""
    if (pathlib.Path(__file__).parent.parent / f"_{kind}").is_dir():
        return f"_{kind}"
    return f"{__package__}.{kind}"


@functools.cache
def shipped(kind: str) -> dict[str, bytes]:
    """Give the content of this release's files by their paths, with the main file last."""
    folder = _source(kind)
    helpers = sorted([*folder.glob("_saltutil_*.py"), *folder.glob("_saltutil_*/**/*.py")])
    paths = [*helpers, folder / MAIN_FILES[kind]]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def is_our_main_file(kind: str, content: bytes) -> bool:
    return _MARKS[kind] in content


def content_of(path: pathlib.Path) -> bytes | None:
    """Read a file. A folder, a dangling link and a missing file have no content."""
    return path.read_bytes() if path.is_file() else None


class Folder(NamedTuple):
    """A folder for one kind of module, such as ``/srv/salt/_modules``. It need not exist."""

    kind: str
    path: pathlib.Path

    def wanted(self) -> dict[pathlib.Path, bytes]:
        """Give this release's files, at their places in this folder."""
        return {self.path / name: content for name, content in shipped(self.kind).items()}

    def ours(self) -> list[pathlib.Path]:
        """List our files of any release, with the main file first."""
        *current, main = self.wanted()
        prefix = f"_{self.kind}/"
        names = [name.removeprefix(prefix) for name in _EARLIER_HELPERS if name.startswith(prefix)]
        earlier = [self.path / name for name in names]
        mains = [main] if is_our_main_file(self.kind, content_of(main) or b"") else []
        return list(dict.fromkeys([*mains, *self._if_ours(current), *self._if_ours(earlier)]))

    def namesakes(self) -> list[pathlib.Path]:
        """List the site's own files that this release's would overwrite, hide, or be hidden by."""
        # To Salt's loader, a package and a file of one name are the same module.
        as_package = self.path / MAIN_FILES[self.kind].removesuffix(".py") / "__init__.py"
        ours = self.ours()
        paths = [*self.wanted(), as_package]
        return [path for path in paths if os.path.lexists(path) and path not in ours]

    def is_a_source(self) -> bool:
        """Tell whether it is, or links to, a folder of a clone or of the pip package."""
        # The site may have linked the whole folder, or only a package in it.
        real = {(self.path / name).parent.resolve() for name in shipped(self.kind)}
        for folder in real | {each.parent for each in real}:
            in_a_clone = (folder.parent / "saltutil_wait" / "__main__.py").is_file()
            if folder == _source(self.kind) or (in_a_clone and folder.name == f"_{self.kind}"):
                return True
        return False

    def _if_ours(self, helpers: Iterable[pathlib.Path]) -> list[pathlib.Path]:
        """Take those of one release's *helpers* that are here, if any shows that it is ours.

        Some helpers of each release name the project. The others may be damaged, or have no sign.
        """
        wanted = self.wanted()
        present = [path for path in helpers if path.is_file() or path.is_symlink()]
        for path in present:
            content = content_of(path)
            if content and (b"saltutil-wait" in content or content == wanted.get(path)):
                return present
        return []


def _source(kind: str) -> pathlib.Path:
    return pathlib.Path(next(iter(importlib.import_module(package(kind)).__path__))).resolve()
