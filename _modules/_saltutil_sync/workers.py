"""Which synced files the master's workers may run in an old version.

For each pillar compile, Salt's loaders run a module's file anew. But Python runs a file that is
loaded with ``import`` only once in a process, and nothing short of a restart makes the workers
forget it. Nor can they be asked what they hold. So each rollout notes the versions of such files
that have been on disk since the master started. A worker may hold any of them.

That matters only if a pillar uses the file. Salt keeps no record of that either, so the pillar is
compiled in a child process, under Python's trace function.

The modules of ``master_tops`` are a case of their own: a worker loads those only once.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import pathlib
import sys
import types
from collections.abc import Mapping
from typing import Any

import salt.pillar
import salt.utils
import salt.utils.atomicfile
import salt.utils.minions

from .._saltutil_child import announce
from .._saltutil_data import Opts
from .._saltutil_imports import (
    SUFFIXES,
    has_replaced_another,
    imported_names,
    plain_imports,
    unit_of,
    with_importers,
)
from .files import live_files
from .wanted import names_of

log = logging.getLogger(__name__)

# By path, such as "utils/kit.py", the digest of each version. The one that was seen last is last.
Versions = dict[str, list[str]]


class Workers:
    def __init__(self, opts: Mapping[str, Any]) -> None:
        self._folder = pathlib.Path(opts["extension_modules"])
        self._file = pathlib.Path(opts["cachedir"], "saltutil-wait-workers.json")
        self._started = _start_time(opts)
        self._master_tops = set(opts["master_tops"] or ())

    def note_live_files(self) -> None:
        """Note that from now on, a worker may import what is in the master's synced folders."""
        versions = self._read()
        for path, source in _sources(self._folder).items():
            digest = _digest(source)
            earlier = [each for each in versions.get(path, ()) if each != digest]
            versions[path] = [*earlier, digest]
        with salt.utils.atomicfile.atomic_open(str(self._file), "w") as file:
            json.dump({"started": self._started, "versions": versions}, file)

    def outdated(self, folder: str) -> set[str]:
        """Name the importable files of *folder* that a worker may hold in another version."""
        versions = self._read()
        sources = _sources(pathlib.Path(folder))
        changed = {
            path for path in sources if set(versions.get(path, ())) - {_digest(sources[path])}
        }
        if not changed:  # Parsing every module takes time.
            return set()
        imported = {name for source in sources.values() for name in imported_names(source)}
        return {path for path in changed if _is_importable(path, imported)}

    def outdated_for_tops(self, folder: str) -> list[str]:
        """Name the files of *folder* that ``master_tops`` uses, and that a worker may not have."""
        files = pathlib.Path(folder, "tops").glob("[!_.]*")
        tops = {
            unit_of(f"tops/{file.name}") for file in files if names_of(file) & self._master_tops
        }
        if not tops:
            return []
        live = _sources(self._folder)
        sources = _sources(pathlib.Path(folder))
        changed = self.outdated(folder)
        for path, source in sources.items():
            if unit_of(path) in tops and (source != live.get(path) or self._has_changed(path)):
                changed.add(path)
        return sorted(
            path for path in changed if tops & with_importers(folder, [unit_of(path)], sources)
        )

    def _read(self) -> Versions:
        try:
            noted = json.loads(self._file.read_text())
            versions = {path: [*digests] for path, digests in noted["versions"].items()}
            if noted["started"] == self._started:
                return versions
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as exc:
            log.info("Beginning %s anew: %r", self._file, exc)
            # A file that our sync has replaced shows by itself that it had another version.
            paths = live_files(str(self._folder))
            return {
                path: ["unknown"]
                for path in paths
                if has_replaced_another(str(self._folder / path), self._started)
            }
        # The master has restarted. If another sync has changed a file since then, the new workers
        # have had the version before that.
        return {path: versions[path][-1:] for path in versions if self._has_changed(path)}

    def _has_changed(self, path: str) -> bool:
        file = self._folder / path
        return file.exists() and file.stat().st_ctime > self._started


def _start_time(opts: Mapping[str, Any]) -> float:
    """Go by the files that a master makes as it starts. A given set-up may lack one of them."""
    paths = opts["pidfile"], os.path.join(opts["sock_dir"], "master_event_pub.ipc")
    return max((os.path.getmtime(path) for path in paths if os.path.exists(path)), default=0)


def _sources(folder: pathlib.Path) -> dict[str, bytes]:
    paths = [path for path in live_files(str(folder)) if path.endswith(SUFFIXES)]
    return {path: (folder / path).read_bytes() for path in paths}


def _digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


def _is_importable(path: str, imported: set[str]) -> bool:
    """Tell a file of _utils or a part of a package from a module that only Salt's loader runs."""
    form, first, *rest = path.split("/")
    return form == "utils" or bool(rest) or first.partition(".")[0] in imported


def trace_pillar_compiles(opts: Opts, proxy: None, minions: list[str]) -> dict[str, list[str]]:
    folder = os.path.join(opts["extension_modules"], "")
    logging.disable()  # Salt logs the source of a pillar that fails to render.
    calls = _Calls(folder)
    for minion in minions:
        announce(f"the pillar of {minion} to compile")
        _, grains, _ = salt.utils.minions.get_minion_data(minion, opts)
        sys.settrace(calls.on_call)
        salt.pillar.Pillar(dict(opts), grains or {"id": minion}, minion, None).compile_pillar()
        sys.settrace(None)

    # A loader that looks for a function runs file after file until it finds it, and with each file
    # its imports. So an import counts only if it was made for code that the pillar uses.
    imported = set(plain_imports(folder).values())
    ran = calls.ran | imported
    used = set(map(unit_of, calls.called))
    # What no loader has run and no synced file imports, the pillar's own source has imported.
    units = set(map(unit_of, imported))
    for unit in units.difference(map(unit_of, ran - imported)):
        if with_importers(folder, [unit], ran) == {unit}:
            used.add(unit)
    needed = {unit for unit in units if used & with_importers(folder, [unit], ran, if_unclear=True)}
    return {
        "loaded": sorted(calls.called),
        "imported": sorted(path for path in imported if unit_of(path) in needed),
    }


class _Calls:
    """Traces which files below *folder* run, and which of them are called once they are loaded."""

    def __init__(self, folder: str) -> None:
        self.ran: set[str] = set()
        self.called: set[str] = set()
        self._folder = folder
        self._loading = False

    def on_call(self, frame: types.FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if not code.co_filename.startswith(self._folder):
            return None
        path = code.co_filename.removeprefix(self._folder)
        self.ran.add(path)
        if self._loading:
            return None
        if code.co_name in ("<module>", "__init__", "__virtual__"):
            self._loading = True
            return self._while_loading
        self.called.add(path)
        return None

    def _while_loading(self, frame: types.FrameType, event: str, argument: object) -> Any:
        self._loading = event != "return"
        return self._while_loading
