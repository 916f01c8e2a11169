"""Run Salt's own refreshes on one master connection, and find out how they went.

1. It watches Salt read the grains, so that it can tell where each comes from, and if all are whole.
2. With ``keep``, broken grains or a broken pillar do not replace good ones.
3. If it is ``staged``, the code and the grains too stay as they are until a good pillar is in hand.
4. If that pillar changes a grain that reads it, it is dropped, and compiled again.
5. The master targets by the grains of its last compile. If those do not go live, it is sent the
   live ones again.
"""

from __future__ import annotations

import asyncio
import datetime
import itertools
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from salt.minion import Minion

from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_contract as contract
from . import _saltutil_salt_minion as private
from ._saltutil_core_changes import differs
from ._saltutil_core_faults import Failure, Fault, pillar_fault
from ._saltutil_core_protocol import Grains, Outcome, Pillar
from ._saltutil_daemon_queue import Policy, Queue, Run, Waiter
from ._saltutil_salt_grains import READ_AT, SOURCES, Reading, Settling, read_grains, read_unjudged
from ._saltutil_salt_loader import copy_opts, unmet_matches
from ._saltutil_salt_master import has_master
from ._saltutil_salt_minion import Resources, gen, has_resources, record

log = logging.getLogger(__name__)

# The master may also have cached a pillar that it compiled from the other grains.
_REPAIR = Policy(stores=False, clean_cache=True)
# A job's trial has not changed what "salt -I" goes by on 3008.7, and so neither may this.
RESEND_GRAINS = _REPAIR._replace(retargets=False)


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
    reading: Reading
    fault: Fault | None  # It differs from the reading's if broken grains are taken as they are.

    @property
    def grains(self) -> Grains:
        return self.reading.grains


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
        self._ended = ended
        self._unknown_arguments: dict[str, object] = {}
        self._orders = itertools.count(1)
        self._live_order = 0
        self._reloaded_at = -math.inf

    def refresh_pillar(
        self,
        policy: Policy,
        unknown_arguments: Mapping[str, object] | None = None,
        has_left: Callable[[], bool] = lambda: False,
    ) -> asyncio.Future[Outcome]:
        """Queue a refresh of code, grains and pillar. Salt's method gets *unknown_arguments*."""
        future: asyncio.Future[Outcome] = gen.Future()

        def answer(outcome: Outcome) -> None:
            if not future.done():  # It is cancelled at shutdown.
                future.set_result(outcome)

        self._unknown_arguments.update(unknown_arguments or {})
        self.queue.submit(Waiter(policy, answer, has_left))
        return future

    def repair_master(self) -> None:
        """Compile once more: another compile has left data in the master that is not live."""
        self.refresh_pillar(_REPAIR)

    def reload_modules(self, policy: Policy, **arguments: object) -> None:
        """Reload the code, with the grains that *policy* lets through."""
        self.go_live(self.admit(self._read_grains(policy), policy), **arguments)

    def follow_undo(self, installed_at: float) -> None:
        """Go back to the old files, which a job had replaced from *installed_at* until now."""
        if self._reloaded_at < installed_at and not self.queue.waiting:
            grains = self.minion.opts["grains"]
            private.reload_with(self.minion, self.stock["module_refresh"], grains)
        else:
            # Somebody else's refresh has read the grains with the new files, or is doing so. A
            # pillar may have been compiled from those grains too.
            policy = Policy(force_refresh=True, clean_cache=True, judge=True, keep=True)
            self.reload_modules(policy)
            self.refresh_pillar(policy)
        self.minion.matchers_refresh()

    async def refresh(
        self, steps: Collection[str], policy: Policy, has_left: Callable[[], bool]
    ) -> Outcome:
        """Carry out the steps of one request. Never raises."""
        if protocol.PILLAR in steps:  # It includes all the other steps.
            return await self.refresh_pillar(policy, has_left=has_left)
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
            if fault and policy.staged:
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
        """Read the grains, unless nobody judges them."""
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
        fault = reading.fault if reading else None
        if reading is None or (fault and not policy.keep):
            proxy = private.proxy_of(self.minion)
            reading = read_unjudged(self.minion.opts, proxy, policy.force_refresh)
        # With this option Salt rereads the grains for each job, so they are not kept for long.
        elif fault and not self.minion.opts.get("grains_refresh_pre_exec"):
            self.keep("grains", fault)
        return _Read(order, reading, fault)

    def check_guards(self, policy: Policy, grains: Grains, pillar: Pillar) -> None:
        """Raise unless the new data meet what their callers expect."""
        if not policy.guards:
            return
        future = copy_opts(self.minion.opts, grains=grains, pillar=pillar)
        if unmet := unmet_matches(future, sorted(policy.guards)):
            cause = f"expect is unmet: {'; '.join(unmet)}"
            raise _Refused(Outcome(protocol.FAILED, cause, unmet=tuple(unmet)))

    def go_live(self, read: _Read, **arguments: object) -> None:
        """Reload the modules with the grains of *read*, unless later ones are live already."""
        minion = self.minion
        outdated = read.order < self._live_order
        grains = minion.opts["grains"] if outdated else read.grains
        if not outdated:
            self._live_order = read.order
        if not outdated and not read.reading.fault:
            minion.opts[READ_AT] = read.reading.time
            minion.opts[SOURCES] = read.reading.sources or minion.opts.get(SOURCES)
            record(minion).get("kept", {}).pop("grains", None)
        private.reload_with(minion, self.stock["module_refresh"], grains, **arguments)
        self._reloaded_at = time.monotonic()

    def keep(self, what: str, fault: Fault) -> None:
        log.warning("Keeping the last good %s: %s", what, fault.text)
        kept = record(self.minion).setdefault("kept", {})
        kept.setdefault(what, {"since": _now()})["cause"] = fault.text

    async def _run(self, run: Run) -> None:
        refresh = _PillarRefresh(self, run, self._unknown_arguments)
        self._unknown_arguments = {}
        try:
            outcome = await refresh.run()
        except Superseded as exc:
            log.info("%s", exc)
            self.repair_master()
            return
        except Exception as exc:
            outcome = _crashed(exc)
        if run.began_with.stores and not run.superseded:
            self._note(outcome)
        self.queue.finish(run, outcome)
        self._ended(refresh.was_refused)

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
        self.was_refused = False
        self._policy = run.began_with
        # This much is fixed at the start, even if the caller who asked for it leaves.
        self._is_staged = run.began_with.staged
        self._connection = connection
        self._minion = connection.minion
        self._run = run
        self._arguments = {
            **unknown_arguments,
            "force_refresh": self._policy.force_refresh,
            "clean_cache": self._policy.clean_cache,
        }
        self._settling: Settling | None = None
        self._read: _Read  # The grains of this round.
        self._sent: Grains | None = None  # The staged grains that the master has had last.
        self._faults: list[Fault] = []  # Those that have not kept the data out.
        self._stored: Pillar | None = None

    async def run(self) -> Outcome:
        if not self._policy.stores:
            return await self._resend_grains()
        self._settling = self._connection.settling(self._policy)
        while True:
            try:
                return await self._round()
            except _Unsettled:
                log.debug("The new pillar changes a grain. Compiling again")
            except _Refused as exc:
                self.was_refused = True
                if self._master_has_other_grains():
                    await self._resend_grains()
                return exc.outcome._replace(unchanged=self._is_staged)

    async def _round(self) -> Outcome:
        self._begin()
        resources = Resources(self._minion)
        replaced: private.Methods = {"module_refresh": self._module_refresh}
        if self._policy.judge and not contract.RESOURCES.broken:
            replaced.update(resources.methods())
        connected = self._minion.connected
        if self._is_staged:
            self._sent = self._read.grains
        try:
            await private.run_pillar_refresh(
                self._minion,
                self._connection.stock,
                self._arguments,
                self._before_storing,
                self._sent,
                replaced,
            )
        except _Refused:
            # The grains have changed, and Salt has not come as far as this.
            if not self._is_staged:
                self._minion.matchers_refresh()
            raise
        return self._end(resources, connected)

    def _master_has_other_grains(self) -> bool:
        opts = self._minion.opts
        if self._sent is None or not has_master(opts):
            return False
        return differs("grains", opts["grains"], self._sent)

    async def _resend_grains(self) -> Outcome:
        """Have the master compile from the live grains, and change nothing in the minion."""
        connected = self._minion.connected
        if not (connected and await private.compile_only(self._minion, self._policy.retargets)):
            return _not_fetched(self._minion, connected)
        # Or an earlier refresh could still go live, with grains that the master has just lost.
        self._claim()
        return Outcome(protocol.FRESH)

    def _begin(self) -> None:
        reading = None
        if self._settling is not None:  # A fault that the new pillar may cure is none yet.
            reading = self._settling.reading._replace(fault=self._settling.reading.incurable_fault)
        self._read = self._connection.admit(reading, self._policy)
        if self._read.fault and self._policy.staged:
            raise _Refused(_outcome(self._read.fault))

    def _module_refresh(self, *args: object, **kwargs: object) -> None:
        named = private.named_arguments(self._connection.stock["module_refresh"], args, kwargs)
        # On some releases, a proxy reloads a second time, with its new pillar.
        if self._stored is not None:
            self._connection.reload_modules(self._policy, **named)
        elif not self._is_staged:
            self._connection.go_live(self._read, **named)

    def _claim(self) -> None:
        if not self._connection.queue.claim(self._run):
            raise Superseded
        record(self._minion).update({"stored": True, "suspect": False})

    def _before_storing(self, pillar: Pillar) -> None:
        connection = self._connection
        self._claim()
        self._policy = self._run.policy_now()
        if self._settling is not None and self._settling.needs_another_compile(pillar):
            raise _Unsettled
        self._judge_pillar(pillar)
        compiled_from = self._read.grains
        self._judge_grains()
        self._judge_resources(pillar)
        connection.check_guards(self._policy, self._read.grains, pillar)
        record(self._minion).get("kept", {}).pop("pillar", None)
        is_newer = differs("grains", compiled_from, self._read.grains)
        if self._is_staged or is_newer:
            connection.go_live(self._read, force_refresh=self._policy.force_refresh)
        self._stored = pillar

    def _judge_pillar(self, pillar: Pillar) -> None:
        policy = self._policy
        held = self._minion.opts["pillar"]
        fault = pillar_fault(pillar, held, lenient=policy.judge and not policy.strict)
        if not fault:
            return
        has_a_good_one = not held.get("_errors")
        if policy.keep and has_a_good_one:
            self._connection.keep("pillar", fault)
        if policy.staged or (policy.keep and has_a_good_one):
            raise _Refused(_outcome(fault))
        self._faults.append(fault)

    def _judge_grains(self) -> None:
        """Take the grains as they are by the new pillar."""
        if self._settling is None:
            return
        reading = self._settling.reading
        if not reading.fault and reading.grains is self._read.grains:
            return
        self._read = self._connection.admit(reading, self._policy)
        if reading.fault:
            self._fail(reading.fault)

    def _judge_resources(self, pillar: Pillar) -> None:
        """Where Salt's own code has to refresh them, nobody can vouch for how that goes."""
        if not (self._policy.judge and contract.RESOURCES.broken):
            return
        if has_resources(self._minion.opts, pillar):
            self._fail(contract.misfit(*contract.RESOURCES.broken).faults[0])

    def _fail(self, fault: Fault) -> None:
        if self._policy.staged:
            raise _Refused(_outcome(fault))
        self._faults.append(fault)

    def _end(self, resources: Resources, connected: bool) -> Outcome:
        if self._stored is None:
            # A master that is only slow still compiles. The caller cannot wait for it again.
            if connected and self._master_has_other_grains():
                self._connection.repair_master()
            return _not_fetched(self._minion, connected)._replace(unchanged=self._is_staged)
        if not self._run.superseded:
            private.share_pillar(self._minion, self._stored)
        if self._faults:
            return _outcome(self._faults[0])
        if self._policy.judge and resources.in_use:
            return resources.outcome()
        return Outcome(protocol.FRESH)


def _outcome(fault: Fault | None) -> Outcome:
    if fault:
        return Outcome(protocol.FAILED, fault.text, fault.detail, kind=fault.kind)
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
