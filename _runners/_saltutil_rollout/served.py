"""What the master serves, once the caches that would hide a push are cleared."""

from __future__ import annotations

import collections
import contextlib
import functools
import glob
import math
import os
import re
import time
import types
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any

import salt.cache
import salt.fileserver
import salt.pillar
import salt.utils.stringutils

from . import git

# Only a few, because every publish goes to every minion.
_DIGESTS_IN_A_JOB = 4
# A list that has been locked for longer was left by a process that died.
_LIST_LOCK_SECONDS = 30


class Served:
    """The file server, brought up to date. *digest* gives that of one environment's modules."""

    def __init__(
        self, opts: dict[str, Any], remotes: list[git.Remote], digest: Callable[[str], str]
    ) -> None:
        self._server = salt.fileserver.Fileserver(opts)
        if others := [name for name in opts["fileserver_backend"] if name not in git.GITFS_NAMES]:
            self._server.update(back=others)
        clear_file_lists(opts, self._server)
        self.environments: list[str] = sorted(self._server.envs())
        self.rollout_id = uuid.uuid4().hex[:12]  # It differs between rollouts that overlap.
        # Many minions ask the same.
        self.withholds = functools.cache(functools.partial(git.withholds, remotes))
        self._find_file = functools.cache(self._server.find_file)
        self._text = functools.cache(self._read)
        self._digest = digest
        self._newest: dict[str, str] = {}
        # Each saltenv and digest that was served at some time during this rollout.
        self._served: set[tuple[str, str]] = set()
        self._learned_at: dict[str, float] = {}

    def has(self, saltenv: str, path: str) -> bool:
        return bool(self._find_file(path, saltenv)["path"])

    def sls(self, saltenvs: Sequence[str], name: str) -> str | None:
        """Give the source of an SLS in the first of *saltenvs* that has it."""
        # The name comes from a minion, and becomes a path.
        if not re.fullmatch(r"[\w-]{1,100}(\.[\w-]{1,100}){0,20}", name):
            return None
        stem = name.replace(".", "/")
        for saltenv in saltenvs:
            for path in (f"{stem}.sls", f"{stem}/init.sls"):
                if self.has(saltenv, path):
                    return self._text(saltenv, path)
        return None

    def _read(self, saltenv: str, path: str) -> str:
        """Read as much of a file as one request gives, which is 256 KiB by default."""
        chunk = self._server.serve_file({"path": path, "saltenv": saltenv, "loc": 0})
        return str(salt.utils.stringutils.to_unicode(chunk["data"], "utf-8", errors="replace"))

    def learn(self, saltenv: str) -> None:
        self._newest[saltenv] = self._digest(saltenv)
        self._served.add((saltenv, self._newest[saltenv]))
        self._learned_at[saltenv] = time.monotonic()

    def digests_for_a_job(self) -> dict[str, str]:
        """Give the digests of the environments that minions are likely to sync."""
        return dict(list(self._newest.items())[:_DIGESTS_IN_A_JOB])

    def agrees(self, saltenv: str, digest: str) -> bool:
        """Tell whether *digest* names the modules that the master serves in *saltenv*."""
        # The environment may be new to this rollout, or a later push may have landed in it.
        # Many minions may differ at once, and each of them asks again after a pause.
        age = time.monotonic() - self._learned_at.get(saltenv, -math.inf)
        if (saltenv, digest) not in self._served and age > 1:
            self.learn(saltenv)
        return (saltenv, digest) in self._served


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
    """Make the next list of every environment a new one."""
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
