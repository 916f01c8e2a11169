"""Fetch the remotes of gitfs and git_pillar so that a failure shows, and say what they serve.

Salt's ``fileserver.update`` only logs a fetch that failed or lost the lock, and its
``git_pillar.update`` fetches one branch of an ``__env__`` remote. So this asks each remote.
"""

from __future__ import annotations

import os
import re
import subprocess
import types
from collections.abc import Collection, Iterator
from typing import Any

import salt.fileserver.gitfs
import salt.payload
import salt.pillar.git_pillar
import salt.utils.atomicfile
import salt.utils.event
import salt.utils.gitfs
from salt.exceptions import GitLockError, SaltRunnerError

from ._rollout_plan import Use

GITFS_NAMES = ("git", "gitfs")
# One of salt.utils.gitfs's providers.
Provider = Any

_ATTEMPTS = 3
_PREFIXES = {"branch": "refs/remotes/origin/", "tag": "refs/tags/"}
# How much history to fetch into a shallow clone. Git takes the last for "all of it".
_DEPTHS = (100, 2**31 - 1)


def uses_gitfs(opts: dict[str, Any]) -> bool:
    return any(name in GITFS_NAMES for name in opts["fileserver_backend"])


def pillar_configs(opts: dict[str, Any]) -> list[object]:
    sources = opts.get("ext_pillar") or ()
    return [source["git"] for source in sources if isinstance(source, dict) and "git" in source]


def fetch_all(opts: dict[str, Any], lock_seconds: int) -> list[Remote]:
    """Return every remote, once each is fetched."""
    remotes: list[Remote] = []
    if uses_gitfs(opts):
        remotes += _fetch_gitfs(opts, lock_seconds)
    for config in pillar_configs(opts):
        for provider in _pillar_providers(opts, config, None):
            for clone in (provider, *_other_clones(opts, config, provider)):
                _fetch(clone, lock_seconds)
            remotes.append(_PillarRemote(provider, lock_seconds))
    return remotes


def serves(remotes: Collection[Remote], commit: str, uses: Collection[Use] | None) -> bool:
    """Tell whether *commit* is in what is served to one of *uses*, or with None to anybody."""
    if any(remote.serves(commit, uses) for remote in remotes):
        return True
    # A shallow clone has only the newest commits, and a later push may lie on top of ours.
    for depth in _DEPTHS:
        for remote in remotes:
            if remote.deepen(depth) and remote.serves(commit, uses):
                return True
    return False


class Remote:
    """One remote, as it stood when it was fetched."""

    def __init__(self, provider: Provider, lock_seconds: int) -> None:
        self.environments: list[str] = []
        self._provider = provider
        self._lock_seconds = lock_seconds
        self._history = _Pygit2(provider) if provider.provider == "pygit2" else _Git(provider)
        self._refs = self._history.refs()

    def revisions(self) -> dict[str, object]:
        tips = {name: self._tip(name) for name in self.environments}
        return {
            "role": self._provider.role,
            "url": _without_passwords(self._provider.url),
            "environments": {name: tip for name, tip in tips.items() if tip},
        }

    def serves(self, commit: str, uses: Collection[Use] | None) -> bool:
        found = self._history.resolve(commit)
        if found is None:
            return False
        names = self.environments
        if uses is not None:
            names = [name for use in uses for name in self._used_by(use)]
        tips = {tip for tip in map(self._tip, names) if tip}
        return found in tips or any(self._history.contains(tip, found) for tip in tips)

    def deepen(self, depth: int) -> bool:
        """Fetch more history if the clone is shallow, and tell whether it was."""
        provider = self._provider
        if not hasattr(provider, "depth") or not os.path.exists(f"{provider.gitdir}/shallow"):
            return False
        configured = provider.depth
        provider.depth = depth
        try:
            _fetch(provider, self._lock_seconds)
        finally:
            provider.depth = configured
        return True

    def _used_by(self, use: Use) -> Collection[str]:
        raise NotImplementedError

    def _tip(self, environment: str) -> str | None:
        raise NotImplementedError

    def _look_up(self, name: str, kinds: Collection[str]) -> str | None:
        """Find the commit of a branch, tag or hash, or else that of the remote's fallback."""
        for ref in filter(None, (name, self._provider.fallback)):
            for kind in kinds:
                if kind in _PREFIXES:
                    commit = self._refs.get(_PREFIXES[kind] + ref)
                else:
                    commit = self._history.resolve(ref)
                if commit:
                    return commit
        return None


class _GitfsRemote(Remote):
    def _used_by(self, use: Use) -> Collection[str]:
        return use.saltenvs

    def _tip(self, environment: str) -> str | None:
        ref = self._provider.ref(environment)
        if ref is None or not self._provider.env_is_exposed(environment):
            return None
        return self._look_up(ref, self._provider.ref_types)


class _PillarRemote(Remote):
    def __init__(self, provider: Provider, lock_seconds: int) -> None:
        super().__init__(provider, lock_seconds)
        self._follows_the_minion = provider.branch == "__env__" and not provider.env
        if self._follows_the_minion:
            branches = [name for name in self._refs if name.startswith(tuple(_PREFIXES.values()))]
            names = [re.sub("|".join(_PREFIXES.values()), "", name, count=1) for name in branches]
            self.environments = sorted({"base", *names} - {"HEAD", provider.base})
        elif provider.env:
            self.environments = [provider.env]
        elif provider.branch == provider.base:
            self.environments = ["base"]
        else:
            self.environments = [provider.branch]

    def _used_by(self, use: Use) -> Collection[str]:
        if self._follows_the_minion:
            return [use.pillarenv or use.own_saltenv or "base"]
        return [name for name in self.environments if use.pillarenv in (None, name)]

    def _tip(self, environment: str) -> str | None:
        provider = self._provider
        branch = provider.branch
        if branch == "__env__":
            branch = provider.base if environment == "base" else environment
            branch = getattr(provider, "all_saltenvs", branch)
        return self._look_up(branch, [*_PREFIXES, "sha"])


class _Git:
    """A clone's history, by the git command, which every provider but pygit2 needs anyway."""

    def __init__(self, provider: Provider) -> None:
        self._gitdir = provider.gitdir

    def refs(self) -> dict[str, str]:
        # The third word is there only for an annotated tag, and is then the commit.
        listing = self._run("for-each-ref", "--format=%(refname) %(objectname) %(*objectname)")
        listing.check_returncode()
        rows = [row.split() for row in listing.stdout.splitlines()]
        return {row[0]: row[-1] for row in rows}

    def resolve(self, commit: str) -> str | None:
        if not re.fullmatch(r"[0-9a-fA-F]{4,}", commit):
            return None
        found = self._run("rev-parse", "--quiet", "--verify", commit + "^{commit}")
        return found.stdout.strip() or None

    def contains(self, tip: str, commit: str) -> bool:
        return self._run("merge-base", "--is-ancestor", commit, tip).returncode == 0

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = ["git", f"--git-dir={self._gitdir}", *arguments]
        return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")


class _Pygit2:
    """The same through pygit2, whose masters need not have git."""

    def __init__(self, provider: Provider) -> None:
        self._repo = provider.repo

    def refs(self) -> dict[str, str]:
        commits = {name: self.resolve(name) for name in self._repo.listall_references()}
        return {name: commit for name, commit in commits.items() if commit}

    def resolve(self, commit: str) -> str | None:
        try:
            return str(self._repo.revparse_single(commit + "^{commit}").id)
        except (KeyError, ValueError):
            return None

    def contains(self, tip: str, commit: str) -> bool:
        return bool(self._repo.descendant_of(tip, commit))


def _fetch_gitfs(opts: dict[str, Any], lock_seconds: int) -> list[Remote]:
    allowed = _allowed_settings(salt.fileserver.gitfs)
    gitfs = salt.utils.gitfs.GitFS(opts, opts["gitfs_remotes"], **allowed)
    changed = False
    try:
        for provider in gitfs.remotes:
            changed |= _fetch(provider, lock_seconds)
    finally:
        # The master renews this list only when its own fetch brings news, and now it will not.
        environments = gitfs.envs(ignore_cache=True)
        with salt.utils.atomicfile.atomic_open(gitfs.env_cache, "wb") as file:
            file.write(salt.payload.dumps(environments))
    if changed and opts.get("fileserver_events"):
        with salt.utils.event.get_master_event(opts, opts["sock_dir"], listen=False) as events:
            events.fire_event({"changed": True, "backend": "gitfs"}, "salt/fileserver/gitfs/update")
    remotes: list[Remote] = [_GitfsRemote(provider, lock_seconds) for provider in gitfs.remotes]
    for remote in remotes:
        remote.environments = environments
    return remotes


def _pillar_providers(
    opts: dict[str, Any], config: object, pillarenv: str | None
) -> list[Provider]:
    pillar = salt.utils.gitfs.GitPillar(
        {**opts, "pillarenv": pillarenv, "saltenv": None},
        config,
        **_allowed_settings(salt.pillar.git_pillar),
    )
    return list(pillar.remotes)


def _allowed_settings(backend: types.ModuleType) -> dict[str, object]:
    """Say what a remote's config may hold. After 3008.6, Salt's classes know that themselves."""
    names = ("PER_REMOTE_OVERRIDES", "PER_REMOTE_ONLY", "GLOBAL_ONLY")
    return {name.lower(): getattr(backend, name) for name in names if hasattr(backend, name)}


def _other_clones(opts: dict[str, Any], config: object, provider: Provider) -> Iterator[Provider]:
    """An ``__env__`` remote has a clone for each branch that a minion has used."""
    if provider.branch != "__env__":
        return
    own = provider.get_cache_basename()
    root = provider.get_salt_working_dir().removesuffix(own)
    branches = {os.path.relpath(path, root) for path, folders, _ in os.walk(root) if not folders}
    for branch in sorted(branches - {own}):
        for clone in _pillar_providers(opts, config, branch):
            if clone.id == provider.id:
                yield clone


def _fetch(provider: Provider, lock_seconds: int) -> bool:
    """Fetch one clone, and tell whether that brought anything."""
    name = f"{provider.role} remote '{provider.id}'"
    fault = f"could not fetch {name}; the master's log has the reason"
    try:
        for _ in range(_ATTEMPTS):
            fetched = provider.fetch()
            if fetched is not False:
                return bool(fetched)
            # False is a failure or a lost lock. The fetch that holds the lock may have begun
            # before the push, so wait for it to end and then fetch again.
            with provider.gen_lock(lock_type="update", timeout=lock_seconds, poll_interval=0.1):
                pass
    except GitLockError:
        fault = (
            f"{name} stayed locked for {lock_seconds} s. If no fetch is running, run "
            f"'salt-run cache.clear_git_lock {provider.role} type=update'"
        )
    except Exception as exc:  # Each provider raises its own library's errors.
        fault = f"could not fetch {name}: {exc}"
    raise SaltRunnerError(_without_passwords(" ".join(fault.split())))


def _without_passwords(text: str) -> str:
    """Drop the user too: it is often a token. Salt's own helper knows only http and https."""
    return re.sub(r"://(?!/)\S*@", "://", text)
