"""Which files this release ships, and which files in a folder are of some release of ours.

Each kind of module has one main file, which Salt loads. A site may well have its own file of
that name, so ours is known by words that every release has had in its docstring. The other files
are helpers. One of those is ours if a release had its name, and the folder shows a sign of us.
"""

from __future__ import annotations

import functools
import importlib
import os
import pathlib
from typing import NamedTuple


@functools.cache
def package(kind: str) -> str:
    """Name the package of one kind's files, in a clone or as pip installs it."""
    if (pathlib.Path(__file__).parent.parent / f"_{kind}").is_dir():
        return f"_{kind}"
    return f"{__package__}.{kind}"


_OWN = importlib.import_module(f"{package('modules')}._saltutil_core_own")
MAIN_FILES: dict[str, str] = _OWN.MAIN_FILES
_HELPER_PREFIXES: dict[str, str] = _OWN.HELPER_PREFIXES
KINDS = tuple(MAIN_FILES)
_MARKS = {
    "modules": b"with refreshes and syncs that can wait until the change is live",
    "states": b"States that refresh pillar, grains or modules and wait until the change is live",
    "runners": b"Adds ``rollout`` to Salt's ``saltutil`` runner",
}
# The helpers that release 3.0 had, and this one has not. A helper that is renamed or dropped must
# be named here, or an upgrade leaves it behind. The prefix alone would also match the site's files.
_EARLIER_HELPERS = {"modules": "core_timebox job_link job_update job_waiting salt_code"}


@functools.cache
def shipped(kind: str) -> dict[str, bytes]:
    """Give the content of this release's files by name, with the main file last."""
    folder = _source(kind)
    helpers = []
    if kind in _HELPER_PREFIXES:
        helpers = sorted(folder.glob(f"{_HELPER_PREFIXES[kind]}*.py"))
    return {path.name: path.read_bytes() for path in (*helpers, folder / MAIN_FILES[kind])}


def is_our_main_file(kind: str, content: bytes) -> bool:
    return _MARKS[kind] in content


def content_of(path: pathlib.Path) -> bytes:
    """Read a file. A folder, a dangling link and a missing file have no content."""
    return path.read_bytes() if path.is_file() else b""


class Folder(NamedTuple):
    """A folder for one kind of module, such as ``/srv/salt/_modules``. It need not exist."""

    kind: str
    path: pathlib.Path

    def ours(self) -> list[pathlib.Path]:
        """List our files of any release, with the main file first."""
        main = self.path / MAIN_FILES[self.kind]
        has_main = is_our_main_file(self.kind, content_of(main))
        helpers = self._with_a_helpers_name()
        # Some helpers of each release name the project, which counts if the main file is gone.
        if not has_main and not any(b"saltutil-wait" in content_of(path) for path in helpers):
            current = shipped(self.kind)
            helpers = [path for path in helpers if content_of(path) == current.get(path.name)]
        return [main, *helpers] if has_main else helpers

    def namesakes(self) -> list[pathlib.Path]:
        """List the site's own files that this release's would overwrite, hide, or be hidden by."""
        # To Salt's loader, a package and a file of one name are the same module.
        as_package = MAIN_FILES[self.kind].removesuffix(".py") + "/__init__.py"
        paths = [self.path / name for name in (*shipped(self.kind), as_package)]
        ours = self.ours()
        return [path for path in paths if os.path.lexists(path) and path not in ours]

    def is_a_source(self) -> bool:
        """Tell whether it is, or links to, a folder of a clone or of the pip package."""
        real = self.path.resolve()
        in_a_clone = (real.parent / "saltutil_wait" / "__main__.py").is_file()
        return in_a_clone or real == _source(self.kind).resolve()

    def _with_a_helpers_name(self) -> list[pathlib.Path]:
        names = set(shipped(self.kind)) - {MAIN_FILES[self.kind]}
        for word in _EARLIER_HELPERS.get(self.kind, "").split():
            names.add(f"{_HELPER_PREFIXES[self.kind]}{word}.py")
        paths = [self.path / name for name in sorted(names)]
        return [path for path in paths if path.is_file() or path.is_symlink()]


def _source(kind: str) -> pathlib.Path:
    return pathlib.Path(next(iter(importlib.import_module(package(kind)).__path__)))
