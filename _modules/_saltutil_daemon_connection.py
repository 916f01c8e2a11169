"""Run Salt's own refreshes on one master connection, and find out how they went.

1. A refresh that a job asked for reads the grains itself, so that it can tell if they are whole.
2. With ``KEEP``, broken grains or a broken pillar do not replace good ones.
3. Unless ``AT_ONCE``, the grains too stay as they are until a good pillar is in hand.
4. If that pillar changes a grain that reads it, it is dropped, and compiled again.
5. A shared refresh has the flags of all its callers, so the most careful caller decides.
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
from ._saltutil_core_protocol import Grains, Outcome, Pillar
from ._saltutil_core_report import is_broken_as_before, render_errors, schedule_fields
from ._saltutil_daemon_queue import Queue, Run
from ._saltutil_salt_contract import BrokenAssumption
from ._saltutil_salt_grains import Manner, Reading, Settling, read_grains
from ._saltutil_salt_minion import gen, record
from ._saltutil_salt_resources import Resources

log = logging.getLogger(__name__)

# The flags of a refresh. The first two are the arguments of Salt's method.
FORCE = "force_refresh"
CLEAN = "clean_cache"
WATCH = "judge"  # Somebody is to be told of broken grains and resources.
STRICT = "strict"  # That includes what was broken already.
KEEP = "keep"
AT_ONCE = "eager"  # Somebody counts on new code and grains even if no pillar ever comes.


class Superseded(Exception):
    """Aborts Salt's refresh between receiving a pillar and storing it."""

    def __init__(self) -> None:
        super().__init__("saltutil-wait dropped a late pillar: a newer one is already live")


class _Refused(Exception):
    """Aborts a refresh whose grains or pillar are broken."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class _Unsettled(Exception):
    """Aborts a refresh whose pillar has changed the grains that it was compiled from."""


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
        self._minion = minion
        self._stock = stock
        self._ended = ended
        self._unknown_arguments: dict[str, object] = {}
        self._orders = itertools.count(1)
        self._live_order = 0
        self.sent_fields: set[str] = set()  # Of the scheduled jobs in the last stored pillar.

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
        settling = self._read_grains(flags)
        read = self._admit(settling.reading if settling else None, flags)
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
        return _outcome(fault)

    def _read_grains(self, flags: Collection[str]) -> Settling | None:
        """Read the grains, unless nobody watches and that is left to Salt."""
        if WATCH not in flags:
            return None
        minion = self._minion
        manner = Manner(force=FORCE in flags, lenient=STRICT not in flags)

        def read(pillar: Pillar) -> Reading:
            return read_grains(minion.opts, private.proxy_of(minion), manner, pillar)

        return Settling(read, minion.opts.get("pillar") or {})

    def _admit(self, reading: Reading | None, flags: Collection[str]) -> _Read:
        """Decide which grains are to go live after *reading*."""
        order = next(self._orders)
        if reading is None:
            return _Read(order, None)
        if not reading.fault:
            return _Read(order, reading.grains)
        if KEEP not in flags:
            return _Read(order, None, reading.fault)
        # With this option Salt rereads the grains for each job, so they are not kept for long.
        if not self._minion.opts.get("grains_refresh_pre_exec"):
            self._keep("grains", reading.fault)
        return _Read(order, self._minion.opts["grains"], reading.fault)

    def _go_live(self, read: _Read, **arguments: object) -> None:
        """Reload the modules with the grains of *read*, unless later ones are live already."""
        minion = self._minion
        module_refresh = self._stock["module_refresh"]
        outdated = read.order < self._live_order
        grains = minion.opts["grains"] if outdated else read.grains
        if grains is None:
            module_refresh(minion, **arguments)
        else:
            private.reload_with(minion, module_refresh, grains, **arguments)
        if not outdated and (read.grains is None or not read.fault):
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
            outcome = exc.outcome
            aborted = True
        except Exception as exc:
            outcome = _crashed(exc)
        if not run.superseded:
            self._note(outcome)
        self.queue.finish(run, outcome)
        self._ended(aborted)

    async def _refresh_pillar(self, run: Run) -> Outcome:
        arguments = self._unknown_arguments
        self._unknown_arguments = {}
        arguments[FORCE] = FORCE in run.flags
        arguments[CLEAN] = CLEAN in run.flags
        settling = self._read_grains(run.flags)
        while True:
            try:
                return await self._compile_and_store(run, arguments, settling)
            except _Unsettled:
                log.debug("The new pillar changes a grain. Compiling again")

    async def _compile_and_store(
        self, run: Run, arguments: Mapping[str, object], settling: Settling | None
    ) -> Outcome:
        """Run Salt's pillar refresh once, with the grains that *settling* has come to."""
        minion = self._minion
        flags = run.flags
        reading = None
        if settling is not None:  # A fault that the new pillar may cure is none yet.
            reading = settling.reading._replace(fault=settling.reading.incurable_fault)
        read = self._admit(reading, flags)
        if read.fault and KEEP in flags:
            if AT_ONCE in flags:
                self._go_live(read)
            raise _Refused(_outcome(read.fault))
        staged = KEEP in flags and AT_ONCE not in flags
        fetched: list[Pillar] = []
        outcomes = [_outcome(read.fault)]

        def module_refresh(*args: object, **kwargs: object) -> None:
            named = private.named_arguments(self._stock["module_refresh"], args, kwargs)
            if fetched:  # On some releases, a proxy reloads a second time, with its new pillar.
                self.reload_modules(flags, **named)
            elif not staged:
                self._go_live(read, **named)

        def before_storing(pillar: Pillar) -> None:
            if not self.queue.claim(run):
                raise Superseded
            record(minion).update({"stored": True, "suspect": False, "flags": sorted(flags)})
            if settling is not None and settling.needs_another_compile(pillar):
                raise _Unsettled
            outcomes.append(self._admit_pillar(pillar, flags))
            if settling is not None and settling.reading.fault:
                outcomes.append(_outcome(self._admit(settling.reading, flags).fault))
                if KEEP in flags:
                    raise _Refused(outcomes[-1])
            record(minion).get("kept", {}).pop("pillar", None)
            if staged:
                self._go_live(read, force_refresh=FORCE in flags)
            self.sent_fields = schedule_fields(pillar)
            fetched.append(pillar)

        resources = Resources(minion)
        replaced: private.Methods = {"module_refresh": module_refresh}
        if WATCH in flags:
            replaced.update(resources.methods())
        connected = minion.connected
        staged_grains = read.grains if staged else None
        try:
            await private.run_pillar_refresh(
                minion, self._stock, arguments, before_storing, staged_grains, replaced
            )
        except _Refused:
            if not staged:  # The grains have changed, and Salt has not come as far as this.
                minion.matchers_refresh()
            raise
        if not fetched:
            return _not_fetched(minion, connected)
        if not run.superseded:
            private.share_pillar(minion, fetched[0])
        if WATCH in flags and resources.in_use:
            outcomes.append(resources.outcome())
        failures = [outcome for outcome in outcomes if outcome.cause]
        return (failures or outcomes)[0]

    def _admit_pillar(self, pillar: Pillar, flags: Collection[str]) -> Outcome:
        """Say how a refresh that stores *pillar* ends, or raise if it may not be stored."""
        held = self._minion.opts["pillar"]
        cause = render_errors(pillar)
        if cause is None:
            return Outcome(protocol.FRESH)
        if WATCH in flags and STRICT not in flags and is_broken_as_before(pillar, held):
            return Outcome(protocol.FRESH)
        outcome = Outcome(protocol.FAILED, cause, render_errors(pillar, full=True))
        if KEEP in flags and not held.get("_errors"):
            self._keep("pillar", cause)
            raise _Refused(outcome)
        return outcome

    def _keep(self, what: str, cause: str) -> None:
        log.warning("Keeping the last good %s: %s", what, cause)
        kept = record(self._minion).setdefault("kept", {})
        kept.setdefault(what, {"since": _now()})["cause"] = cause

    def _note(self, outcome: Outcome) -> None:
        known = record(self._minion)
        known["last_refresh"] = {"time": _now(), "outcome": outcome.outcome, "cause": outcome.cause}
        if outcome.outcome == protocol.UNREACHABLE:
            known["suspect"] = True


def _outcome(fault: str | None) -> Outcome:
    if fault:
        return Outcome(protocol.FAILED, fault)
    return Outcome(protocol.FRESH)


def _not_fetched(minion: Minion, connected: bool) -> Outcome:
    if minion.opts.get("master_type") == "disable":
        return Outcome(protocol.FAILED, protocol.MASTERLESS)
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
