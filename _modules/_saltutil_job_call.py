"""The way into a ``refresh_*`` or ``sync_*`` call, and the whole of one that does not wait."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from salt.exceptions import CommandExecutionError, SaltException, SaltInvocationError

from . import _saltutil_core_protocol as protocol
from ._saltutil_core_deadline import Deadline
from ._saltutil_core_protocol import Request
from ._saltutil_core_report import RENDER_FAILED, short_form
from ._saltutil_job_bus import fire
from ._saltutil_job_pending import pending
from ._saltutil_job_session import Session
from ._saltutil_job_stock import StockRun
from ._saltutil_job_wait import Wait
from ._saltutil_salt_logs import shorten_render_errors
from ._saltutil_sync_source import source_name

if TYPE_CHECKING:
    from .saltutil import Invocation

log = logging.getLogger(__name__)


def run(invocation: Invocation) -> object:
    """Carry out the call, and return its result."""
    settings = invocation.settings
    with Session(invocation) as session:
        try:
            if not settings.wait:
                return _start(session)
            session.job.caller.confirm()
            session.borrow_master()
            result = pending(session) if settings.dry_run else Wait(session).run()
        except SaltInvocationError:
            raise
        except Exception as exc:
            expected = isinstance(exc, SaltException)
            if RENDER_FAILED in str(exc):
                shorten_render_errors()
            if settings.notify:
                _notify(session, str(exc) if expected else f"an unexpected {type(exc).__name__}")
            if settings.wait and expected and not isinstance(exc, CommandExecutionError):
                raise CommandExecutionError(f"{source_name(session.opts)}: {exc}") from exc
            raise
        if settings.notify:
            _notify(session, None)
        return result


def _start(session: Session) -> object:
    """Sync, set the refresh off, and return as stock does."""
    name, settings, stock = session.invocation.name, session.settings, session.stock_run()
    try:
        # On 3008 a file client hangs at its second request if it is used from the daemon's loop.
        result = Deadline(0).run(stock.run, "the sync") if settings.on_loop else stock.run()
        synced = stock.finish(session.job.caller.choice)
        stock.sync.close()
        cause = "; ".join(synced.errors) or synced.kept_because
        if cause:
            log.error("saltutil.%s deleted nothing: %s", name, cause)
        elif settings.notify:
            try:
                if _hand_over(session, stock):
                    stock.events.clear()
                    return result
            except CommandExecutionError as exc:
                cause = str(exc)
                log.error("saltutil.%s cannot follow the refresh: %s", name, cause)
    finally:
        # Also after an error: whatever was synced should get loaded, as with stock Salt.
        if stock.events and not fire(session.opts, stock.events.items()):
            log.debug("No minion daemon took the events of saltutil.%s", name)
    if settings.notify:
        _notify(session, cause)
    return result


def _hand_over(session: Session, stock: StockRun) -> bool:
    """Leave the refresh, and telling the master, to the hook. False if it is not needed."""
    stock.confirm()
    request: Request = {**stock.request(), "notify": f"saltutil.{session.invocation.name}"}
    if not request["steps"]:
        return False
    if session.settings.on_loop:  # Loading saltutil.py here has installed the hook.
        return fire(session.opts, [(protocol.REQUEST, protocol.stamped(request, ""))])
    session.deadline.restart()  # Without wait, the sync has no limit and uses up none.
    link = session.connect()
    if link is not None:
        link.request(request)
    return link is not None


def _notify(session: Session, cause: str | None) -> None:
    opts, functions = session.opts, session.invocation.functions
    if cause and RENDER_FAILED in cause:
        cause = short_form(cause)
    event = protocol.master_event(opts["id"], f"saltutil.{session.invocation.name}", cause)

    def send() -> bool:
        known = "event.fire_master" in functions
        return known and bool(functions["event.fire_master"](event["data"], event["tag"]))

    try:
        if session.job.caller.in_daemon:
            sent = fire(opts, [("fire_master", event)])
        else:
            sent = Deadline(max(session.deadline.left, 1)).run(send, "the master")
    except SaltException as exc:
        log.error("Sending %s: %s", event["tag"], exc)
        return
    if not sent:
        log.error("Could not send %s to the master", event["tag"])
