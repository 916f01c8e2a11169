"""Where every ``refresh_*`` and ``sync_*`` call begins and ends, and all of a plain one.

A plain call does not wait: it syncs, sets the refresh off, and returns as stock does.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from salt.exceptions import CommandExecutionError, SaltException, SaltInvocationError

from . import _saltutil_core_expect as expect
from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_contract as contract
from ._saltutil_core_faults import Failure, Fault, keep_render_errors_out_of_logs
from ._saltutil_core_protocol import EventData, Request
from ._saltutil_core_timebox import Deadline
from ._saltutil_job_link import open_link
from ._saltutil_job_plan import CallPlan, joined
from ._saltutil_job_update import Job
from ._saltutil_job_waiting import WaitingCall
from ._saltutil_salt_bus import fire
from ._saltutil_salt_master import source_name
from ._saltutil_salt_minion import has_resources
from ._saltutil_sync_install import Overtaken

if TYPE_CHECKING:
    from .saltutil import Invocation

log = logging.getLogger(__name__)

# How often a call that does not wait plans its sync. Each time, another sync has got through.
_MAX_PLANS = 5


def run(invocation: Invocation) -> object:
    """Carry out any call, and return its result."""
    settings = invocation.settings
    job = Job(invocation.opts, invocation.proxy, Deadline(settings.timeout))
    try:
        contract.require(*_needs(invocation, job))
        if not settings.wait:
            return _start(invocation, job)
        result = _wait(invocation, job)
    except SaltInvocationError:
        raise
    except Exception as exc:
        failure = _explained(exc, invocation)
        if failure and failure.is_misfit and not settings.insists:
            raise  # The call is made again, as stock would make it.
        if settings.notify:
            cause = failure.public if failure else f"an unexpected {type(exc).__name__}"
            _notify_master(invocation, job, cause)
        if failure is None or not (settings.wait or settings.notify):
            raise
        # A rollout passes the text on to its result and its events.
        if settings.served is not None:
            raise CommandExecutionError(failure.public) from exc
        if str(failure) != failure.public:
            keep_render_errors_out_of_logs()
        raise CommandExecutionError(str(failure)) from exc
    if settings.notify:
        _notify_master(invocation, job, None)
    return result


def _wait(invocation: Invocation, job: Job) -> object:
    settings = invocation.settings
    with WaitingCall(invocation, job) as call:
        try:
            return call.run()
        except CommandExecutionError as exc:
            if not settings.on_the_side:
                raise
            # Such as grains.setval, which has done its own work by now, and would pass on stock
            # Salt. The pillar may be broken only until the next state has set another grain.
            cause = Failure.of(exc).public
            log.error("Going on, although saltutil.%s has failed: %s", invocation.name, cause)
        if call.has_asked_daemon:
            return call.result_so_far
    plain = invocation._replace(settings=settings._replace(wait=False, lenient=False))
    return _start(plain, job)


def _needs(invocation: Invocation, job: Job) -> Iterator[contract.Capability]:
    """Yield what a call relies on besides the core."""
    settings = invocation.settings
    if invocation.syncs:
        yield contract.SYNC
    if not settings.wait:
        return
    if job.continues:
        yield contract.JOB
    if invocation.syncs or expect.synced_names(settings.expect):
        yield contract.TRIAL
    if invocation.name.endswith("_resources") or has_resources(invocation.opts, invocation.pillar):
        yield contract.RESOURCES


def _explained(exc: Exception, invocation: Invocation) -> Failure | None:
    """Say whose fault an error is. None if it may be ours."""
    if isinstance(exc, CommandExecutionError):
        return Failure.of(exc)
    if isinstance(exc, SaltException):
        return Failure([Fault(f"{source_name(invocation.opts)}: {exc}")])
    if isinstance(exc, OSError):
        return Failure([Fault(f"this machine reports an error: {exc}")])
    return None


def _start(invocation: Invocation, job: Job) -> object:
    """Sync, set the refresh off, and return as stock does."""
    settings = invocation.settings
    events: dict[str, EventData] = {}
    try:
        plan, result = _sync_at_once(invocation, job, events)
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
    finally:
        # Also after an error: whatever was synced should get loaded, as with stock Salt.
        if events and not fire(invocation.opts, events.items()):
            log.debug("No minion daemon took the events of saltutil.%s", invocation.name)
    if settings.notify:
        _notify_master(invocation, job, cause)
    return result


def _sync_at_once(
    invocation: Invocation, job: Job, events: dict[str, EventData]
) -> tuple[CallPlan, object]:
    """Plan and install without judging. Return the last plan and the result; collect *events*."""
    # A file that another sync has installed first is still new to this job, and a highstate
    # reloads its grains only if its sync reports some.
    result = None
    for _ in range(_MAX_PLANS):
        with contextlib.closing(CallPlan(invocation, job.caller)) as plan:
            try:
                plan.open()
                if invocation.settings.on_loop:
                    # On 3008 a file client on the daemon's loop hangs at its second request.
                    Deadline(0).run(plan.make, "the sync")
                else:
                    plan.make()
                result = joined(result, plan.result)
                planned = set(plan.sync.synced)
                plan.sync.install()
                return plan, _without(result, planned.difference(plan.sync.synced))
            except Overtaken:
                log.debug("Another sync came first. Planning saltutil.%s again", invocation.name)
            finally:
                events.update(plan.events)
    plan.sync.errors.append("other syncs on this minion kept changing its modules")
    return plan, _without(result, plan.sync.synced)


def _hand_over(invocation: Invocation, job: Job, request: Request) -> bool:
    """Leave the refresh, and telling the master, to the hook. False if it is not needed."""
    request["notify"] = f"saltutil.{invocation.name}"
    if not request["steps"]:
        return False
    if invocation.settings.on_loop:  # Loading saltutil.py here has installed the hook.
        return fire(invocation.opts, [(protocol.REQUEST, protocol.stamped(request, ""))])
    # Without wait, the sync has no limit and uses up none.
    deadline = Deadline(invocation.settings.timeout)
    link = open_link(invocation.opts, deadline, job.caller.in_daemon)
    if link is None:
        return False
    with contextlib.closing(link):
        link.ensure_hook(of_any_build=True)  # Every release serves a request like this one.
        link.request(request)
    return True


def _notify_master(invocation: Invocation, job: Job, cause: str | None) -> None:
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
