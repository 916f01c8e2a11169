"""Bring the master up to date: its remotes, its file lists and its own modules."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections.abc import Collection
from typing import Any, NamedTuple

import salt.fileserver
from salt.exceptions import SaltInvocationError

from . import _rollout_extmods as extmods
from . import _rollout_git as git
from ._rollout_arguments import Settings
from ._rollout_plan import Served

# A list that has been locked for longer was left by a process that died.
_LIST_LOCK_SECONDS = 30


class Prepared(NamedTuple):
    served: Served
    changes: extmods.Changes


def check(opts: dict[str, Any], settings: Settings) -> None:
    """Refuse the arguments that this master's configuration rules out."""
    if settings.commit and not git.uses_gitfs(opts) and not git.pillar_configs(opts):
        raise SaltInvocationError("commit needs gitfs or git_pillar, and this master uses neither")


def prepare(opts: dict[str, Any], settings: Settings, stock_functions: Collection[str]) -> Prepared:
    """Return once the master serves, and compiles pillar with, all that was pushed before."""
    git.fetch_all(opts, settings.commit, settings.timeout)
    server = salt.fileserver.Fileserver(opts)
    if others := [name for name in opts["fileserver_backend"] if name not in git.GITFS_NAMES]:
        server.update(back=others)
    _clear_file_lists(opts, server)
    environments = sorted(server.envs(), key=lambda name: (name != "base", name))
    served = Served(environments, _holder(server, environments, "_modules/saltutil.py"))
    # The master has one set of modules, from base, whichever environment is rolled out.
    if "base" not in environments:
        return Prepared(served, extmods.Changes())
    forms = extmods.forms(stock_functions)
    if _holder(server, environments, "_runners/saltutil_rollout.py") not in ("base", None):
        forms.remove("runners")  # They came from another environment, and this one would go.
    return Prepared(served, extmods.sync(opts, server, forms))


def _holder(server: Any, environments: list[str], path: str) -> str | None:
    """Name the first environment that serves *path*."""
    return next((env for env in environments if server.find_file(path, env)["path"]), None)


def _clear_file_lists(opts: dict[str, Any], server: Any) -> None:
    folder = os.path.join(glob.escape(opts["cachedir"]), "file_lists")
    # A worker that began its list before the push would save it after we have cleared it.
    for lock in glob.glob(os.path.join(folder, "*", ".*.w")):
        with contextlib.suppress(FileNotFoundError):
            made = os.stat(lock).st_mtime
            while os.stat(lock).st_mtime == made and 0 <= time.time() - made < _LIST_LOCK_SECONDS:
                time.sleep(0.02)
    # The lists of gitfs are filed under that name, even where the configuration calls it "git".
    backends = [*opts["fileserver_backend"], *(["gitfs"] if git.uses_gitfs(opts) else [])]
    server.clear_file_list_cache({"saltenv": None, "fsbackend": backends})
