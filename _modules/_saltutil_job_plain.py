"""A call that does not wait: it syncs, sets the refresh off, and returns as stock does."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from salt.exceptions import CommandExecutionError, SaltException

from . import _saltutil_core_protocol as protocol
from ._saltutil_core_data import EventData
from ._saltutil_core_deadline import Deadline
from ._saltutil_core_faults import Failure
from ._saltutil_core_protocol import Request
from ._saltutil_job_guard import refuse_a_bad_push
from ._saltutil_job_plan import CallPlan, joined
from ._saltutil_job_refresh import Job
from ._saltutil_job_wait import find_daemon
from ._saltutil_salt_bus import fire
from ._saltutil_sync_install import Overtaken

if TYPE_CHECKING:
    from .saltutil import Invocation

log = logging.getLogger(__name__)

# How often a call that does not wait plans its sync. Each time, another sync has got through.
_MAX_PLANS = 5


class _Synced(NamedTuple):
    plan: CallPlan  # The last one.
    result: object


def run_plain(invocation: Invocation, job: Job) -> object:
    """Sync, set the refresh off, and return as stock does."""
    settings = invocation.settings
    events: dict[str, EventData] = {}
    try:
        plan, result = _sync(invocation, job, events)
        cause = Failure(plan.faults).public or None
        if cause:
            log.error("saltutil.%s deleted nothing: %s", invocation.name, cause)
        elif settings.notify:
            try:
                if _hand_over(invocation, job, plan.request()):
                    events.clear()
                    return result
            except CommandExecutionError as exc:
                cause = str(exc)
                log.error("saltutil.%s cannot follow the refresh: %s", invocation.name, cause)
        if settings.keep and settings.forces and events:
            # The hook would keep the last good grains and pillar through Salt's own events.
            forced = {**plan.request(), "keep": False, "notify": None}
            events[protocol.REQUEST] = protocol.stamped(forced, "")
    finally:
        # Also after an error: whatever was synced should get loaded, as with stock Salt.
        if events and not fire(invocation.opts, events.items()):
            log.debug("No minion daemon took the events of saltutil.%s", invocation.name)
    if settings.notify:
        notify_master(invocation, job, cause)
    return result


def _sync(invocation: Invocation, job: Job, events: dict[str, EventData]) -> _Synced:
    """Plan and install, and collect the *events* that stock would fire."""
    # A file that another sync has installed first is still new to this job, and a highstate
    # reloads its grains only if its sync reports some.
    result = None
    wanted: list[str] = []
    for _ in range(_MAX_PLANS):
        with contextlib.closing(CallPlan(invocation, job.caller, wanted=wanted)) as plan:
            try:
                _make(invocation, plan)
                if plan.unlisted:
                    wanted = [*wanted, *plan.unlisted]
                    continue
                result = joined(result, plan.result)
                planned = set(plan.sync.synced)
                refuse_a_bad_push(invocation, job, plan)
                events.update(plan.events)
                plan.sync.install()
                plan.note_success()
                return _Synced(plan, _without(result, planned.difference(plan.sync.synced)))
            except Overtaken:
                log.debug("Another sync came first. Planning saltutil.%s again", invocation.name)
    plan.sync.errors.append("other syncs on this minion kept changing its modules")
    refuse_a_bad_push(invocation, job, plan)
    events.update(plan.events)
    return _Synced(plan, _without(joined(result, plan.result), plan.sync.synced))


def _make(invocation: Invocation, plan: CallPlan) -> None:
    plan.open()
    if invocation.settings.on_loop:
        # On 3008 a file client on the daemon's loop hangs at its second request.
        Deadline(0).run(plan.make, "the sync")
    else:
        plan.make()


def _hand_over(invocation: Invocation, job: Job, request: Request) -> bool:
    """Leave the refresh, and telling the master, to the hook. False if it is not needed."""
    request["notify"] = f"saltutil.{invocation.name}"
    if invocation.settings.forces:
        request["keep"] = False
    if not request["steps"]:
        return False
    if invocation.settings.on_loop:  # Loading saltutil.py here has installed the hook.
        return fire(invocation.opts, [(protocol.REQUEST, protocol.stamped(request, ""))])
    # Without wait, the sync has no limit and uses up none.
    deadline = Deadline(invocation.settings.timeout)
    daemon = find_daemon(invocation.opts, deadline, job.caller.in_daemon)
    if daemon is None:
        return False
    with contextlib.closing(daemon):
        daemon.handshake.ensure_hook(
            of_any_build=True
        )  # Every release serves a request like this one.
        daemon.fire(request)
    return True


def notify_master(invocation: Invocation, job: Job, cause: str | None) -> None:
    """Send the event of ``notify_master``: a failure if there is a *cause*."""
    functions = invocation.functions
    event = protocol.master_event(invocation.opts["id"], f"saltutil.{invocation.name}", cause)

    def send() -> bool:
        if "event.fire_master" not in functions:
            return False
        return bool(functions["event.fire_master"](event["data"], event["tag"]))

    try:
        if job.caller.in_daemon:
            sent = fire(invocation.opts, [("fire_master", event)])
        else:
            sent = Deadline(max(job.deadline.left, 1)).run(send, "the master")
    except SaltException as exc:
        log.error("Sending %s: %s", event["tag"], exc)
        return
    if not sent:
        log.error("Could not send %s to the master", event["tag"])


def _without(result: object, names: Collection[str]) -> object:
    """Take the modules that did not arrive after all out of a stock function's result."""
    if isinstance(result, list):
        return [name for name in result if name not in names]
    if isinstance(result, dict):
        return {key: _without(value, names) for key, value in result.items()}
    return result
