"""A refresh inside the daemon: Salt's own methods, with a judgement before anything is stored.

Salt reloads code and grains first, and fetches the pillar afterwards. It takes grains of which some
have failed, and a pillar that has not rendered. How much of that a refresh lets happen is its
``Mode``, in ``_saltutil_queue.py``.

The master targets by the grains of its last compile. So if those do not go live, it is sent the
live ones again.

Pillar refreshes take their turn in the queue. The other kinds wait for no master, so nothing can
overtake them and they run at once.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import itertools
import logging
import math
import sys
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypedDict

import salt.pillar
from salt.exceptions import SaltClientError
from salt.loader.lazy import LazyLoader
from salt.minion import Minion

from . import _saltutil_compat as compat
from . import _saltutil_expect as expect
from . import _saltutil_protocol as protocol
from ._saltutil_compat import gen
from ._saltutil_data import Grains, Pillar, as_written, differs, timestamp
from ._saltutil_errors import Failure, Fault, pillar_fault
from ._saltutil_grains import (
    READ_AT,
    SOURCES,
    GrainsPillarLoop,
    Reading,
    read_grains,
    read_unjudged,
)
from ._saltutil_overlay import Methods, Overlay, copy_opts, linked_loaders, rebind, shrink_opts
from ._saltutil_protocol import Outcome
from ._saltutil_queue import Mode, Policy, Queue, Run, Waiter
from ._saltutil_resources import Resources

log = logging.getLogger(__name__)


# The settings for a whole schedule, with their defaults.
_SCHEDULE_SETTINGS = {
    "enabled": True,
    "skip_during_range": None,
    "skip_function": None,
    "splay": None,
}


class ConnectionState(TypedDict, total=False):
    """What is known of a master connection. It is plain data, because it outlives upgrades."""

    # A pillar has reached the hook, and was stored or refused. One from before the hook is older.
    stored: bool
    suspect: bool
    last_refresh: dict[str, str | None]
    kept: dict[str, dict[str, str]]


def state_of(minion: Minion) -> ConnectionState:
    """Return the hook's state for one connection. It stays when the hook is upgraded."""
    known: ConnectionState = vars(minion).setdefault("_saltutil_wait", {})
    return known


class Superseded(Exception):
    """Aborts Salt's refresh between receiving a pillar and storing it."""

    def __init__(self) -> None:
        super().__init__("saltutil-wait dropped a late pillar: a newer one is already live")


class _Unsettled(Exception):
    """Aborts a refresh whose pillar has changed the grains that it was compiled from."""


class _KeptOut(Exception):
    """Aborts a refresh whose grains or pillar may not go live."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class NewGrains(NamedTuple):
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

    def __init__(self, minion: Minion, stock: Methods, ended: Callable[[bool], None]) -> None:
        self.queue = Queue(
            lambda run: gen.convert_yielded(self._run(run)), minion.io_loop.call_later
        )
        self.minion = minion
        self.live = LiveData(minion, stock)
        self._ended = ended
        self._unknown_arguments: dict[str, object] = {}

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
        # It may also have cached a pillar that it compiled from the other grains.
        self.refresh_pillar(Policy(Mode.REPAIR, clean_cache=True))

    def follow_undo(self, installed_at: float) -> None:
        """Go back to the old files, which a job had replaced from *installed_at* until now."""
        if self.live.reloaded_at < installed_at and not self.queue.waiting:
            grains = self.minion.opts["grains"]
            reload_with(self.minion, self.live.stock["module_refresh"], grains)
        else:
            # Somebody else's refresh has read the grains with the new files, or is doing so. A
            # pillar may have been compiled from those grains too.
            policy = Policy(Mode.KEEPING, force_refresh=True, clean_cache=True)
            self.live.reload_modules(policy)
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
        except _KeptOut as exc:
            outcome = exc.outcome._replace(unchanged=True)
        except Exception as exc:
            outcome = _crashed(exc)
        self._note(outcome)
        return outcome

    async def _refresh_without_pillar(self, steps: Collection[str], policy: Policy) -> Outcome:
        fault = None
        if protocol.MODULES in steps:
            read = self.live.admit(self.live.read_grains(policy), policy)
            fault = read.fault
            if fault and policy.is_staged:
                raise _KeptOut(_outcome_of(fault))
            self.live.check_conditions(policy, read.grains, self.minion.opts.get("pillar") or {})
            self.live.go_live(read, force_refresh=policy.force_refresh)
        if protocol.BEACONS in steps:
            self.minion.beacons_refresh()
        # The matchers hold their own copy of the grains, which a module refresh has reread.
        if protocol.MODULES in steps or protocol.MATCHERS in steps:
            self.minion.matchers_refresh()
        if protocol.RESOURCES in steps and not fault:
            resources = Resources(self.minion)
            await resources.refresh()
            return resources.outcome()
        return _outcome_of(fault)

    async def _run(self, run: Run) -> None:
        refresh = _PillarRefresh(self, run, self._unknown_arguments)
        self._unknown_arguments = {}
        try:
            outcome = await refresh.run()
        except Superseded as exc:
            # Its callers are now the later refresh's. But the master has compiled this one last,
            # and would go on targeting by its old pillar.
            log.info("%s", exc)
            self.repair_master()
            return
        except Exception as exc:
            outcome = _crashed(exc)
        if run.began_with.mode >= Mode.PLAIN and not run.superseded:
            self._note(outcome)
        self.queue.finish(run, outcome)
        self._ended(refresh.was_refused)

    def _note(self, outcome: Outcome) -> None:
        known = state_of(self.minion)
        known["last_refresh"] = {
            "time": timestamp(),
            "outcome": outcome.outcome,
            "cause": outcome.cause,
        }
        if outcome.outcome == protocol.UNREACHABLE:
            known["suspect"] = True


class _PillarRefresh:
    """One run of the queue. Each round goes through Salt's own method, in these phases:

    1. ``_begin`` chooses the grains that the pillar is compiled from.
    2. Salt reloads the modules, and fetches the pillar. If it is staged, that reload is skipped.
    3. ``_before_storing`` judges the pillar, and lets staged code and grains go live.
    4. Salt stores the pillar, and ``_end`` says how it all went.

    If that pillar changes a grain that reads it, it is dropped, and another round begins.
    """

    def __init__(
        self, connection: Connection, run: Run, unknown_arguments: Mapping[str, object]
    ) -> None:
        self.was_refused = False
        self._policy = run.began_with
        # This much is fixed at the start, even if the caller who asked for it leaves.
        self._is_staged = run.began_with.is_staged
        self._connection = connection
        self._live = connection.live
        self._minion = connection.minion
        self._run = run
        self._arguments = {
            **unknown_arguments,
            "force_refresh": self._policy.force_refresh,
            "clean_cache": self._policy.clean_cache,
        }
        self._loop: GrainsPillarLoop | None = None
        self._read: NewGrains  # The grains of this round.
        self._sent: Grains | None = None  # The staged grains that the master has had last.
        self._faults: list[Fault] = []  # Those that have not kept the data out.
        self._stored: Pillar | None = None

    async def run(self) -> Outcome:
        if self._policy.mode < Mode.PLAIN:
            return await self._resend_grains()
        self._loop = self._live.grains_loop(self._policy)
        while True:
            try:
                return await self._round()
            except _Unsettled:
                log.debug("The new pillar changes a grain. Compiling again")
            except _KeptOut as exc:
                self.was_refused = True
                if self._master_has_other_grains():
                    await self._resend_grains()
                return exc.outcome._replace(unchanged=self._is_staged)

    async def _round(self) -> Outcome:
        self._begin()
        resources = Resources(self._minion)
        replaced: Methods = {"module_refresh": self._module_refresh}
        if self._policy.mode >= Mode.CHECKED and not compat.RESOURCES.broken:
            replaced.update(resources.methods())
        connected = self._minion.connected
        if self._is_staged:
            self._sent = self._read.grains
        try:
            await _run_pillar_refresh(
                self._minion,
                self._live.stock,
                self._arguments,
                self._before_storing,
                self._sent,
                replaced,
            )
        except _KeptOut:
            # The grains have changed, and Salt has not come as far as this.
            if not self._is_staged:
                self._minion.matchers_refresh()
            raise
        return self._end(resources, connected)

    def _master_has_other_grains(self) -> bool:
        opts = self._minion.opts
        if self._sent is None or not compat.has_master(opts):
            return False
        return differs("grains", opts["grains"], self._sent)

    async def _resend_grains(self) -> Outcome:
        """Have the master compile from the live grains, and change nothing in the minion."""
        connected = self._minion.connected
        retargets = self._policy.mode != Mode.RESEND
        if not (connected and await _compile_only(self._minion, retargets)):
            return _not_fetched(self._minion, connected)
        # Or an earlier refresh could still go live, with grains that the master has just lost.
        self._claim()
        return Outcome(protocol.FRESH)

    def _begin(self) -> None:
        reading = None
        if self._loop is not None:  # A fault that the new pillar may cure is none yet.
            reading = self._loop.reading._replace(fault=self._loop.reading.certain_fault)
        self._read = self._live.admit(reading, self._policy)
        if self._read.fault and self._policy.is_staged:
            raise _KeptOut(_outcome_of(self._read.fault))

    def _module_refresh(self, *args: object, **kwargs: object) -> None:
        named = named_arguments(self._live.stock["module_refresh"], args, kwargs)
        # On some releases, a proxy reloads a second time, with its new pillar.
        if self._stored is not None:
            self._live.reload_modules(self._policy, **named)
        elif not self._is_staged:
            self._live.go_live(self._read, **named)

    def _claim(self) -> None:
        """Abort if a later refresh has stored its pillar. Salt would let this older one win."""
        if not self._connection.queue.claim(self._run):
            raise Superseded
        state_of(self._minion).update({"stored": True, "suspect": False})

    def _before_storing(self, pillar: Pillar) -> None:
        self._claim()
        self._policy = self._run.policy_now()
        if self._loop is not None and self._loop.needs_another_compile(pillar):
            raise _Unsettled
        self._judge_pillar(pillar)
        compiled_from = self._read.grains
        self._judge_grains()
        self._judge_resources(pillar)
        self._live.check_conditions(self._policy, self._read.grains, pillar)
        state_of(self._minion).get("kept", {}).pop("pillar", None)
        is_newer = differs("grains", compiled_from, self._read.grains)
        if self._is_staged or is_newer:
            self._live.go_live(self._read, force_refresh=self._policy.force_refresh)
        self._stored = pillar

    def _judge_pillar(self, pillar: Pillar) -> None:
        policy = self._policy
        # Salt stores a pillar that failed to render like any other, with the cause under _errors.
        held = self._minion.opts["pillar"]
        is_lenient = policy.mode >= Mode.CHECKED and not policy.strict
        fault = pillar_fault(pillar, held, is_lenient)
        if not fault:
            return
        keeps_a_good_one = policy.mode >= Mode.KEEPING and not held.get("_errors")
        if keeps_a_good_one:
            self._live.keep("pillar", fault)
        if keeps_a_good_one or policy.is_staged:
            raise _KeptOut(_outcome_of(fault))
        self._faults.append(fault)

    def _judge_grains(self) -> None:
        """Take the grains as they are by the new pillar."""
        if self._loop is None:
            return
        reading = self._loop.reading
        if not reading.fault and reading.grains is self._read.grains:
            return
        self._read = self._live.admit(reading, self._policy)
        if reading.fault:
            self._fail(reading.fault)

    def _judge_resources(self, pillar: Pillar) -> None:
        """Where Salt's own code has to refresh them, nobody can vouch for how that goes."""
        if not (self._policy.mode >= Mode.CHECKED and compat.RESOURCES.broken):
            return
        if compat.has_resources(self._minion.opts, pillar):
            self._fail(compat.unsupported_salt(*compat.RESOURCES.broken).faults[0])

    def _fail(self, fault: Fault) -> None:
        if self._policy.is_staged:
            raise _KeptOut(_outcome_of(fault))
        self._faults.append(fault)

    def _end(self, resources: Resources, connected: bool) -> Outcome:
        if self._stored is None:
            # A master that is only slow still compiles. The caller cannot wait for it again.
            if connected and self._master_has_other_grains():
                self._connection.repair_master()
            return _not_fetched(self._minion, connected)._replace(unchanged=self._is_staged)
        if not self._run.superseded:
            _share_pillar(self._minion, self._stored)
        if self._faults:
            return _outcome_of(self._faults[0])
        if self._policy.mode >= Mode.CHECKED and resources.in_use:
            return resources.outcome()
        return Outcome(protocol.FRESH)


class LiveData:
    """The grains and the code that one ``Minion`` object has, and what may take their place.

    Salt's module refresh reads the grains itself, and takes whatever it gets. So the grains are
    read here first, judged, and then handed to Salt's method.

    *stock* holds its methods as they were before the hook.
    """

    def __init__(self, minion: Minion, stock: Methods) -> None:
        self.minion = minion
        self.stock = stock
        self.reloaded_at = -math.inf
        # A pillar refresh reads its grains long before they go live. If a module refresh comes in
        # between, those older grains must not replace its newer ones. So each read gets a number.
        self._orders = itertools.count(1)
        self._live_order = 0

    def reload_modules(self, policy: Policy, **arguments: object) -> None:
        """Reload the code, with the grains that *policy* lets through."""
        self.go_live(self.admit(self.read_grains(policy), policy), **arguments)

    def grains_loop(self, policy: Policy) -> GrainsPillarLoop | None:
        """Read the grains, unless nobody judges them."""
        if policy.mode < Mode.CHECKED:
            return None
        minion = self.minion

        def read(pillar: Pillar) -> Reading:
            return read_grains(minion.opts, _proxy_of(minion), pillar, policy.force_refresh)

        return GrainsPillarLoop(read, minion.opts.get("pillar") or {})

    def read_grains(self, policy: Policy) -> Reading | None:
        loop = self.grains_loop(policy)
        return loop.reading if loop else None

    def admit(self, reading: Reading | None, policy: Policy) -> NewGrains:
        """Decide which grains are to go live after *reading*."""
        order = next(self._orders)
        fault = reading.fault if reading else None
        if reading is None or (fault and policy.mode < Mode.KEEPING):
            proxy = _proxy_of(self.minion)
            reading = read_unjudged(self.minion.opts, proxy, policy.force_refresh)
        # With this option Salt rereads the grains for each job, so they are not kept for long.
        elif fault and not self.minion.opts.get("grains_refresh_pre_exec"):
            self.keep("grains", fault)
        return NewGrains(order, reading, fault)

    def check_conditions(self, policy: Policy, grains: Grains, pillar: Pillar) -> None:
        """Raise unless the new data meet what their callers expect."""
        if not policy.conditions:
            return
        future = copy_opts(self.minion.opts, grains=grains, pillar=pillar)
        if unmet := expect.unmet_matches(future, sorted(policy.conditions)):
            cause = f"expect is unmet: {'; '.join(unmet)}"
            raise _KeptOut(Outcome(protocol.FAILED, cause, unmet=tuple(unmet)))

    def go_live(self, read: NewGrains, **arguments: object) -> None:
        """Reload the modules with the grains of *read*, unless later ones are live already."""
        minion = self.minion
        outdated = read.order < self._live_order
        grains = minion.opts["grains"] if outdated else read.grains
        if not outdated:
            self._live_order = read.order
        if not outdated and not read.reading.fault:
            minion.opts[READ_AT] = read.reading.time
            minion.opts[SOURCES] = read.reading.sources or minion.opts.get(SOURCES)
            state_of(minion).get("kept", {}).pop("grains", None)
        reload_with(minion, self.stock["module_refresh"], grains, **arguments)
        self.reloaded_at = time.monotonic()

    def keep(self, what: str, fault: Fault) -> None:
        log.warning("Keeping the last good %s: %s", what, fault.text)
        kept = state_of(self.minion).setdefault("kept", {})
        kept.setdefault(what, {"since": timestamp()})["cause"] = fault.text


def _outcome_of(fault: Fault | None) -> Outcome:
    if fault:
        return Outcome(protocol.FAILED, fault.text, fault.detail, kind=fault.kind)
    return Outcome(protocol.FRESH)


def _crashed(exc: Exception) -> Outcome:
    log.error("A refresh failed", exc_info=exc)
    if isinstance(exc, Failure):
        return _outcome_of(exc.faults[0])
    # The exception's text could quote pillar, so it stays off the bus.
    return Outcome(protocol.FAILED, f"the refresh raised {type(exc).__name__}; see the minion log")


def _not_fetched(minion: Minion, connected: bool) -> Outcome:
    if minion.opts.get("master_type") == "disable":
        return Outcome(protocol.FAILED, protocol.MASTERLESS)
    if not connected:
        return Outcome(protocol.UNREACHABLE, "the minion is not connected to it")
    return Outcome(protocol.UNREACHABLE, "it sent no pillar: it is down, or it refused the request")


# Running Salt's own methods.


def reload_with(
    minion: Minion, module_refresh: Callable[..., object], grains: Grains, **arguments: object
) -> None:
    """Run Salt's module refresh with *grains*, where it would read them itself."""
    minion.opts["grains"] = grains
    load = functools.partial(minion._load_modules, grains=grains)
    module_refresh(Overlay(minion, _load_modules=load), **arguments)


async def _run_pillar_refresh(
    minion: Minion,
    stock: Methods,
    arguments: Mapping[str, object],
    before_storing: Callable[[Pillar], None],
    staged_grains: Grains | None,
    replaced: Methods,
) -> None:
    """Run Salt's pillar refresh, with some of the minion's methods *replaced*.

    *before_storing* sees the new pillar, and may raise to keep it out. The pillar is compiled
    from *staged_grains* if there are any, while the minion still has its own.
    """

    # Salt calls this method only after a good fetch, and stores the pillar right after it. So this
    # is the one place to step in, and the new pillar is still only a local variable of its caller.
    def pillar_schedule_refresh(current: object, new: object) -> object:
        before_storing(sys._getframe(1).f_locals["new_pillar"])
        vars(overlay).pop("opts", None)  # From here on, Salt must store into the real options.
        return stock["pillar_schedule_refresh"](minion, _jobs_to_carry_on(minion, new), new)

    overlay = Overlay(minion, **replaced, pillar_schedule_refresh=pillar_schedule_refresh)
    if not hasattr(minion, "tok"):
        # A sub-proxy has no token. Up to 3008.6, registering would abort its refresh halfway.
        vars(overlay)["_register_resources_with_master"] = lambda: gen.sleep(0)
    staged = None
    if staged_grains is not None:
        staged = copy_opts(minion.opts, grains=staged_grains)
        vars(overlay)["opts"] = staged
    merges = minion.opts.get("ssh_merge_pillar")
    if minion.opts["file_client"] == "local":
        # A local compile would merge the old pillar in, with its removed keys and its errors.
        overlay.opts["ssh_merge_pillar"] = False
    try:
        await stock["pillar_refresh"](overlay, **arguments)
    finally:
        if staged is not None:  # The request's timer holds on to it for a minute.
            staged["grains"] = {}
            shrink_opts(staged)
        if merges:
            minion.opts["ssh_merge_pillar"] = merges


def _jobs_to_carry_on(minion: Minion, new: Any) -> dict[str, object]:
    """Choose, among the pillar's scheduled jobs, those that may keep their timers.

    Salt replaces a job that has a new or a changed field, but not one that has only lost a field.
    """
    current = minion.opts["pillar"].get("schedule", {})
    settings = {**new, **minion.opts.get("schedule", {})}
    # The scheduler also remembers a setting for the whole schedule after that is gone.
    for name, default in _SCHEDULE_SETTINGS.items():
        if name in current and name not in settings:
            setattr(minion.schedule, name, default)
    return {
        name: job
        for name, job in current.items()
        if isinstance(job, Mapping)
        and not _has_lost_a_field(as_written(name, job, settings), new.get(name))
    }


def _has_lost_a_field(old: object, new: object) -> bool:
    if not isinstance(old, Mapping):
        return False
    if not isinstance(new, Mapping):
        return True
    fields = [field for field in old if not str(field).startswith("_")]
    return any(field not in new or _has_lost_a_field(old[field], new[field]) for field in fields)


async def _compile_only(minion: Minion, retargets: bool) -> bool:
    """Have the master compile a pillar from the live grains, drop that, and tell if it came."""
    opts = minion.opts
    arguments = {"pillarenv": opts.get("pillarenv"), "clean_cache": True}
    if "snapshot" in inspect.signature(salt.pillar.get_async_pillar).parameters:
        arguments["snapshot"] = retargets
    compiler = salt.pillar.get_async_pillar(
        opts, opts["grains"], opts["id"], opts["saltenv"], **arguments
    )
    try:
        await compiler.compile_pillar()
    except SaltClientError as exc:
        log.error("Could not send the master the minion's grains: %s", exc)
        return False
    finally:
        if hasattr(compiler, "aclose"):  # On a running loop, 3008.7 can close it only this way.
            await compiler.aclose()
        else:
            compiler.destroy()
    return True


def _share_pillar(minion: Minion, pillar: Pillar) -> None:
    """Give the new pillar to the loaders that Salt built before it stored that pillar."""
    compat.confirm(compat.PILLAR_IS_STORED, minion.opts["pillar"] is pillar)
    for loader in (*linked_loaders([minion.functions, minion.returners]), _proxy_of(minion)):
        if loader is not None:
            rebind(loader, {"pillar": pillar})


def _proxy_of(minion: Minion) -> LazyLoader | None:
    proxy = getattr(minion, "proxy", None)
    return proxy if isinstance(proxy, LazyLoader) else None


def named_arguments(
    method: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """Name all the arguments of a call to one of Salt's methods, known to us or not."""
    names = list(inspect.signature(method).parameters)[1:]
    return {**dict(zip(names, args, strict=False)), **kwargs}
