"""Write and remove files that a running master serves, and print what was done."""

from __future__ import annotations

import collections
import contextlib
import os
import pathlib
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Mapping, Sequence

from ._files import MAIN_FILES


def write(contents: Mapping[pathlib.Path, bytes]) -> None:
    """Put the files in place, each by a rename, so that no sync ever gets half of one."""
    # A sync in between must not get a file that imports one which is not there yet.
    new = [path for path in contents if not os.path.lexists(path)]
    changed = [path for path in contents if path not in new]
    new_helpers = [path for path in new if path.name not in MAIN_FILES.values()]
    new_main_files = [path for path in new if path not in new_helpers]
    with contextlib.ExitStack() as cleanup:
        # All are written first. So a full disk changes no file, and the renames take an instant.
        staged = {path: _stage(path, contents[path], cleanup) for path in contents}
        for path in (*new_helpers, *changed, *new_main_files):
            os.replace(staged[path], path)
            _remove_bytecode(path)
    _report("Wrote", contents)


def remove(paths: Sequence[pathlib.Path]) -> None:
    """Remove the files in their order. Of a link, only the link goes."""
    for path in paths:
        path.unlink(missing_ok=True)  # Two roots may lead to one folder.
        _remove_bytecode(path)
        _remove_emptied_folders(path)
    _report("Removed", paths)


def remove_foreign_bytecode(folder: pathlib.Path) -> None:
    """Remove each ``__pycache__`` that has another owner than the folder that it is in.

    ``salt-run -d`` loads modules as root. The master's user cannot delete the bytecode that this
    leaves, and from that alone Salt's loader would go on loading a module that is gone.
    """
    for cache in sorted(folder.glob("[!.]*/**/__pycache__*")):
        if cache.lstat().st_uid != cache.parent.stat().st_uid and os.access(cache.parent, os.W_OK):
            # The master's user can only rename it, which is enough. A rollout does the same.
            aside = cache.rename(cache.with_name(f"__pycache__.{uuid.uuid4().hex}"))
            shutil.rmtree(aside, ignore_errors=True)


def inaccessible(paths: Iterable[pathlib.Path], mode: int) -> list[pathlib.Path]:
    """List those of *paths* that deny *mode*. For one that is missing, its parent counts."""
    denied = []
    for path in paths:
        nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
        if not os.access(nearest, mode):
            denied.append(nearest)
    return list(dict.fromkeys(denied))


def _report(verb: str, paths: Iterable[pathlib.Path]) -> None:
    for folder, count in collections.Counter(map(_folder_of_its_kind, paths)).items():
        print(f"{verb} {count} {'file' if count == 1 else 'files'} in {folder}", flush=True)


def _folder_of_its_kind(path: pathlib.Path) -> pathlib.Path:
    """Return the folder such as ``_modules`` that *path* is in, perhaps within a package."""
    return next(parent for parent in path.parents if parent.name.removeprefix("_") in MAIN_FILES)


def _stage(path: pathlib.Path, content: bytes, cleanup: contextlib.ExitStack) -> str:
    _make_folder(path.parent)
    # No sync takes a file with this suffix.
    descriptor, name = tempfile.mkstemp(".tmp", f".{path.name}.", path.parent)
    cleanup.callback(pathlib.Path(name).unlink, missing_ok=True)
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        _share(descriptor, 0o644, path.parent)
        os.fsync(descriptor)
    return name


def _make_folder(folder: pathlib.Path) -> None:
    if folder.is_dir():
        return
    _make_folder(folder.parent)
    folder.mkdir()
    # By descriptor: whoever owns the parent could put a link there, and root would follow it.
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        _share(descriptor, 0o755, folder.parent)
    finally:
        os.close(descriptor)


def _share(descriptor: int, mode: int, parent: pathlib.Path) -> None:
    """Let the master read a new file whatever the umask, and the tree's owner change it."""
    os.fchmod(descriptor, mode)
    if os.geteuid() == 0:
        owner = parent.stat()
        os.fchown(descriptor, owner.st_uid, owner.st_gid)


def _remove_bytecode(path: pathlib.Path) -> None:
    # Python would take it for that of a new file with the same size and the same second.
    for bytecode in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
        bytecode.unlink(missing_ok=True)


def _remove_emptied_folders(path: pathlib.Path) -> None:
    """Remove the folders that a removed file has left empty, below that of its kind."""
    top = _folder_of_its_kind(path)
    packages = [parent for parent in path.parents if top in parent.parents]
    for folder in (path.parent / "__pycache__", *packages):
        with contextlib.suppress(OSError):  # It is not there, or it still holds something.
            folder.rmdir()
