"""Refresh the daemon, and the calling job beside it: a job has its own pillar, grains and loaders.

Fetching changes nothing, so a call that fails leaves the job as it was. The job switches last.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from salt.exceptions import CommandExecutionError
from salt.loader.lazy import LazyLoader

from . import _saltutil_core_protocol as protocol
from ._saltutil_core_changes import changed_keys, differs, fingerprint, snapshot
from ._saltutil_core_data import Changes, Compiled, Grains, Opts, Pillar, View
from ._saltutil_core_deadline import Deadline
from ._saltutil_core_faults import Failure
from ._saltutil_core_protocol import Done, Request
from ._saltutil_core_reading import GrainsPillarLoop, Reading
from ._saltutil_job_wait import Daemon, find_daemon
from ._saltutil_salt_grains import READING_GRAINS, read_grains
from ._saltutil_salt_imports import renew_imports, restart_needed
from ._saltutil_salt_loader import connection_module
from ._saltutil_salt_master import has_master, source_name
from ._saltutil_salt_pillar import (
    SENDING_NEW_GRAINS,
    as_secret,
    compile_views,
    grains_for_job,
    settle,
)
from ._saltutil_salt_stack import Caller
from ._saltutil_salt_tree import Tree

log = logging.getLogger(__name__)

_ONLY_THE_DAEMON = "The minion daemon has got the new data, but this job has not"


class Refreshed(NamedTuple):
    answers: list[Done]  # One per master, or none without a daemon.
    changes: list[Changes]  # Only if the request asks for details.
    in_run: Changes  # What has changed for the innermost state run, if a state has called.


def compiles(request: Request) -> bool:
    return protocol.PILLAR in request["steps"]


def reads_grains(request: Request) -> bool:
    return compiles(request) or protocol.MODULES in request["steps"]


class Job:
    """The job on this thread's stack. *opts* and *proxy* are the calling loader's."""

    def __init__(self, opts: Opts, proxy: object, deadline: Deadline) -> None:
        self.caller = Caller(opts)
        self.deadline = deadline
        # What this call's trials and compiles have announced since the master last had the live
        # grains. A child process that is killed returns nothing, but it has announced this.
        self._activities: list[str] = []
        self._opts = opts
        self._proxy = proxy if isinstance(proxy, LazyLoader) else None
        self._scopes = self.caller.continuing

    @property
    def continues(self) -> bool:
        """Tell whether anything runs after this call that could read pillar or grains."""
        return bool(self._scopes)

    @property
    def origin(self) -> str | None:
        """Name the master that sent this job, if one did."""
        if self.caller.daemon_opts is None:
            return None
        return str(self.caller.daemon_opts["master"])

    @property
    def has_own_pillarenv(self) -> bool:
        usual = self.caller.outside.opts.get("pillarenv")
        return any(scope.opts.get("pillarenv") != usual for scope in self._scopes)

    @property
    def has_own_pillar(self) -> bool:
        """Tell whether this job has a pillar that the daemon never gets."""
        return self.has_own_pillarenv or any(scope.override for scope in self._scopes)

    def views(self) -> list[View]:
        """Return the view of each scope that continues, innermost first."""
        return [scope.view() for scope in self._scopes]

    def tree(self, folder: str | None = None) -> Tree:
        return Tree(self._opts, self._proxy, self.deadline, folder, self._activities)

    @property
    def proxy_module(self) -> dict[str, Any] | None:
        return connection_module(self._proxy, self._opts) if self._proxy is not None else None

    def read_grains(self, force: bool) -> GrainsPillarLoop:
        """Read the grains with the live code. Raise if no pillar could make them whole."""

        def read(pillar: Pillar) -> Reading:
            tree = self.tree()
            return tree.run_with_proxy(read_grains, pillar, force, waiting_for=READING_GRAINS)

        loop = GrainsPillarLoop(read, self._opts.get("pillar") or {})
        if loop.reading.certain_fault:
            raise Failure([loop.reading.certain_fault])
        return loop

    def refresh(self, daemon: Daemon | None, request: Request, data: Compiled | None) -> Refreshed:
        """Return once the daemon and the job are up to date. *data* may be in hand already."""
        if self.continues and request["new_code"] and (cause := restart_needed(self._opts)):
            raise CommandExecutionError(cause)
        answers: list[Done] = []
        if not reads_grains(request):
            data = None
        must_fetch = data is None and self.continues and reads_grains(request)
        if must_fetch and daemon is not None:
            data, answers = self._fetch_beside_daemon(daemon, request)
        elif must_fetch:
            data = self._fetch_pillars(self._fetch_grains(request), request, None)
        elif daemon is not None:
            answers = daemon.refresh(request, self.origin)
        for answer in answers:
            if answer["outcome"] != protocol.FRESH:
                log.warning("Master %s was left out: %s", answer["name"], answer["cause"])
        if compiles(request):
            self._activities.clear()
        changes = [answer["changed"] for answer in answers]
        own_changes = self._switch(data, request)
        in_run = own_changes[0] if self.caller.running_state else {}
        return Refreshed(answers, changes + own_changes, in_run)

    def resend_grains(self) -> None:
        """See to it that the master holds the minion's grains, and not those of a trial.

        It stores the grains of every compile, and ``salt -G`` and ``mine.get`` go by them.
        """
        if SENDING_NEW_GRAINS not in self._activities or not has_master(self._opts):
            return
        self._activities.clear()
        # After a timeout there is still a moment to ask the daemon, but none to wait for it.
        deadline = Deadline(max(self.deadline.left, 1))
        daemon = find_daemon(self._opts, deadline, self.caller.in_daemon)
        if daemon is None:
            held = self._opts["grains"]
            views = [self.caller.outside.view()]
            deadline.run(
                lambda: compile_views(self._opts, held, views, clean_cache=True),
                f"{source_name(self._opts)}, which is slow or down",
            )
            return
        # Only the daemon knows which grains it holds by now.
        with contextlib.closing(daemon):
            daemon.handshake.ensure_hook()
            daemon.fire(Request(steps=[protocol.PILLAR], resend_grains=True))
            if self.deadline.left:
                daemon.block(self.origin)

    def try_to_resend_grains(self) -> None:
        """Do that for a call whose own outcome matters more."""
        try:
            self.resend_grains()
        except CommandExecutionError as exc:
            log.error("The master may target this minion by grains that it lacks: %s", exc)

    def _fetch_beside_daemon(self, daemon: Daemon, request: Request) -> tuple[Compiled, list[Done]]:
        """Refresh both, so that the master ends up targeting by the daemon's pillar.

        Before 3008.7 it targets by the pillar that it compiled last. Where the job's is likely to
        differ, the job goes first. Otherwise both compile at once, and the daemon again if they
        do differ.
        """
        try:
            # First, because a grain that hangs would block the daemon, and this job's return too.
            loop = self._fetch_grains(request)
        except CommandExecutionError:
            # Ask the daemon anyway, so that hook_status reports the kept grains.
            if self.deadline.left:
                is_staged = request["keep"] and not request["at_once"]
                steps = [protocol.MODULES] if is_staged else request["steps"]
                daemon.refresh({**request, "steps": steps}, self.origin)
            raise
        if self.has_own_pillarenv or not compiles(request):
            data = self._fetch_pillars(loop, request, daemon)
            return data, daemon.refresh(request, self.origin)

        daemon.fire({**request, "fingerprint": True})
        try:
            data = self._fetch_pillars(loop, request, daemon)
        except CommandExecutionError as exc:
            if not self.deadline.left:
                raise
            daemon.block(self.origin)  # This raises if the daemon has failed too, as is usual.
            raise Failure(Failure.of(exc).faults, [_ONLY_THE_DAEMON]) from exc
        first = daemon.block(self.origin)
        if fingerprint(data.last, daemon.fingerprint_key) in [
            answer.get("fingerprint") for answer in first
        ]:
            return data, first
        second = daemon.refresh(request, self.origin)
        # It was the first of the two refreshes that brought the changes.
        changed_first = {answer["name"]: answer["changed"] for answer in first}
        for answer in second:
            for kind, keys in changed_first.get(answer["name"], {}).items():
                answer["changed"].setdefault(kind, []).extend(keys)
        return data, second

    def _fetch_grains(self, request: Request) -> GrainsPillarLoop:
        loop = self.read_grains(request["force_refresh"])
        if loop.reading.fault and not compiles(request):
            raise Failure([loop.reading.fault])
        return loop

    def _fetch_pillars(
        self, loop: GrainsPillarLoop, request: Request, daemon: Daemon | None
    ) -> Compiled:
        if not compiles(request):
            return Compiled(grains_for_job(loop.reading.grains, self._opts), [], {})
        views = self.views()

        def compile_from(grains: Grains) -> Compiled:
            if differs("grains", self._opts["grains"], grains):
                self._activities.append(SENDING_NEW_GRAINS)
            return self.deadline.run(
                lambda: compile_views(self._opts, grains, views, request["clean_cache"]),
                f"this job's pillar from {source_name(self._opts)}, which is slow or down",
                daemon.listener.check if daemon else None,
            )

        return settle(self._opts, loop, compile_from, request["lenient"])

    def _switch(self, data: Compiled | None, request: Request) -> list[Changes]:
        """Give the job *data* and the code on disk. Name each scope's changes, if anybody asks."""
        if self.continues and (cause := renew_imports(self._opts)) and request["new_code"]:
            raise CommandExecutionError(cause)
        own_process = not self.caller.in_daemon or self._opts.get("multiprocessing", True)
        changes = []
        for index, scope in enumerate(self._scopes):
            fresh = _share(self._opts, data, index, scope.roster_grains())
            if request["details"] or (index == 0 and self.caller.running_state):
                held = {kind: scope.opts.get(kind) for kind in fresh}
                changes.append(changed_keys(snapshot(held), snapshot(fresh)))
            scope.switch(fresh, own_process)
        # The rest of this call goes by the innermost scope.
        roster_grains = self._scopes[0].roster_grains() if self.continues else {}
        self._opts.update(_share(self._opts, data, 0, roster_grains))
        return changes


def _share(
    opts: Opts, data: Compiled | None, index: int, roster_grains: Grains
) -> dict[str, Mapping[str, object]]:
    """Return the ``grains`` and the ``pillar`` of one scope, as far as they were fetched."""
    if data is None:
        return {}
    share: dict[str, Mapping[str, object]] = {"grains": {**data.grains, **roster_grains}}
    if data.pillars:
        share["pillar"] = as_secret(opts, data.pillars[index])
    return share
