"""Which synced files the master's workers may run in an old version.

For each pillar compile, Salt's loaders run a module's file anew. But Python runs a file that is
loaded with ``import`` only once in a process, and nothing short of a restart makes the workers
forget it. Nor can they be asked what they hold. So each rollout notes the versions of such files
that have been on disk since the master started. A worker may hold any of them.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import salt.utils.atomicfile

log = logging.getLogger(__name__)

# By path, such as "utils/kit.py", the digest of each version. The one that was seen last is last.
Versions = dict[str, list[str]]


class Workers:
    def __init__(self, opts: Mapping[str, Any]) -> None:
        self._folder = pathlib.Path(opts["extension_modules"])
        self._file = pathlib.Path(opts["cachedir"], "saltutil-wait-workers.json")
        self._started = _start_time(opts)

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
        imported = {name for source in sources.values() for name in _imported_names(source)}
        return {path for path in changed if _is_importable(path, imported)}

    def _read(self) -> Versions:
        try:
            noted = json.loads(self._file.read_text())
            versions = {path: [*digests] for path, digests in noted["versions"].items()}
            if noted["started"] == self._started:
                return versions
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError, AttributeError) as exc:
            log.warning("Beginning %s anew, because it is damaged: %s", self._file, exc)
            return {}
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
    paths = [path for path in folder.glob("[!.]*/**/*") if path.suffix in (".py", ".so", ".zip")]
    readable = [path for path in paths if path.is_file() and os.access(path, os.R_OK)]
    return {str(path.relative_to(folder)): path.read_bytes() for path in readable}


def _digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


def _imported_names(source: bytes) -> list[str]:
    """Give the first name after each "from", and each name in a plain "import"."""
    text = source.decode(errors="replace")
    clauses = re.findall(r"^[ \t]*(?:from +(\w+)|import +(.+))", text, re.MULTILINE)
    return [name for clause in clauses for name in re.findall(r"(?<![\w.])\w+", "".join(clause))]


def _is_importable(path: str, imported: set[str]) -> bool:
    """Tell a file of _utils or a part of a package from a module that only Salt's loader runs."""
    form, first, *rest = path.split("/")
    return form == "utils" or bool(rest) or first.partition(".")[0] in imported
