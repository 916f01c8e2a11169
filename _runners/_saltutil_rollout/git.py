"""Fetch the remotes of gitfs and git_pillar so that a failure shows, and say what they serve.

Salt's ``fileserver.update`` only logs a fetch that failed or lost the lock, and its
``git_pillar.update`` fetches one branch of an ``__env__`` remote. So this asks each remote.
"""

from __future__ import annotations

import contextlib
import copy
import os
import re
import subprocess
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import salt.fileserver.gitfs
import salt.payload
import salt.pillar.git_pillar
import salt.utils.atomicfile
import salt.utils.event
import salt.utils.gitfs
from salt.exceptions import GitLockError, SaltRunnerError

GITFS_NAMES = ("git", "gitfs")
# One of salt.utils.gitfs's providers.
Provider = Any

_ATTEMPTS = 3
_PREFIXES = {"branch": "refs/remotes/origin/", "tag": "refs/tags/"}
_ANY_KIND = (*_PREFIXES, "sha")
# How much history to fetch into a shallow clone. Git takes the last for "all of it".
_DEPTHS = (100, 2**31 - 1)


class Use(NamedTuple):
    """The environments that a minion takes its code and its pillar from."""

    saltenvs: tuple[str, ...]
    pillarenv: str | None = None  # None takes every pillar environment.
    own_saltenv: str | None = None  # The minion's option. An __env__ remote falls back on it.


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
            # The provider's own clone comes last, so that it has the history of all the others.
            clones = [*_other_clones(opts, config, provider), provider]
            for clone in clones:
                _fetch(clone, lock_seconds)
            remotes.append(_PillarRemote(opts, clones, lock_seconds))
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


def withholds(remotes: Collection[Remote], commit: str, use: Use) -> bool:
    """Tell whether *use* takes environments from *commit*'s repository, and none of them has it."""
    # By URL, because a clone of one branch does not know the commits of the others.
    urls = {remote.url for remote in remotes if remote.knows(commit)}
    is_concerned = any(remote.tips([use]) for remote in remotes if remote.url in urls)
    return is_concerned and not serves(remotes, commit, [use])


class Remote:
    """One remote, as it stood when it was fetched."""

    def __init__(self, provider: Provider, lock_seconds: int) -> None:
        self.environments: list[str] = []
        self.url: str = provider.url
        self._provider = provider
        self._lock_seconds = lock_seconds
        self._history = _history(provider)
        self._refs = self._history.refs()

    def revisions(self) -> dict[str, object]:
        tips = {name: self._tip(name) for name in self.environments}
        return {
            "role": self._provider.role,
            "url": _without_passwords(self.url),
            "environments": {name: tip for name, tip in tips.items() if tip},
        }

    def knows(self, commit: str) -> bool:
        return self._history.resolve(commit) is not None

    def serves(self, commit: str, uses: Collection[Use] | None) -> bool:
        found = self._history.resolve(commit)
        if found is None:
            return False
        tips = self.tips(uses)
        return found in tips or any(self._history.contains(tip, found) for tip in tips)

    def tips(self, uses: Collection[Use] | None) -> set[str]:
        """Give the commits that it serves to *uses*, or with None to anybody."""
        names = self.environments
        if uses is not None:
            names = [name for use in uses for name in self._used_by(use)]
        return {tip for tip in map(self._tip, names) if tip}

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
    """A compile reads the files that are checked out in a clone, so that commit is what counts."""

    def __init__(self, opts: Mapping[str, Any], clones: list[Provider], lock_seconds: int) -> None:
        provider = clones[-1]
        super().__init__(provider, lock_seconds)
        self._opts = opts
        if provider.branch == "__env__":
            branches = [name for name in self._refs if name.startswith(tuple(_PREFIXES.values()))]
            names = [re.sub("|".join(_PREFIXES.values()), "", name, count=1) for name in branches]
            self.environments = sorted({"base", *names} - {"HEAD", provider.base})
        elif provider.env:
            self.environments = [provider.env]
        elif provider.branch == provider.base:
            self.environments = ["base"]
        else:
            self.environments = [provider.branch]
        self._checked_out: dict[str, str | None] = {}
        for clone in clones:
            branch = clone.get_checkout_target()
            # A clone outlives its branch, and Salt logs an error for each try to check that out.
            if self._look_up(branch, _ANY_KIND):
                self._checked_out[branch] = _check_out(clone, lock_seconds)

    def _used_by(self, use: Use) -> Collection[str]:
        provider = self._provider
        pillarenv = use.pillarenv or self._default_pillarenv(use)
        if provider.branch != "__env__":
            return [name for name in self.environments if pillarenv in (None, name)]
        # With a name of its own, the remote is read only for that pillarenv, or for none.
        is_named = provider.env and not hasattr(provider, "all_saltenvs")
        if is_named and pillarenv not in (None, provider.env):
            return []
        return [pillarenv or use.own_saltenv or "base"]

    def _default_pillarenv(self, use: Use) -> str | None:
        """Name the pillarenv that the master's options give to a minion that has none."""
        if self._opts.get("pillarenv_from_saltenv"):
            return use.own_saltenv
        return self._opts.get("pillarenv")

    def _tip(self, environment: str) -> str | None:
        asking = copy.copy(self._provider)
        asking.opts = {"pillarenv": environment}
        branch = asking.get_checkout_target()
        if branch in self._checked_out:
            return self._checked_out[branch]
        # It has no clone yet. The first compile makes one, and gets this commit or a later one.
        return self._look_up(branch, _ANY_KIND)


def _history(provider: Provider) -> _Git | _Pygit2:
    if provider.provider == "pygit2":
        return _Pygit2(provider)
    return _Git(provider)


class _Git:
    """A clone's history, by the git command, which every provider but pygit2 needs anyway."""

    def __init__(self, provider: Provider) -> None:
        self._gitdir = provider.gitdir

    def refs(self) -> dict[str, str]:
        # An annotated tag has two more words, for what it points to. That can be a file, too.
        words = "%(refname) %(objecttype) %(objectname) %(*objecttype) %(*objectname)"
        listing = self._run("for-each-ref", f"--format={words}")
        listing.check_returncode()
        rows = [row.split() for row in listing.stdout.splitlines()]
        return {row[0]: row[-1] for row in rows if row[-2] in ("commit", "tag")}

    def resolve(self, commit: str) -> str | None:
        if not re.fullmatch(r"HEAD|[0-9a-fA-F]{4,}", commit):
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
        # The last is for an annotated tag of a file or a tree, such as a signing key's.
        except (KeyError, ValueError, salt.utils.gitfs.pygit2.GitError):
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
    for branch in sorted(_cloned_branches(provider)):
        for clone in _pillar_providers(opts, config, branch):
            if clone.id == provider.id and clone.get_cachedir() != provider.get_cachedir():
                yield clone


def _cloned_branches(provider: Provider) -> Iterator[str]:
    """A clone's folder is named after its branch, which may have slashes. Git's HEAD marks it."""
    root = provider.get_cache_hash()
    gitdir = os.path.relpath(provider.gitdir, provider.get_cachedir())
    for path, folders, _ in os.walk(root):
        if os.path.isfile(os.path.join(path, gitdir, "HEAD")):
            folders.clear()
            yield os.path.relpath(path, root)


def _check_out(clone: Provider, lock_seconds: int) -> str | None:
    """Check out as a compile does. Return the commit, or None if a compile would read nothing."""
    with _failures(clone, "check out", "checkout", lock_seconds):
        try:
            folder = clone.checkout()
        except GitLockError:  # A compile is doing the same, or has died while it did.
            _await_lock(clone, "checkout", lock_seconds)
            folder = clone.checkout()
    if folder is None:
        return None
    return _history(clone).resolve("HEAD")


def _fetch(provider: Provider, lock_seconds: int) -> bool:
    """Fetch one clone, and tell whether that brought anything."""
    with _failures(provider, "fetch", "update", lock_seconds):
        for _ in range(_ATTEMPTS):
            fetched = provider.fetch()
            if fetched is not False:
                return bool(fetched)
            # False is a failure or a lost lock. The fetch that holds the lock may have begun
            # before the push, so wait for it to end and then fetch again.
            _await_lock(provider, "update", lock_seconds)
        raise SaltRunnerError("the master's log has the reason")


def _await_lock(provider: Provider, lock_type: str, seconds: int) -> None:
    with provider.gen_lock(lock_type=lock_type, timeout=seconds, poll_interval=0.1):
        pass


@contextlib.contextmanager
def _failures(provider: Provider, action: str, lock_type: str, seconds: int) -> Iterator[None]:
    """Turn any error into one that names the remote, and holds no password."""
    name = f"{provider.role} remote '{provider.id}'"
    try:
        yield
        return
    except GitLockError:
        fault = (
            f"{name} stayed locked for {seconds} s. If no git process is running, run "
            f"'salt-run cache.clear_git_lock {provider.role} type={lock_type}'"
        )
    except Exception as exc:  # Each provider raises its own library's errors.
        fault = f"could not {action} {name}: {exc}"
    raise SaltRunnerError(_without_passwords(" ".join(fault.split()))) from None


def _without_passwords(text: str) -> str:
    """Drop the user too: it is often a token. Salt's function knows only http and https."""
    return re.sub(r"://(?!/)\S*@", "://", text)
