"""Run Salt's own refreshes on one master connection, and find out how they went.

1. A refresh that a job asked for reads the grains itself, so that it can tell if they are whole.
2. With ``KEEP``, broken grains or a broken pillar do not replace good ones.
3. Unless ``EAGER``, the grains too stay as they are until a good pillar is in hand.
4. A shared refresh has the flags of all its callers, so the most careful caller decides.
"""

from __future__ import annotations

import asyncio
import datetime
import itertools
import logging
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from salt.minion import Minion

from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_minion as private
from ._saltutil_core_protocol import Outcome
from ._saltutil_core_report import render_errors
from ._saltutil_core_types import Grains, Pillar
from ._saltutil_daemon_queue import Queue, Run
from ._saltutil_salt_contract import BrokenAssumption
from ._saltutil_salt_grains import read_grains
from ._saltutil_salt_minion import gen, record
from ._saltutil_salt_resources import Resources

log = logging.getLogger(__name__)

# The flags of a refresh. The first two are the arguments of Salt's method.
FORCE, CLEAN = "force_refresh", "clean_cache"
JUDGE = "judge"  # Somebody is to be told of broken grains and resources.
KEEP = "keep"
EAGER = "eager"  # Somebody counts on new code and grains even if no pillar ever comes.


class Superseded(Exception):
    """Aborts Salt's refresh between receiving a pillar and storing it."""

    def __init__(self) -> None:
        super().__init__("saltutil-wait dropped a late pillar: a newer one is already live")


class _Refused(Exception):
    """Aborts a refresh whose grains or pillar are broken."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class _Read(NamedTuple):
    """Grains that are ready to go live. Those of a higher *order* were read later."""

    order: int
    grains: Grains | None  # With None, Salt reads them itself, and takes what it gets.
    fault: str | None = None


class Connection:
    """One ``Minion`` object.

    *stock* holds its methods as they were before the hook. *ended* is called after each pillar
    refresh, with True if that was aborted, so that Salt has not announced its end.
    """

    def __init__(
        self, minion: Minion, stock: private.Methods, ended: Callable[[bool], None]
    ) -> None:
        self.queue = Queue(
            lambda run: gen.convert_yielded(self._run(run)), minion.io_loop.call_later
        )
        self._minion, self._stock, self._ended = minion, stock, ended
        self._unknown_arguments: dict[str, object] = {}
        self._orders, self._live_order = itertools.count(1), 0

    def refresh_pillar(
        self, flags: Collection[str], unknown_arguments: Mapping[str, object] | None = None
    ) -> asyncio.Future[Outcome]:
        """Queue a refresh of code, grains and pillar. Salt's method gets *unknown_arguments*."""
        future: asyncio.Future[Outcome] = gen.Future()

        def answer(outcome: Outcome) -> None:
            if not future.done():  # It is cancelled at shutdown.
                future.set_result(outcome)

        self._unknown_arguments.update(unknown_arguments or {})
        self.queue.submit(flags, answer)
        return future

    def repair_master(self) -> None:
        """Compile once more: the late compile has left its old data in the master's caches."""
        self.refresh_pillar(record(self._minion).get("flags", ()))

    def reload_modules(self, flags: Collection[str], **arguments: object) -> str | None:
        """Reload code and grains. Return what is wrong with the grains, if anything is."""
        read = self._read_grains(flags)
        self._go_live(read, **arguments)
        return read.fault

    async def refresh(self, steps: Collection[str], flags: Collection[str]) -> Outcome:
        """Carry out the steps of one request. Never raises."""
        if protocol.PILLAR in steps:  # It includes all the other steps.
            outcome = await self.refresh_pillar(flags)
            if outcome.detail and CLEAN not in flags:
                # The master caches render errors too, so this one may have been mended.
                outcome = await self.refresh_pillar([*flags, CLEAN])
            return outcome
        try:
            outcome = await self._refresh_without_pillar(steps, flags)
        except Exception as exc:
            outcome = _crashed(exc)
        self._note(outcome)
        return outcome

    async def _refresh_without_pillar(
        self, steps: Collection[str], flags: Collection[str]
    ) -> Outcome:
        fault = None
        if protocol.MODULES in steps:
            fault = self.reload_modules(flags, force_refresh=FORCE in flags)
        if protocol.BEACONS in steps:
            self._minion.beacons_refresh()
        # The matchers hold their own copy of the grains, which a module refresh has reread.
        if protocol.MODULES in steps or protocol.MATCHERS in steps:
            self._minion.matchers_refresh()
        if protocol.RESOURCES in steps and not fault:
            resources = Resources(self._minion)
            await resources.refresh()
            return resources.outcome()
        return Outcome(protocol.FAILED if fault else protocol.FRESH, fault)

    def _read_grains(self, flags: Collection[str]) -> _Read:
        order, minion = next(self._orders), self._minion
        if JUDGE not in flags:
            return _Read(order, None)
        grains, fault = read_grains(minion.opts, private.proxy_of(minion), FORCE in flags)
        if fault and KEEP in flags:
            self._keep("grains", fault)
            return _Read(order, minion.opts["grains"], fault)
        return _Read(order, None if fault else grains, fault)

    def _go_live(self, read: _Read, **arguments: object) -> None:
        """Reload the modules with the grains of *read*, unless later ones are live already."""
        minion, module_refresh = self._minion, self._stock["module_refresh"]
        grains = minion.opts["grains"] if read.order < self._live_order else read.grains
        if grains is None:
            module_refresh(minion, **arguments)
        else:
            private.reload_with(minion, module_refresh, grains, **arguments)
        if read.order >= self._live_order and (read.grains is None or not read.fault):
            self._live_order = read.order
            record(minion).get("kept", {}).pop("grains", None)

    async def _run(self, run: Run) -> None:
        aborted = False
        try:
            outcome = await self._refresh_pillar(run)
        except Superseded as exc:
            log.info("%s", exc)
            self.repair_master()
            return
        except _Refused as exc:
            outcome, aborted = exc.outcome, True
        except Exception as exc:
            outcome = _crashed(exc)
        if not run.superseded:
            self._note(outcome)
        self.queue.finish(run, outcome)
        self._ended(aborted)

    async def _refresh_pillar(self, run: Run) -> Outcome:
        minion, flags = self._minion, run.flags
        arguments = {**self._unknown_arguments, FORCE: FORCE in flags, CLEAN: CLEAN in flags}
        self._unknown_arguments = {}
        read = self._read_grains(flags)
        if read.fault and KEEP in flags:
            if EAGER in flags:
                self._go_live(read)
            raise _Refused(Outcome(protocol.FAILED, read.fault))
        staged = KEEP in flags and EAGER not in flags
        fetched: list[Pillar] = []

        def module_refresh(*args: object, **kwargs: object) -> None:
            named = private.named_arguments(self._stock["module_refresh"], args, kwargs)
            if fetched:  # On 3006, a proxy reloads a second time, with its new pillar.
                self.reload_modules(flags, **named)
            elif not staged:
                self._go_live(read, **named)

        def before_storing(pillar: Pillar) -> None:
            if not self.queue.claim(run):
                raise Superseded
            record(minion).update({"stored": True, "suspect": False, "flags": sorted(flags)})
            outcome = _judge(pillar)
            if outcome.cause and KEEP in flags and not minion.opts["pillar"].get("_errors"):
                self._keep("pillar", outcome.cause)
                raise _Refused(outcome)
            record(minion).get("kept", {}).pop("pillar", None)
            if staged:
                self._go_live(read, force_refresh=FORCE in flags)
            fetched.append(pillar)

        resources, connected = Resources(minion), minion.connected
        replaced = {
            "module_refresh": module_refresh,
            **(resources.methods() if JUDGE in flags else {}),
        }
        try:
            await private.run_pillar_refresh(
                minion,
                self._stock,
                arguments,
                before_storing,
                read.grains if staged else None,
                replaced,
            )
        except _Refused:
            if not staged:  # The grains have changed, and Salt has not come as far as this.
                minion.matchers_refresh()
            raise
        if not fetched:
            return _not_fetched(minion, connected)
        if not run.superseded:
            private.share_pillar(minion, fetched[0])
        outcomes = [
            Outcome(protocol.FAILED if read.fault else protocol.FRESH, read.fault),
            _judge(fetched[0]),
            *([resources.outcome()] if JUDGE in flags and resources.matter else []),
        ]
        return next((each for each in outcomes if each.cause), outcomes[0])

    def _keep(self, what: str, cause: str) -> None:
        log.warning("Keeping the last good %s: %s", what, cause)
        kept = record(self._minion).setdefault("kept", {})
        kept.setdefault(what, {"since": _now()})["cause"] = cause

    def _note(self, outcome: Outcome) -> None:
        known = record(self._minion)
        known["last_refresh"] = {"time": _now(), "outcome": outcome.outcome, "cause": outcome.cause}
        if outcome.outcome == protocol.UNREACHABLE:
            known["suspect"] = True


def _judge(pillar: Pillar) -> Outcome:
    cause, detail = render_errors(pillar), render_errors(pillar, full=True)
    return Outcome(protocol.FAILED if cause else protocol.FRESH, cause, detail)


def _not_fetched(minion: Minion, connected: bool) -> Outcome:
    if minion.opts.get("master_type") == "disable":
        return Outcome(
            protocol.FAILED,
            "the daemon is masterless (master_type: disable), and Salt never refreshes the "
            "pillar of such a daemon",
        )
    if not connected:
        return Outcome(protocol.UNREACHABLE, "the minion is not connected to it")
    return Outcome(protocol.UNREACHABLE, "it sent no pillar: it is down, or it refused the request")


def _crashed(exc: Exception) -> Outcome:
    log.error("A refresh failed", exc_info=exc)
    if isinstance(exc, BrokenAssumption):
        return Outcome(protocol.FAILED, str(exc))
    # The exception's text could quote pillar, so it stays off the bus.
    return Outcome(protocol.FAILED, f"the refresh raised {type(exc).__name__}; see the minion log")


def _now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
