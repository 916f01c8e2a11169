"""One rollout from start to end.

The steps: check the caller and the arguments; ping the minions; bring the master up to date; take
each minion through its plan; check that some minion was served each ``commit``.
"""

from __future__ import annotations

import contextlib
import logging
import math
import signal
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TextIO

import salt.config
import salt.output
from salt.exceptions import SaltException, SaltRunnerError

from . import arguments, callers, git
from .bus import Bus
from .fleet import Fleet
from .master import Master
from .plan import Outcome, Plan
from .report import Report, Result, line, some
from .served import PillarCache, Served

log = logging.getLogger(__name__)

_GIT_LOCK_SECONDS = 120


# For a while after an upgrade, a reactor keeps the saltutil_rollout.py that it has loaded. So this
# file keeps its name, and this function its parameters.
def run(
    opts: dict[str, Any],
    stock_functions: Collection[str],
    tag: str | None,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    caller: str,
) -> Result:
    """Roll out, and return the result. All errors go into it: Salt exits 0 on a TypeError."""
    screen = _screen(opts)
    report = Report()
    try:
        callers.authorize_rollout(opts, caller)
        typed = opts.get("arg", ()) if _is_the_command(opts) else ()
        report.settings = arguments.parse(args, kwargs, typed, opts["nodegroups"])
        if report.settings.then:
            callers.authorize_then(opts, caller)
        # An orchestration has mixed a minion's options into ours, and put its caller under "user".
        master_opts = salt.config.master_config(opts["conf_file"])
        master = Master(master_opts, stock_functions, report)
        with (
            contextlib.closing(master),
            _Interrupt().handled() as interrupt,
            contextlib.closing(Bus(master_opts, callers.sudo_user(opts))) as bus,
        ):
            fleet = Fleet(master_opts, report.settings, bus, master.target)

            def show_progress(minion: str, outcome: Outcome) -> None:
                count = f"[{len(fleet.window.outcomes)}/{fleet.window.total}]"
                message = f"{count} {line(minion, outcome, fleet.plans.get(minion))}"
                if tag:  # Salt's own function would print the event too, and spoil --out=json.
                    event = {"message": message, "id": minion, "status": outcome.status}
                    bus.fire(f"{tag}/progress", event)
                if screen:
                    _show(message, screen)

            fleet.on_end = show_progress
            try:
                _roll_out(master_opts, master, fleet, report, interrupt)
            finally:
                with interrupt.held_back():
                    report.plans = fleet.plans
                    report.outcomes = fleet.window.final_outcomes()
                    report.stopped = fleet.window.closed_because
                    master.undo_dry_run()
    except Exception as exc:
        report.error = _explained(exc)
    except KeyboardInterrupt:
        report.error = "interrupted"

    result = report.result()
    if screen and screen is not sys.stdout:  # There, Salt prints it.
        _show(result["summary"], screen)
    if not screen and (result["retcode"] or result["warning"]):
        # A reactor drops the result, so this may be the only sign of the trouble.
        log.warning("saltutil.rollout: %s", result["summary"])
    return result


def for_the_terminal(opts: dict[str, Any], result: Result) -> Result:
    """Choose what salt-run prints. The job cache and the event get the whole result regardless."""
    if _screen(opts) is not sys.stdout:
        return result
    # The reader has seen a line for each minion, and the whole result would bury the failures.
    return {"retcode": result["retcode"], "summary": result["summary"]}


def _roll_out(
    opts: dict[str, Any], master: Master, fleet: Fleet, report: Report, interrupt: _Interrupt
) -> None:
    """Go through the steps. After an error or a signal, record where each minion stood."""
    settings = report.settings
    # Behind a syndic are minions that the master cannot list.
    if not fleet.window.total and not opts["order_masters"]:
        return
    try:
        remotes = git.fetch_all(opts, math.ceil(settings.timeout or _GIT_LOCK_SECONDS))
        report.revisions = [remote.revisions() for remote in remotes]
        for commit in settings.commit:
            if not git.serves(remotes, commit, None):
                raise SaltRunnerError(
                    f"no gitfs or git_pillar remote has commit {commit} after a fetch, in any "
                    "environment that it serves; was it pushed?"
                )
        served = Served(opts, remotes, master.digest)
        master.sync(interrupt.held_back)
        for saltenv in (settings.saltenv or "base").split(","):
            served.learn(saltenv)
        pillar_cache = PillarCache(opts, master.target.keys)

        def start(minion: str) -> Plan:
            pillar_cache.clear(minion)
            return Plan(settings, served, fleet.now)

        interrupt.at_once = False
        fleet.run(start, lambda: interrupt.asked)
        interrupt.at_once = True
        if not interrupt.asked:
            report.warnings += _unproved(fleet, master.target.syndics)
            _check_that_somebody_has(settings.commit, remotes, fleet)
    except KeyboardInterrupt:
        interrupt.asked = True
    except Exception as exc:
        report.error = _explained(exc)
    interrupt.at_once = False
    if interrupt.asked:
        if not fleet.window.working and fleet.window.outcomes:
            report.error = "interrupted"  # Or a commit that was not checked would pass.
        fleet.abandon("interrupted")
    elif report.error:
        fleet.abandon("there was an error on the master")


def _unproved(fleet: Fleet, syndics: set[str]) -> Iterator[str]:
    """Say what the minions' answers leave unproved."""
    answered = {minion: plan for minion, plan in sorted(fleet.plans.items()) if plan.answered}
    elsewhere = fleet.behind_syndics | fleet.at_peers
    elsewhere.update(minion for minion, plan in answered.items() if len(plan.masters) > 1)
    if minions := [minion for minion in answered if minion in elsewhere]:
        yield (
            f"{some(minions)} took pillar from another master, which this rollout has neither "
            "updated nor checked"
        )
    if minions := [minion for minion, plan in answered.items() if not plan.compared]:
        yield (
            f"{some(minions)} cannot show which modules were synced, because of the option "
            "saltutil.stock_sync"
        )
    if silent := sorted(syndics - fleet.syndics):
        yield f"syndic {some(silent)} named no minion: either none behind it matches, or it is down"


def _check_that_somebody_has(
    commits: Sequence[str], remotes: list[git.Remote], fleet: Fleet
) -> None:
    uses = [plan.use for plan in fleet.plans.values() if plan.use]
    # One that has failed to say what it uses may be the one, and fails the rollout anyway.
    # One that is down does not count: with max_down, the commit would go unchecked.
    if not uses or len(uses) != fleet.window.total - len(fleet.window.absent):
        return
    for commit in commits:
        if not git.serves(remotes, commit, set(uses)):
            saltenvs = sorted({saltenv for use in uses for saltenv in use.saltenvs})
            raise SaltRunnerError(
                f"commit {commit} is not in what these minions are served, from saltenv "
                f"{some(saltenvs)} or as pillar; was it merged?"
            )


class _Interrupt:
    """Takes over the signals on which salt-run would end at once, and say nothing.

    A terminal that goes away, as with a dropped ssh connection, sends SIGHUP.

    While minions are working, the first signal only sets ``asked``, so that the rollout stops
    at a point where it knows how each of them stands.
    """

    def __init__(self) -> None:
        self.asked = False
        self.at_once = True
        self._is_held_back = False

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Let no signal cut a change to the master's modules short, not even a second one."""
        self._is_held_back = True
        try:
            yield
        finally:
            self._is_held_back = False
        if self.asked and self.at_once:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def handled(self) -> Iterator[_Interrupt]:
        with contextlib.ExitStack() as restore:
            # Only the main thread can set handlers, and the reactor runs its runners in others.
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                    if signal.getsignal(number) is not signal.SIG_IGN:
                        former = signal.signal(number, self._handle)
                        restore.callback(signal.signal, number, former)
            yield self

    def _handle(self, number: int, frame: object) -> None:
        again = self.asked
        self.asked = True
        if (again or self.at_once) and not self._is_held_back:
            raise KeyboardInterrupt


def _explained(exc: Exception) -> str:
    if isinstance(exc, (SaltException, OSError)) and str(exc):
        return str(exc)
    log.error("saltutil.rollout hit an unexpected error", exc_info=exc)
    return f"an unexpected {type(exc).__name__}; see the master's log"


def _is_the_command(opts: dict[str, Any]) -> bool:
    """Tell whether the rollout is what salt-run was asked for, and not a step of something else."""
    return opts.get("__cli") == "salt-run" and opts.get("fun") == "saltutil.rollout"


def _screen(opts: dict[str, Any]) -> TextIO | None:
    """Choose where salt-run shows the progress, if anybody watches."""
    if not _is_the_command(opts) or opts.get("quiet") or opts.get("async"):
        return None
    # With an outputter, standard output belongs to the result alone.
    if opts.get("output") or opts.get("output_file"):
        return sys.stderr
    return sys.stdout


def _show(text: str, screen: TextIO) -> None:
    """Print to the terminal. One that is gone, or lacks a letter, must not end the rollout."""
    with contextlib.suppress(OSError, UnicodeError):
        print(salt.output.strip_esc_sequence(text), file=screen, flush=True)
