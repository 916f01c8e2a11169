"""Fetch the remotes of gitfs and git_pillar so that a failure shows.

Salt's ``fileserver.update`` only logs a fetch that failed or lost the lock, and its
``git_pillar.update`` fetches one branch of an ``__env__`` remote. So this asks each remote.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import salt.fileserver.gitfs
import salt.payload
import salt.pillar.git_pillar
import salt.utils.atomicfile
import salt.utils.event
import salt.utils.gitfs
import salt.utils.url
from salt.exceptions import GitLockError, SaltRunnerError

GITFS_NAMES = ("git", "gitfs")
# One of salt.utils.gitfs's providers.
Remote = Any

_ATTEMPTS = 3
_LOCK_SECONDS = 120


def uses_gitfs(opts: dict[str, Any]) -> bool:
    return any(name in GITFS_NAMES for name in opts["fileserver_backend"])


def pillar_configs(opts: dict[str, Any]) -> list[object]:
    sources = opts.get("ext_pillar") or ()
    return [source["git"] for source in sources if isinstance(source, dict) and "git" in source]


def fetch_all(opts: dict[str, Any], commit: str | None, timeout: float) -> None:
    """Return once every remote is fetched, and one of them has *commit* if that is given."""
    lock_seconds = math.ceil(timeout or _LOCK_SECONDS)
    remotes = _fetch_gitfs(opts, lock_seconds) if uses_gitfs(opts) else []
    for config in pillar_configs(opts):
        for remote in _pillar_remotes(opts, config):
            _fetch(remote, lock_seconds)
            remotes.append(remote)
    if commit and not any(_has(remote, commit) for remote in remotes):
        raise SaltRunnerError(
            f"no gitfs or git_pillar remote has commit {commit} after a fetch; was it pushed?"
        )


def _fetch_gitfs(opts: dict[str, Any], lock_seconds: int) -> list[Remote]:
    gitfs = salt.utils.gitfs.GitFS(
        opts,
        opts["gitfs_remotes"],
        per_remote_overrides=salt.fileserver.gitfs.PER_REMOTE_OVERRIDES,
        per_remote_only=salt.fileserver.gitfs.PER_REMOTE_ONLY,
    )
    changed = False
    try:
        for remote in gitfs.remotes:
            changed |= _fetch(remote, lock_seconds)
    finally:
        # The master renews this list only when its own fetch brings news, and now it will not.
        with salt.utils.atomicfile.atomic_open(gitfs.env_cache, "wb") as file:
            file.write(salt.payload.dumps(gitfs.envs(ignore_cache=True)))
    if changed and opts.get("fileserver_events"):
        with salt.utils.event.get_master_event(opts, opts["sock_dir"], listen=False) as events:
            events.fire_event({"changed": True, "backend": "gitfs"}, "salt/fileserver/gitfs/update")
    return list(gitfs.remotes)


def _pillar_remotes(opts: dict[str, Any], config: object) -> Iterator[Remote]:
    """Yield each clone. An ``__env__`` remote has one for each branch that a minion has used."""

    def remotes(pillarenv: str | None) -> Sequence[Remote]:
        pillar = salt.utils.gitfs.GitPillar(
            {**opts, "pillarenv": pillarenv, "saltenv": None},
            config,
            per_remote_overrides=salt.pillar.git_pillar.PER_REMOTE_OVERRIDES,
            per_remote_only=salt.pillar.git_pillar.PER_REMOTE_ONLY,
            global_only=salt.pillar.git_pillar.GLOBAL_ONLY,
        )
        return list(pillar.remotes)

    for remote in remotes(None):
        yield remote
        if remote.branch == "__env__":
            own = remote.get_cache_basename()
            root = remote.get_salt_working_dir().removesuffix(own)
            branches = [os.path.relpath(path, root) for path, subs, _ in os.walk(root) if not subs]
            for branch in sorted(set(branches) - {own}):
                yield from (each for each in remotes(branch) if each.id == remote.id)


def _fetch(remote: Remote, lock_seconds: int) -> bool:
    """Fetch one remote, and tell whether that brought anything."""
    name = f"{remote.role} remote '{remote.id}'"
    for _ in range(_ATTEMPTS):
        try:
            fetched = remote.fetch()
            if fetched is not False:
                return bool(fetched)
            # False is a failure or a lost lock. The fetch that holds the lock may have begun
            # before the push, so wait for it to end and then fetch again.
            with remote.gen_lock(lock_type="update", timeout=lock_seconds, poll_interval=0.1):
                pass
        except GitLockError:
            _fail(
                f"{name} stayed locked for {lock_seconds} s. If no fetch is running, run "
                f"'salt-run cache.clear_git_lock {remote.role} type=update'"
            )
        except Exception as exc:  # Each provider raises its own library's errors.
            _fail(f"could not fetch {name}: {exc}")
    _fail(f"could not fetch {name}; the master's log has the reason")


def _fail(message: str) -> NoReturn:
    """Raise *message* as one line, without the passwords in its URLs."""
    redact = salt.utils.url.redact_http_basic_auth
    raise SaltRunnerError(" ".join(map(redact, message.split()))) from None


def _has(remote: Remote, commit: str) -> bool:
    # The gitcli provider accepts any full hash unseen, but has to look a shortened one up.
    spellings = [commit, commit[:-1]] if len(commit) in (40, 64) else [commit]
    try:
        return all(remote.get_tree_from_sha(each) is not None for each in spellings)
    except ValueError:  # GitPython says so about a full hash that it lacks.
        return False
