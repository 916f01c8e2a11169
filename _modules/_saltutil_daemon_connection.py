"""Run Salt's own refreshes on one master connection, and find out how they went.

1. A refresh that a job asked for reads the grains itself, so that it can tell if they are whole.
2. With ``keep``, broken grains or a broken pillar do not replace good ones.
3. Unless ``eager``, the code and the grains too stay as they are until a good pillar is in hand.
4. If that pillar changes a grain that reads it, it is dropped, and compiled again.
5. A shared refresh has the policies of all its callers, so the most careful caller decides.
"""

from __future__ import annotations

import asyncio
import datetime
import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from salt.minion import Minion

from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_contract as contract
from . import _saltutil_salt_minion as private
from ._saltutil_core_changes import differs, schedule_fields
from ._saltutil_core_faults import Failure, Fault, pillar_fault
from ._saltutil_core_protocol import Grains, Outcome, Pillar
from ._saltutil_salt_grains import READ_AT, Reading, Settling, read_grains
from ._saltutil_salt_loader import copy_opts, unmet_matches
from ._saltutil_salt_minion import Resources, gen, has_resources, record

log = logging.getLogger(__name__)

_GUARD = "guard "

# The seconds for which one refresh may hold up the next.
PATIENCE = 5.0

Waiter = Callable[[Outcome], None]


class Policy(NamedTuple):
    """How a refresh is to go. The queue and the record hold it as flags, which have these names."""

    force_refresh: bool = False  # These two are the arguments of Salt's method.
    clean_cache: bool = False
    judge: bool = False  # Somebody is to be told of broken grains and resources.
    strict: bool = False  # A pillar with errors fails it even if the held one has the same.
    keep: bool = False
    eager: bool = False  # Somebody counts on new code and grains even if no pillar ever comes.
    guards: tuple[str, ...] = ()  # Compound matches that new data must meet to go live.

    @classmethod
    def of(cls, flags: Collection[str]) -> Policy:
        switches = [name in flags for name in cls._fields[:-1]]
        guards = sorted(flag.removeprefix(_GUARD) for flag in flags if flag.startswith(_GUARD))
        return cls._make([*switches, tuple(guards)])

    @property
    def flags(self) -> list[str]:
        switches = [name for name, value in self._asdict().items() if value is True]
        return [*switches, *(_GUARD + guard for guard in self.guards)]

    @property
    def is_staged(self) -> bool:
        """Tell whether nothing may go live before all of it is known to be good."""
        return self.keep and not self.eager


class Superseded(Exception):
    """Aborts Salt's refresh between receiving a pillar and storing it."""

    def __init__(self) -> None:
        super().__init__("saltutil-wait dropped a late pillar: a newer one is already live")


class _Refused(Exception):
    """Aborts a refresh whose grains or pillar may not go live."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class _Unsettled(Exception):
    """Aborts a refresh whose pillar has changed the grains that it was compiled from."""


class _Read(NamedTuple):
    """Grains that are ready to go live. Those of a higher *order* were read later."""

    order: int
    grains: Grains | None  # With None, Salt reads them itself, and takes what it gets.
    fault: Fault | None = None
    time: float = 0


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
        self.minion = minion
        self.stock = stock
        self.sent_fields: set[str] = set()  # Of the scheduled jobs in the last stored pillar.
        self._ended = ended
        self._unknown_arguments: dict[str, object] = {}
        self._orders = itertools.count(1)
        self._live_order = 0

    def refresh_pillar(
        self, policy: Policy, unknown_arguments: Mapping[str, object] | None = None
    ) -> asyncio.Future[Outcome]:
        """Queue a refresh of code, grains and pillar. Salt's method gets *unknown_arguments*."""
        future: asyncio.Future[Outcome] = gen.Future()

        def answer(outcome: Outcome) -> None:
            if not future.done():  # It is cancelled at shutdown.
                future.set_result(outcome)

        self._unknown_arguments.update(unknown_arguments or {})
        self.queue.submit(policy.flags, answer)
        return future

    def repair_master(self) -> None:
        """Compile once more: the late compile has left its old data in the master's caches."""
        self.refresh_pillar(Policy.of(record(self.minion).get("flags", ())))

    def reload_modules(self, policy: Policy, **arguments: object) -> None:
        """Reload the code, with the grains that *policy* lets through."""
        self.go_live(self.admit(self._read_grains(policy), policy), **arguments)

    def reload_code(self) -> None:
        """Reload the code, and leave the grains as they are."""
        private.reload_with(self.minion, self.stock["module_refresh"], self.minion.opts["grains"])
        self.minion.matchers_refresh()

    async def refresh(self, steps: Collection[str], policy: Policy) -> Outcome:
        """Carry out the steps of one request. Never raises."""
        if protocol.PILLAR in steps:  # It includes all the other steps.
            outcome = await self.refresh_pillar(policy)
            if outcome.detail and not policy.clean_cache:
                # The master caches render errors too, so this one may have been mended.
                again = await self.refresh_pillar(policy._replace(clean_cache=True))
                return again._replace(unchanged=again.unchanged and outcome.unchanged)
            return outcome
        try:
            outcome = await self._refresh_without_pillar(steps, policy)
        except _Refused as exc:
            outcome = exc.outcome._replace(unchanged=True)
        except Exception as exc:
            outcome = _crashed(exc)
        self._note(outcome)
        return outcome

    async def _refresh_without_pillar(self, steps: Collection[str], policy: Policy) -> Outcome:
        fault = None
        if protocol.MODULES in steps:
            read = self.admit(self._read_grains(policy), policy)
            fault = read.fault
            if fault and policy.is_staged:
                raise _Refused(_outcome(fault))
            self.check_guards(policy, read.grains, self.minion.opts.get("pillar") or {})
            self.go_live(read, force_refresh=policy.force_refresh)
        if protocol.BEACONS in steps:
            self.minion.beacons_refresh()
        # The matchers hold their own copy of the grains, which a module refresh has reread.
        if protocol.MODULES in steps or protocol.MATCHERS in steps:
            self.minion.matchers_refresh()
        if protocol.RESOURCES in steps and not fault:
            resources = Resources(self.minion)
            await resources.refresh()
            return resources.outcome()
        return _outcome(fault)

    def settling(self, policy: Policy) -> Settling | None:
        """Read the grains, unless nobody judges and that is left to Salt."""
        if not policy.judge:
            return None
        minion = self.minion

        def read(pillar: Pillar) -> Reading:
            return read_grains(minion.opts, private.proxy_of(minion), pillar, policy.force_refresh)

        return Settling(read, minion.opts.get("pillar") or {})

    def _read_grains(self, policy: Policy) -> Reading | None:
        settling = self.settling(policy)
        return settling.reading if settling else None

    def admit(self, reading: Reading | None, policy: Policy) -> _Read:
        """Decide which grains are to go live after *reading*."""
        order = next(self._orders)
        if reading is None:
            return _Read(order, None)
        if not reading.fault:
            return _Read(order, reading.grains, time=reading.time)
        if not policy.keep:
            return _Read(order, None, reading.fault)
        # With this option Salt rereads the grains for each job, so they are not kept for long.
        if not self.minion.opts.get("grains_refresh_pre_exec"):
            self.keep("grains", reading.fault)
        return _Read(order, self.minion.opts["grains"], reading.fault)

    def check_guards(self, policy: Policy, grains: Grains | None, pillar: Pillar) -> None:
        """Raise unless the new data meet what their callers expect."""
        if not policy.guards or grains is None:
            return
        future = copy_opts(self.minion.opts, grains=grains, pillar=pillar)
        if unmet := unmet_matches(future, list(policy.guards)):
            cause = f"a call that is part of this refresh expects {'; '.join(unmet)}"
            raise _Refused(Outcome(protocol.FAILED, cause, unmet=tuple(unmet)))

    def go_live(self, read: _Read, **arguments: object) -> None:
        """Reload the modules with the grains of *read*, unless later ones are live already."""
        minion = self.minion
        module_refresh = self.stock["module_refresh"]
        outdated = read.order < self._live_order
        grains = minion.opts["grains"] if outdated else read.grains
        if grains is None or not (outdated or read.fault):
            minion.opts[READ_AT] = time.time() if grains is None else read.time
            self._live_order = read.order
            record(minion).get("kept", {}).pop("grains", None)
        if grains is None:
            module_refresh(minion, **arguments)
        else:
            private.reload_with(minion, module_refresh, grains, **arguments)

    def keep(self, what: str, fault: Fault) -> None:
        log.warning("Keeping the last good %s: %s", what, fault.text)
        kept = record(self.minion).setdefault("kept", {})
        kept.setdefault(what, {"since": _now()})["cause"] = fault.text

    async def _run(self, run: Run) -> None:
        refresh = _PillarRefresh(self, run, self._unknown_arguments)
        self._unknown_arguments = {}
        aborted = False
        try:
            outcome = await refresh.run()
        except Superseded as exc:
            log.info("%s", exc)
            self.repair_master()
            return
        except _Refused as exc:
            outcome = exc.outcome._replace(unchanged=refresh.policy.is_staged)
            aborted = True
        except Exception as exc:
            outcome = _crashed(exc)
        if not run.superseded:
            self._note(outcome)
        self.queue.finish(run, outcome)
        self._ended(aborted)

    def _note(self, outcome: Outcome) -> None:
        known = record(self.minion)
        known["last_refresh"] = {"time": _now(), "outcome": outcome.outcome, "cause": outcome.cause}
        if outcome.outcome == protocol.UNREACHABLE:
            known["suspect"] = True


class _PillarRefresh:
    """One run of the queue. Each round goes through Salt's own method, in these phases:

    1. ``_begin`` chooses the grains that the pillar is compiled from.
    2. Salt reloads the modules, and fetches the pillar. If it is staged, that reload is skipped.
    3. ``_before_storing`` judges the pillar, and lets staged code and grains go live.
    4. Salt stores the pillar, and ``_end`` says how it all went.
    """

    def __init__(
        self, connection: Connection, run: Run, unknown_arguments: Mapping[str, object]
    ) -> None:
        self.policy = Policy.of(run.flags)
        self._connection = connection
        self._minion = connection.minion
        self._run = run
        self._arguments = {
            **unknown_arguments,
            "force_refresh": self.policy.force_refresh,
            "clean_cache": self.policy.clean_cache,
        }
        self._settling: Settling | None = None
        self._read: _Read  # The grains of this round.
        self._faults: list[Fault] = []  # Those that have not kept the data out.
        self._stored: Pillar | None = None

    async def run(self) -> Outcome:
        self._settling = self._connection.settling(self.policy)
        while True:
            try:
                return await self._round()
            except _Unsettled:
                log.debug("The new pillar changes a grain. Compiling again")

    async def _round(self) -> Outcome:
        self._begin()
        resources = Resources(self._minion)
        replaced: private.Methods = {"module_refresh": self._module_refresh}
        if self.policy.judge and not contract.RESOURCES.broken:
            replaced.update(resources.methods())
        connected = self._minion.connected
        try:
            await private.run_pillar_refresh(
                self._minion,
                self._connection.stock,
                self._arguments,
                self._before_storing,
                self._read.grains if self.policy.is_staged else None,
                replaced,
            )
        except _Refused:
            # The grains have changed, and Salt has not come as far as this.
            if not self.policy.is_staged:
                self._minion.matchers_refresh()
            raise
        return self._end(resources, connected)

    def _begin(self) -> None:
        reading = None
        if self._settling is not None:  # A fault that the new pillar may cure is none yet.
            reading = self._settling.reading._replace(fault=self._settling.reading.incurable_fault)
        self._read = self._connection.admit(reading, self.policy)
        if self._read.fault and self.policy.keep:
            if self.policy.eager:
                self._connection.go_live(self._read)
            raise _Refused(_outcome(self._read.fault))

    def _module_refresh(self, *args: object, **kwargs: object) -> None:
        named = private.named_arguments(self._connection.stock["module_refresh"], args, kwargs)
        # On some releases, a proxy reloads a second time, with its new pillar.
        if self._stored is not None:
            self._connection.reload_modules(self.policy, **named)
        elif not self.policy.is_staged:
            self._connection.go_live(self._read, **named)

    def _before_storing(self, pillar: Pillar) -> None:
        connection = self._connection
        if not connection.queue.claim(self._run):
            raise Superseded
        record(self._minion).update({"stored": True, "suspect": False, "flags": self.policy.flags})
        if self._settling is not None and self._settling.needs_another_compile(pillar):
            raise _Unsettled
        self._judge_pillar(pillar)
        compiled_from = self._read.grains
        self._judge_grains()
        self._judge_resources(pillar)
        connection.check_guards(self.policy, self._read.grains, pillar)
        record(self._minion).get("kept", {}).pop("pillar", None)
        is_newer = self._read.grains is not None and differs(
            "grains", compiled_from, self._read.grains
        )
        if self.policy.is_staged or is_newer:
            connection.go_live(self._read, force_refresh=self.policy.force_refresh)
        connection.sent_fields = schedule_fields(pillar)
        self._stored = pillar

    def _judge_pillar(self, pillar: Pillar) -> None:
        held = self._minion.opts["pillar"]
        fault = pillar_fault(pillar, held, lenient=self.policy.judge and not self.policy.strict)
        if fault and self.policy.keep and not held.get("_errors"):
            self._connection.keep("pillar", fault)
            raise _Refused(_outcome(fault))
        if fault:
            self._faults.append(fault)

    def _judge_grains(self) -> None:
        """Take the grains as they are by the new pillar."""
        if self._settling is None:
            return
        reading = self._settling.reading
        if not reading.fault and reading.grains is self._read.grains:
            return
        self._read = self._connection.admit(reading, self.policy)
        if reading.fault and self.policy.keep:
            raise _Refused(_outcome(reading.fault))
        if reading.fault:
            self._faults.append(reading.fault)

    def _judge_resources(self, pillar: Pillar) -> None:
        """Where Salt's own code has to refresh them, nobody can vouch for how that goes."""
        if not (self.policy.judge and contract.RESOURCES.broken):
            return
        if has_resources(self._minion.opts, pillar):
            fault = contract.misfit(*contract.RESOURCES.broken).faults[0]
            if self.policy.is_staged:
                raise _Refused(_outcome(fault))
            self._faults.append(fault)

    def _end(self, resources: Resources, connected: bool) -> Outcome:
        if self._stored is None:
            return _not_fetched(self._minion, connected)._replace(unchanged=self.policy.is_staged)
        if not self._run.superseded:
            private.share_pillar(self._minion, self._stored)
        if self._faults:
            return _outcome(self._faults[0])
        if self.policy.judge and resources.in_use:
            return resources.outcome()
        return Outcome(protocol.FRESH)


def _outcome(fault: Fault | None) -> Outcome:
    if fault:
        return Outcome(protocol.FAILED, fault.text, fault.detail, misfit=fault.kind == "misfit")
    return Outcome(protocol.FRESH)


def _not_fetched(minion: Minion, connected: bool) -> Outcome:
    if minion.opts.get("master_type") == "disable":
        return Outcome(protocol.FAILED, protocol.MASTERLESS)
    if not connected:
        return Outcome(protocol.UNREACHABLE, "the minion is not connected to it")
    return Outcome(protocol.UNREACHABLE, "it sent no pillar: it is down, or it refused the request")


def _crashed(exc: Exception) -> Outcome:
    log.error("A refresh failed", exc_info=exc)
    if isinstance(exc, Failure):
        return _outcome(exc.faults[0])
    # The exception's text could quote pillar, so it stays off the bus.
    return Outcome(protocol.FAILED, f"the refresh raised {type(exc).__name__}; see the minion log")


def _now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")


# The order of the refreshes.


class Run:
    """One refresh, and those who wait for it."""

    def __init__(self) -> None:
        self.flags: set[str] = set()
        self.waiters: list[Waiter] = []
        self.superseded = False


class Queue:
    """Calls ``start(run)`` for each run; the owner answers with ``claim`` and ``finish``.

    It does no I/O, and knows nothing of Salt.

    1. A request is answered by a run that starts after it, never by one already in flight.
    2. Requests that arrive during a run share the next one, with the union of their flags.
    3. The next run waits for the current one, but no longer than ``PATIENCE``: a request to a
       master that died holds on for minutes, and must not hold up the ones after it is back.
    4. A run may store its pillar only if no later run has. Storing takes over the waiters of the
       earlier runs, so a late answer can neither undo a success nor leave anyone waiting.
    """

    def __init__(
        self, start: Callable[[Run], object], later: Callable[[float, Callable[[], None]], object]
    ) -> None:
        self._start = start
        self._later = later
        self._next = Run()
        self._running: list[Run] = []
        self._blocker: Run | None = None

    @property
    def waiting(self) -> int:
        return sum(len(run.waiters) for run in (*self._running, self._next))

    def submit(self, flags: Iterable[str], waiter: Waiter) -> None:
        self._next.flags.update(flags)
        self._next.waiters.append(waiter)
        self._advance()

    def claim(self, run: Run) -> bool:
        """Tell whether *run* may store the pillar that it has just received."""
        if run.superseded:
            return False
        while self._running[0] is not run:
            earlier = self._running.pop(0)
            earlier.superseded = True
            run.waiters += earlier.waiters
            earlier.waiters = []
        return True

    def finish(self, run: Run, outcome: Outcome) -> None:
        if run.superseded:
            return
        self._running.remove(run)
        waiters = run.waiters
        run.waiters = []
        for waiter in waiters:
            waiter(outcome)
        self._unblock(run)

    def _unblock(self, run: Run) -> None:
        if self._blocker is run:
            self._blocker = None
            self._advance()

    def _advance(self) -> None:
        if self._blocker is not None or not self._next.waiters:
            return
        run = self._next
        self._next = Run()
        # This run may end up answering the waiters of those that it overtakes.
        run.flags.update(*(earlier.flags for earlier in self._running))
        self._running.append(run)
        self._blocker = run
        self._later(PATIENCE, lambda: self._unblock(run))
        self._start(run)
