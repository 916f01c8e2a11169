"""Clear the master's caches, which would go on serving what was there before the push."""

from __future__ import annotations

import collections
import contextlib
import glob
import os
import pathlib
import pwd
import shutil
import time
import types
import uuid
from collections.abc import Collection
from typing import Any

import salt.cache
import salt.pillar

from . import _rollout_git as git

# A list that has been locked for longer was left by a process that died.
_LIST_LOCK_SECONDS = 30


class PillarCache:
    """The master's pillar cache. From 3008, a minion can clear only its own pillarenv's entry."""

    def __init__(self, opts: dict[str, Any], minions: Collection[str]) -> None:
        self._opts = opts
        self._minions = minions
        self._has_drivers = "pillar.cache_driver" in opts
        self._entries = collections.defaultdict(list)
        if opts["pillar_cache"] and self._has_drivers:
            self._cache = salt.cache.factory(opts, driver=opts["pillar.cache_driver"])
            self._bank = _pillar_bank()
            # Listed once: an entry that is made from now on has the new pillar.
            for entry in self._cache.list(self._bank):
                # The key is the minion's id, and after a colon the pillarenv if there is one.
                minion = entry if entry in minions else entry.rpartition(":")[0]
                self._entries[minion].append(entry)

    def clear(self, minion: str) -> None:
        # The id becomes a path, so it has to be one that the master has accepted.
        if not self._opts["pillar_cache"] or minion not in self._minions:
            return
        if self._has_drivers:
            for entry in self._entries.pop(minion, ()):
                self._cache.flush(self._bank, entry)
        else:
            salt.pillar.PillarCache(self._opts, {}, minion, None).clear_pillar()


def _pillar_bank() -> str:
    """Name the cache bank of compiled pillars, by seeing which one Salt flushes. It has changed."""
    banks: list[str] = []
    cache = types.SimpleNamespace(flush=lambda bank, key: banks.append(bank))
    salt.pillar.PillarCache.clear_pillar(types.SimpleNamespace(cache=cache, pillar_key=""))
    return banks[0]


def clear_file_lists(opts: dict[str, Any], server: Any) -> None:
    """Make the next list of every environment a new one. The installer calls this too."""
    folder = os.path.join(glob.escape(opts["cachedir"]), "file_lists")
    # A worker that began its list before the push would save it after we have cleared it.
    for lock in glob.glob(os.path.join(folder, "*", ".*.w")):
        with contextlib.suppress(FileNotFoundError):
            made = os.stat(lock).st_mtime
            while os.stat(lock).st_mtime == made and 0 <= time.time() - made < _LIST_LOCK_SECONDS:
                time.sleep(0.02)
    backends = list(opts["fileserver_backend"])
    if git.uses_gitfs(opts):
        # Its lists are filed under this name, even where the configuration calls it "git".
        backends.append("gitfs")
    server.clear_file_list_cache({"saltenv": None, "fsbackend": backends})


def clear_foreign_bytecode(opts: dict[str, Any]) -> None:
    """Take away each ``__pycache__`` that is not the master's own. The installer calls this too.

    ``salt-run -d`` and ``salt --out`` load modules as root. The master's user cannot delete the
    bytecode that they leave, and from that alone Salt's loader would go on loading a retired
    module. It can rename the folder, though.
    """
    user = pwd.getpwnam(opts["user"]).pw_uid
    for cache in sorted(pathlib.Path(opts["extension_modules"]).glob("[!.]*/**/__pycache__*")):
        # Another rollout may be doing the same.
        with contextlib.suppress(FileNotFoundError):
            if cache.lstat().st_uid != user and os.access(cache.parent, os.W_OK):
                aside = cache.rename(cache.with_name(f"__pycache__.{uuid.uuid4().hex}"))
                shutil.rmtree(aside, ignore_errors=True)  # That works only for root.
