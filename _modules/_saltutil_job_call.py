"""Where ``saltutil.py`` hands over every sync, and every refresh that waits or notifies.

A waiting call goes on in ``job_steps``, and any other in ``job_plain``. Whatever fails in either is
put into words for the caller here.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from salt.exceptions import CommandExecutionError, SaltException, SaltInvocationError

from . import _saltutil_core_expect as expect
from . import _saltutil_salt_contract as contract
from ._saltutil_core_deadline import Deadline
from ._saltutil_core_faults import Failure, Fault, keep_render_errors_out_of_logs
from ._saltutil_job_plain import notify_master, run_plain
from ._saltutil_job_refresh import Job
from ._saltutil_job_steps import WaitingCall
from ._saltutil_salt_master import source_name
from ._saltutil_salt_resources import has_resources

if TYPE_CHECKING:
    from .saltutil import Invocation

log = logging.getLogger(__name__)


def run(invocation: Invocation) -> object:
    """Carry out any call, and return its result."""
    settings = invocation.settings
    job = Job(invocation.opts, invocation.proxy, Deadline(settings.timeout))
    try:
        contract.require(*_needs(invocation, job))
        if not settings.wait:
            return run_plain(invocation, job)
        result = _wait(invocation, job)
    except SaltInvocationError:
        raise
    except Exception as exc:
        failure = _explained(exc, invocation)
        if failure and failure.is_unsupported and not settings.is_explicit:
            raise  # The call is made again, as stock would make it.
        if settings.notify:
            cause = failure.public if failure else f"an unexpected {type(exc).__name__}"
            notify_master(invocation, job, cause)
        if failure is None or not (settings.wait or settings.notify or settings.guards):
            raise
        if job.caller.choice:
            return job.caller.choice.fail(failure.public)
        # A rollout passes the text on to its result and its events.
        if settings.served is not None:
            raise CommandExecutionError(failure.public) from exc
        if str(failure) != failure.public:
            keep_render_errors_out_of_logs()
        raise CommandExecutionError(str(failure)) from exc
    if settings.notify:
        notify_master(invocation, job, None)
    return result


def _wait(invocation: Invocation, job: Job) -> object:
    settings = invocation.settings
    with WaitingCall(invocation, job) as call:
        try:
            return call.run()
        except CommandExecutionError as exc:
            if not settings.is_side_effect:
                raise
            # Such as grains.setval, which has done its own work by now, and would pass on stock
            # Salt. The pillar may be broken only until the next state has set another grain.
            cause = Failure.of(exc).public
            log.error("Going on, although saltutil.%s has failed: %s", invocation.name, cause)
        if call.has_asked_daemon:
            return call.result_so_far
    plain = invocation._replace(settings=settings._replace(wait=False, waits_by_option=False))
    return run_plain(plain, job)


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
