"""One rollout from start to end.

The steps: check the caller and the arguments; ping the minions; bring the master up to date; take
each minion through its plan; check that some minion was served each ``commit``.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TextIO

import salt.config
import salt.output
from salt.exceptions import SaltException

from . import _rollout_arguments as arguments
from . import _rollout_callers as callers
from ._rollout_bus import Bus
from ._rollout_fleet import Fleet, Waits
from ._rollout_interrupt import Interrupt
from ._rollout_master import Master, MasterRefusal
from ._rollout_plan import Plan
from ._rollout_replies import some
from ._rollout_report import Report, Result, line
from ._rollout_steps import MinionOutcome
from ._rollout_window import Window

log = logging.getLogger(__name__)


# A reactor keeps the saltutil_rollout.py that it has loaded, through an upgrade. So this file
# keeps its name, and this function its parameters.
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
        settings = arguments.parse(args, kwargs, typed, opts["nodegroups"])
        if settings.then:
            callers.authorize_then(opts, caller)
        # An orchestration has mixed a minion's options into ours, and put its caller under "user".
        master_opts = salt.config.master_config(opts["conf_file"])
        master = Master(master_opts, settings, stock_functions)
        with (
            contextlib.closing(master),
            Interrupt().handled() as interrupt,
            contextlib.closing(Bus(master_opts, callers.sudo_user(opts))) as bus,
        ):
            _Rollout(settings, master, bus, report, tag, screen).run(interrupt)
    except Exception as exc:
        report.error = _explained(exc)
    except KeyboardInterrupt:
        report.error = "interrupted"

    result = report.result()
    summary = str(result["summary"])
    if screen and screen is not sys.stdout:  # There, Salt prints it.
        _show(summary, screen)
    if not screen and (result["retcode"] or result["warning"]):
        # A reactor drops the result, so this may be the only sign of the trouble.
        log.warning("saltutil.rollout: %s", summary)
    return result


def for_the_terminal(opts: dict[str, Any], result: Result) -> Result:
    """Choose what salt-run prints. The job cache and the event get the whole result regardless."""
    if _screen(opts) is not sys.stdout:
        return result
    # The reader has seen a line for each minion, and the whole result would bury the failures.
    return {"retcode": result["retcode"], "summary": result["summary"]}


class _Rollout:
    def __init__(
        self,
        settings: arguments.RolloutSettings,
        master: Master,
        bus: Bus,
        report: Report,
        tag: str | None,
        screen: TextIO | None,
    ) -> None:
        self._settings = settings
        self._master = master
        self._bus = bus
        self._report = report
        self._tag = tag
        self._screen = screen
        self._fleet = Fleet(settings, bus, _waits(master.opts), master.ping(), self._progress)

    def run(self, interrupt: Interrupt) -> None:
        try:
            self._roll_out(interrupt)
        finally:
            with interrupt.held_back():
                self._conclude()

    def _roll_out(self, interrupt: Interrupt) -> None:
        fleet = self._fleet
        report = self._report
        report.test = self._settings.test
        report.max_down = self._settings.max_down
        try:
            # Behind a syndic are minions that the master cannot list.
            if fleet.window.total or self._master.opts["order_masters"]:
                self._master.prepare(interrupt.held_back)
                interrupt.at_once = False
                fleet.run(self._start, lambda: interrupt.asked)
                interrupt.at_once = True
                if not interrupt.asked:
                    self._judge_the_whole()
        except KeyboardInterrupt:
            interrupt.asked = True
        except Exception as exc:
            report.error = _explained(exc)
            report.master_refused = isinstance(exc, MasterRefusal)
        interrupt.at_once = False
        if interrupt.asked:
            if not fleet.window.working and fleet.window.outcomes:
                report.error = "interrupted"  # Or a commit that was not checked would pass.
            fleet.abandon("interrupted")
        elif report.error:
            fleet.abandon("there was an error on the master")

    def _conclude(self) -> None:
        fleet = self._fleet
        report = self._report
        report.outcomes = fleet.window.final_outcomes()
        report.stopped = fleet.window.closed_because
        report.revisions = self._master.revisions
        report.master = self._master.changes
        report.release = self._master.release()
        if self._settings.test:
            self._master.undo_dry_run()
        report.broken_on_master = self._master.broken
        report.left_out_on_master = self._master.left_out
        report.without_record = ["the master"] if self._master.lacks_record else []
        report.warnings += self._master.warnings
        report.changes = {minion: plan.changes.report() for minion, plan in fleet.plans.items()}
        report.without_record += sorted(
            name for name in fleet.plans if fleet.plans[name].lacks_record
        )
        if self._settings.then:
            report.then = {minion: plan.then for minion, plan in fleet.plans.items()}

    def _start(self, minion: str) -> Plan:
        self._master.clear_pillar_cache(minion)
        return Plan(self._settings, self._master.served, self._bus.now)

    def _judge_the_whole(self) -> None:
        """Say what the minions' answers leave unproved, and check ``commit`` by them."""
        fleet = self._fleet
        warnings = self._report.warnings
        answered = {minion: plan for minion, plan in sorted(fleet.plans.items()) if plan.answered}
        if elsewhere := [name for name in answered if self._has_another_master(name)]:
            warnings.append(
                f"{some(elsewhere)} took pillar from another master, which this rollout has "
                "neither updated nor checked"
            )
        if unproved := [name for name, plan in answered.items() if not plan.compared]:
            warnings.append(
                f"{some(unproved)} cannot show which modules were synced, because of the option "
                "saltutil.stock_sync"
            )
        if silent := sorted(self._master.target.syndics() - fleet.syndics):
            warnings.append(
                f"syndic {some(silent)} named no minion: either none behind it matches, or it is "
                "down"
            )
        uses = [plan.use for plan in fleet.plans.values() if plan.use]
        # One that has failed to say what it uses may be the one, and fails the rollout anyway.
        # One that is down does not count: with max_down, the commit would go unchecked.
        if uses and len(uses) == fleet.window.total - len(fleet.window.absent):
            self._master.check_commits(set(uses))

    def _has_another_master(self, minion: str) -> bool:
        return (
            minion in self._fleet.behind_syndics
            or len(self._fleet.plans[minion].masters) > 1
            or minion in self._fleet.at_peers
        )

    def _progress(self, minion: str, outcome: MinionOutcome, window: Window) -> None:
        """Fire a progress event. Salt's function would print it too, and spoil ``--out=json``."""
        plan = self._fleet.plans.get(minion)
        then = plan.then if plan else []
        message = f"[{len(window.outcomes)}/{window.total}] {line(minion, outcome, then)}"
        if self._tag:
            event: dict[str, object] = {"message": message, "id": minion, "status": outcome.status}
            self._bus.fire(f"{self._tag}/progress", event)
        if self._screen:
            _show(message, self._screen)


def _waits(opts: dict[str, Any]) -> Waits:
    """Give a silent minion as long as the ``salt`` command does."""
    waits = Waits(
        ping=opts["timeout"] + opts["gather_job_timeout"],
        answer=opts["gather_job_timeout"],
        first_check=opts["timeout"],
    )
    if opts["order_masters"]:
        extra = opts["syndic_wait"]
        return waits._replace(answer=waits.answer + extra, syndics=opts["timeout"] + extra)
    return waits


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
