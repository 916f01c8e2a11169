"""One rollout from start to end, and what a person at the terminal sees of it."""

from __future__ import annotations

import contextlib
import functools
import logging
import signal
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TextIO

import salt.output
from salt.exceptions import SaltException

from . import _rollout_master as master
from . import _rollout_report as report
from ._rollout_arguments import Settings, parse
from ._rollout_bus import SaltBus
from ._rollout_fleet import Fleet, Patience
from ._rollout_window import Outcome, Window

log = logging.getLogger(__name__)


def run(
    opts: dict[str, Any],
    stock_functions: Collection[str],
    tag: str | None,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> report.Result:
    """Roll out, and return the result. All errors go into it: Salt exits 0 on a TypeError."""
    from_salt_run = opts.get("fun") == "saltutil.rollout"
    watched = from_salt_run and not opts.get("quiet") and not opts.get("async")
    # With an outputter, standard output belongs to the result alone.
    wants_data = bool(opts.get("output") or opts.get("output_file"))
    screen = (sys.stderr if wants_data else sys.stdout) if watched else None
    try:
        settings = parse(args, kwargs, opts.get("arg", ()) if from_salt_run else ())
        master.check(opts, settings)
        with _Interrupt().handled() as interrupt, contextlib.closing(SaltBus(opts)) as bus:
            progress = functools.partial(_progress, bus, tag, screen)
            fleet = Fleet(settings, bus, _patience(opts), progress)
            result = _roll_out(opts, settings, stock_functions, fleet, interrupt)
    except Exception as exc:
        result = report.result({}, error=_explained(exc))
    except KeyboardInterrupt:
        result = report.result({}, error="interrupted")
    summary = str(result["summary"])
    if screen is sys.stdout:
        # The reader has seen a line for each minion, and the whole result would bury the failures.
        return {"retcode": result["retcode"], "summary": summary}
    if screen:
        _show(summary, screen)
    elif result["retcode"] or result["warning"]:
        # A reactor drops the result, so this may be the only sign of the trouble.
        log.warning("saltutil.rollout: %s", summary)
    return result


def _roll_out(
    opts: dict[str, Any],
    settings: Settings,
    stock_functions: Collection[str],
    fleet: Fleet,
    interrupt: _Interrupt,
) -> report.Result:
    prepared, error = None, None
    try:
        # Behind a syndic are minions that the master cannot list.
        if fleet.window.total or opts["order_masters"]:
            prepared = master.prepare(opts, settings, stock_functions)
            interrupt.at_once = False
            fleet.run(prepared.served, lambda: interrupt.asked)
    except KeyboardInterrupt:
        interrupt.asked = True
    except Exception as exc:
        error = _explained(exc)
    interrupt.at_once = False
    if error or interrupt.asked:
        fleet.abandon("interrupted" if interrupt.asked else "there was an error on the master")
    return report.result(
        fleet.window.final_outcomes(),
        test=settings.test,
        error=error,
        stopped=fleet.window.closed_because,
        master=prepared.changes if prepared else None,
    )


def _explained(exc: Exception) -> str:
    if isinstance(exc, (SaltException, OSError)) and str(exc):
        return str(exc)
    log.error("saltutil.rollout hit an unexpected error", exc_info=exc)
    return f"an unexpected {type(exc).__name__}; see the master's log"


def _patience(opts: dict[str, Any]) -> Patience:
    """Give a silent minion as long as the ``salt`` command does."""
    gather = opts["gather_job_timeout"]
    syndics = opts["timeout"] + opts["syndic_wait"] if opts["order_masters"] else 0
    return Patience(roll_call=opts["timeout"] + gather, after_timeout=gather, unexpected=syndics)


def _progress(
    bus: SaltBus, tag: str | None, screen: TextIO | None, minion: str, ended: Outcome, of: Window
) -> None:
    """Fire a progress event. Salt's own helper would print it too, and spoil ``--out=json``."""
    message = f"[{len(of.outcomes)}/{of.total}] {report.line(minion, ended)}"
    if tag:
        bus.fire(f"{tag}/progress", {"message": message, "id": minion, "status": ended.status})
    if screen:
        _show(message, screen)


def _show(text: str, screen: TextIO) -> None:
    """Print to the terminal. One that is gone, or lacks a letter, must not end the rollout."""
    with contextlib.suppress(OSError, UnicodeError):
        print(salt.output.strip_esc_sequence(text), file=screen, flush=True)


class _Interrupt:
    """Takes over Ctrl-C and SIGTERM, on which salt-run would exit 0 and say nothing.

    While minions are working, the first signal only sets ``asked``, so that the rollout stops
    at a point where it knows how each of them stands.
    """

    def __init__(self) -> None:
        self.asked, self.at_once = False, True

    @contextlib.contextmanager
    def handled(self) -> Iterator[_Interrupt]:
        # Only the main thread can set handlers, and the reactor runs its runners in others.
        in_main = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as restore:
            for number in (signal.SIGINT, signal.SIGTERM) if in_main else ():
                if signal.getsignal(number) is not signal.SIG_IGN:
                    restore.callback(signal.signal, number, signal.signal(number, self._handle))
            yield self

    def _handle(self, number: int, frame: object) -> None:
        again, self.asked = self.asked, True
        if again or self.at_once:
            raise KeyboardInterrupt
