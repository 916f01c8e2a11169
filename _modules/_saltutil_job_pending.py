"""Find out what a waiting call would change, and change nothing in the daemon or its modules."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import TypeVar

from salt.exceptions import CommandExecutionError

from . import _saltutil_core_protocol as protocol
from ._saltutil_core_deadline import can_fork
from ._saltutil_core_expect import is_synced_name
from ._saltutil_core_protocol import Changes, Hello, Snapshot
from ._saltutil_core_report import changed_keys, snapshot
from ._saltutil_core_types import Opts
from ._saltutil_job_session import Session
from ._saltutil_job_update import sound_pillar, volatile_grains, whole_grains
from ._saltutil_salt_grains import read_grains
from ._saltutil_salt_imports import switch_code
from ._saltutil_salt_loader import copy_opts, unmet_matches
from ._saltutil_salt_trial import try_loading
from ._saltutil_sync_loading import Loading
from ._saltutil_sync_source import source_name

T = TypeVar("T")

# These differ between the daemon and a salt-call in somebody's shell.
_SHELL_GRAINS = "cwd gid groupname locale_info path pythonexecutable shell systempath uid username"


def pending(session: Session) -> Changes:
    """Name what the session's function would change. Raise where it would fail."""
    opts, proxy, conditions = session.opts, session.job.proxy, session.settings.expect
    opts["grains_cache"] = False  # Salt would otherwise delete that cache, and write it anew.
    held, key = _held_by_daemon(session)
    live = opts["extension_modules"]
    copy = _copy_of(session, live) if session.invocation.syncs else None
    stock = session.stock_run(copy)
    session.in_time(stock)
    stock.confirm()
    request, synced = stock.request(), stock.finish(None)
    if cause := "; ".join(synced.errors) or synced.kept_because:
        raise CommandExecutionError(cause)
    modules = sorted({*synced.synced, *synced.removed})
    # New code can be tried only in a child process. A thread would leave it in the daemon.
    folder = copy if copy and modules and can_fork() else live

    def apart(work: Callable[[Opts], T], waiting_for: str) -> T:
        return session.deadline.run_apart(lambda: work(_with_code(opts, folder)), waiting_for)

    loading = Loading(folder, synced.forms, [*filter(is_synced_name, conditions)])
    if folder == copy or not modules:
        loading.check(
            opts, lambda names: apart(lambda own: try_loading(own, proxy, names), "modules to load")
        )
    if errors := loading.errors(by_data=False):
        raise CommandExecutionError("; ".join(errors))
    # The daemon compiles with its own environments, whatever state run this call is part of.
    future = copy_opts(opts)
    future.update({k: session.job.caller.outside.opts.get(k) for k in ("saltenv", "pillarenv")})
    force = request["force_refresh"]
    reading = apart(lambda own: read_grains(own, proxy, force, remember=False), "the grains")
    future["grains"] = grains = whole_grains(reading, opts)
    compiles = protocol.PILLAR in request["steps"]
    if compiles:
        work = functools.partial(sound_pillar, future, grains, request["clean_cache"])
        source = f"the pillar from {source_name(opts)}, which is slow or down"
        future["pillar"] = session.deadline.run(work, source)
    changed = changed_keys(held, snapshot(future, key))
    if not session.job.caller.in_daemon:
        changed["grains"] = [
            name for name in changed["grains"] if name not in _SHELL_GRAINS.split()
        ]
    if changed["grains"]:
        volatile = apart(lambda own: volatile_grains(own, proxy), "the grains")
        changed["grains"] = [name for name in changed["grains"] if name not in volatile]
    result = {**changed, **({} if compiles else {"pillar": []}), "modules": modules}
    if conditions:
        matches = [each for each in conditions if not is_synced_name(each)]
        result["unmet"] = [*loading.unmet(), *unmet_matches(future, matches)]
    return result


def _copy_of(session: Session, folder: str) -> str:
    """Copy the synced modules until the session ends, so that a real sync can run on them."""
    parent = tempfile.mkdtemp(prefix="saltutil-wait-", dir=session.opts["cachedir"])
    # The errors are ignored because a sync that timed out may still be writing there.
    session.callback(shutil.rmtree, parent, ignore_errors=True)
    copy = os.path.join(parent, "extmods")
    if os.path.isdir(folder):
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("__pycache__", ".sync-*"))
    return copy


def _with_code(opts: Opts, folder: str) -> Opts:
    own = copy_opts(opts)
    if can_fork():
        switch_code(own, folder)
    return own


def _held_by_daemon(session: Session) -> tuple[Snapshot, bytes]:
    """Return a snapshot of what the daemon holds, or else the job, and that snapshot's key."""
    link, caller = session.daemon, session.job.caller
    if link is None:
        return snapshot(caller.outside.opts), b""

    def ask() -> Snapshot | None:
        try:
            return _snapshot_in(link.probe(snapshot=True), str(session.opts["master"]))
        except TimeoutError:
            raise session.deadline.expired("the minion daemon, which does not answer") from None

    held = ask()
    if held is None and caller.daemon_opts is not None:  # A look need not install the hook.
        return snapshot(caller.daemon_opts), b""
    if held is None:
        session.connect()
        held = ask()
    if held is None:
        raise CommandExecutionError("the daemon's hook is of an older release; call again")
    return held, link.key


def _snapshot_in(hello: Hello | None, master: str) -> Snapshot | None:
    if hello is None:
        return None
    return min(hello["masters"], key=lambda each: each["name"] != master).get("snapshot")
