"""The master's part: whom it expects, what it serves, and the modules that it runs itself."""

from __future__ import annotations

import collections
import contextlib
import glob
import math
import os
import time
from collections.abc import Collection
from typing import Any

import salt.cache
import salt.fileserver
import salt.utils.minions
from salt.exceptions import SaltInvocationError, SaltRunnerError

from . import _rollout_extmods as extmods
from . import _rollout_git as git
from ._rollout_arguments import Call, Settings, expand_nodegroups
from ._rollout_expect import conditions
from ._rollout_fleet import RollCall
from ._rollout_plan import Use, some

_GIT_LOCK_SECONDS = 120
# A list that has been locked for longer was left by a process that died.
_LIST_LOCK_SECONDS = 30
# Not test.ping, which 3008 also sends to a minion's resources. They run no sync.
_PING = Call("saltutil.find_job", ["0"])
_TARGETS_BY_DATA = ("grain", "grain_pcre", "ipcidr", "pillar", "pillar_pcre")


class Master:
    def __init__(
        self, opts: dict[str, Any], settings: Settings, stock_functions: Collection[str]
    ) -> None:
        """Refuse the arguments that this master's configuration rules out."""
        if settings.commit and not git.uses_gitfs(opts) and not git.pillar_configs(opts):
            raise SaltInvocationError(
                "commit needs gitfs or git_pillar, and this master uses neither"
            )
        if settings.expect:
            conditions(settings.expect)
        self.opts = opts
        # What prepare finds. If it fails, those that it has got to are still filled in.
        self.revisions: list[dict[str, object]] = []
        self.changes: dict[str, list[str]] = {"synced": [], "removed": []}
        self.warnings: list[str] = []
        self.served: Served
        self._settings = settings
        self._stock_functions = stock_functions
        self._remotes: list[git.Remote] = []
        self._pillar_cache: _PillarCache | None = None
        self._keys = set(_guess(opts, ".*", "pcre")["minions"])

    def roll_call(self) -> RollCall:
        """Choose the job that finds the minions of the target, and say which should answer."""
        target = self._settings.target
        tgt_type = self._settings.tgt_type
        if tgt_type == "nodegroup":
            target = f"N@{target}"
            tgt_type = "compound"
        if tgt_type == "compound":
            target = expand_nodegroups(str(target), self.opts["nodegroups"])
        if self.opts["minion_data_cache"] or tgt_type not in ("compound", *_TARGETS_BY_DATA):
            return RollCall(target, tgt_type, _PING, self._expected(target, tgt_type))

        # Without that cache, Salt takes such a target for every minion, or for none. So ask each
        # minion that its id does not rule out.
        ask = Call(f"match.{tgt_type}", kwargs={"tgt": target})
        by_id = _by_id_alone(str(target)) if tgt_type == "compound" else "*"
        expected = self._expected(by_id, "compound")
        if self.opts["order_masters"]:
            return RollCall(by_id, "compound", ask, expected)
        return RollCall(sorted(expected), "list", ask, expected)

    def syndics(self) -> set[str]:
        """Name the syndics that have ever returned a job here, and still have a key."""
        return {key for key in self._keys if os.path.exists(f"{self.opts['syndic_dir']}/{key}")}

    def prepare(self) -> None:
        """Return once the master serves, and compiles pillar with, all that was pushed before."""
        opts = self.opts
        lock_seconds = math.ceil(self._settings.timeout or _GIT_LOCK_SECONDS)
        self._remotes = git.fetch_all(opts, lock_seconds)
        self.revisions = [remote.revisions() for remote in self._remotes]
        self.check_commits(None)

        server = salt.fileserver.Fileserver(opts)
        if others := [name for name in opts["fileserver_backend"] if name not in git.GITFS_NAMES]:
            server.update(back=others)
        _clear_file_lists(opts, server)
        self.served = Served(server)
        if "base" in self.served.environments:
            changes = extmods.sync(opts, server, extmods.forms(self._stock_functions))
            self.changes = {"synced": list(changes.synced), "removed": list(changes.removed)}
            if changes.imported:
                self.warnings.append(
                    f"{some(changes.imported)} changed, and the master's workers keep the old code "
                    "of what they have loaded with 'import'. If pillar depends on it, restart the "
                    "master and roll out again"
                )
        # Before 3008, a minion's own clean_pillar_cache clears all of its entries.
        if opts["pillar_cache"] and "pillar.cache_driver" in opts:
            self._pillar_cache = _PillarCache(opts, self._keys)

    def check_commits(self, uses: Collection[Use] | None) -> None:
        """Raise unless each ``commit`` is served to one of *uses*, or with None to anybody."""
        for commit in self._settings.commit:
            if git.serves(self._remotes, commit, uses):
                continue
            if uses is None:
                raise SaltRunnerError(
                    f"no gitfs or git_pillar remote has commit {commit} after a fetch, in any "
                    "environment that it serves; was it pushed?"
                )
            saltenvs = sorted({saltenv for use in uses for saltenv in use.saltenvs})
            raise SaltRunnerError(
                f"commit {commit} is not in what these minions are served, from saltenv "
                f"{some(saltenvs)} or as pillar; was it merged?"
            )

    def clear_pillar_cache(self, minion: str) -> None:
        if self._pillar_cache:
            self._pillar_cache.clear(minion)

    def _expected(self, target: str | list[str], tgt_type: str) -> set[str]:
        guess = _guess(self.opts, target, tgt_type)
        # A resource has no key. A name that was asked for and has none may be behind a syndic.
        expected = self._keys.intersection(guess["minions"]).union(guess["missing"])
        # A syndic is silent if nothing behind it matches. If everything does, it must be down.
        if target != "*":
            expected -= self.syndics()
        return expected


def _guess(opts: dict[str, Any], target: str | list[str], tgt_type: str) -> dict[str, list[str]]:
    """Match a target as the master does when it publishes."""
    if tgt_type == "range":
        return {"minions": [], "missing": []}
    if tgt_type == "compound":
        # Salt reads a compound target only with this on, even one that needs no cached data.
        opts = {**opts, "minion_data_cache": True}
    guess: dict[str, list[str]] = salt.utils.minions.CkMinions(opts).check_minions(target, tgt_type)
    return guess


def _by_id_alone(compound: str) -> str:
    """Widen a compound target, by taking each term that needs a minion's data in its favour."""
    words = []
    # Whether "not" applies: to the whole, to each open bracket, and last to the next term.
    negated = [False, False]
    for word in compound.split():
        if word == "not":
            negated[-1] = not negated[-1]
        elif word == "(":
            negated.append(negated[-1])
        elif word not in ("and", "or"):
            if word == ")" and len(negated) > 2:
                negated.pop()
            elif salt.utils.minions.parse_target(word)["engine"] not in (None, "L", "E"):
                word = "E@^$" if negated[-1] else "*"
            negated[-1] = negated[-2]
        words.append(word)
    return " ".join(words)


class Served:
    """What the master's file server holds."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self.environments = sorted(server.envs(), key=lambda name: (name != "base", name))
        self.override_in = self.holder("_modules/saltutil.py")

    def holder(self, path: str) -> str | None:
        """Name the first environment that serves *path*."""
        for saltenv in self.environments:
            if self._server.find_file(path, saltenv)["path"]:
                return str(saltenv)
        return None

    def digests_for_a_job(self) -> dict[str, str]:
        return {}

    def agrees(self, saltenv: str, digest: str) -> bool:
        return True


class _PillarCache:
    """3008's pillar cache has an entry for each pillarenv, and a minion renews only its own."""

    def __init__(self, opts: dict[str, Any], minions: Collection[str]) -> None:
        self._cache = salt.cache.factory(opts, driver=opts["pillar.cache_driver"])
        # Listed once: an entry that is made from now on has the new pillar.
        self._entries = collections.defaultdict(list)
        for entry in self._cache.list("pillar"):
            # The key is the minion's id, and after a colon the pillarenv if there is one.
            minion = entry if entry in minions else entry.rpartition(":")[0]
            self._entries[minion].append(entry)

    def clear(self, minion: str) -> None:
        for entry in self._entries.pop(minion, ()):
            self._cache.flush("pillar", entry)


def _clear_file_lists(opts: dict[str, Any], server: Any) -> None:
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
