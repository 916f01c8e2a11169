"""One pillar refresh: Salt's own method, with a judgement just before it stores the pillar.

* With ``keep``, broken grains or a broken pillar do not replace good ones.
* Salt reloads code and grains first and fetches the pillar afterwards, so a pillar that fails would
  leave half a change. If the refresh is ``staged``, all of it waits until a good pillar is in hand.
* If that pillar changes a grain that reads it, it is dropped, and compiled again.
* The master targets by the grains of its last compile. If those do not go live, it is sent the live
  ones again.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping

from salt.minion import Minion

from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_contract as contract
from . import _saltutil_salt_minion as private
from ._saltutil_core_changes import differs
from ._saltutil_core_data import Grains, Pillar
from ._saltutil_core_faults import Fault, pillar_fault
from ._saltutil_core_protocol import Outcome
from ._saltutil_core_reading import GrainsPillarLoop
from ._saltutil_daemon_live import KeptOut, LiveData, NewGrains, outcome_of
from ._saltutil_daemon_queue import Queue, Run
from ._saltutil_salt_master import has_master
from ._saltutil_salt_minion import state_of
from ._saltutil_salt_resources import Resources, has_resources

log = logging.getLogger(__name__)


class Superseded(Exception):
    """Aborts Salt's refresh between receiving a pillar and storing it."""

    def __init__(self) -> None:
        super().__init__("saltutil-wait dropped a late pillar: a newer one is already live")


class _Unsettled(Exception):
    """Aborts a refresh whose pillar has changed the grains that it was compiled from."""


class PillarRefresh:
    """One run of the queue. Each round goes through Salt's own method, in these phases:

    1. ``_begin`` chooses the grains that the pillar is compiled from.
    2. Salt reloads the modules, and fetches the pillar. If it is staged, that reload is skipped.
    3. ``_before_storing`` judges the pillar, and lets staged code and grains go live.
    4. Salt stores the pillar, and ``_end`` says how it all went.
    """

    def __init__(
        self,
        live: LiveData,
        queue: Queue,
        repair_master: Callable[[], None],
        run: Run,
        unknown_arguments: Mapping[str, object],
    ) -> None:
        self.was_refused = False
        self._policy = run.began_with
        # This much is fixed at the start, even if the caller who asked for it leaves.
        self._is_staged = run.began_with.staged
        self._live = live
        self._queue = queue
        self._repair_master = repair_master
        self._minion = live.minion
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
        if not self._policy.stores:
            return await self._resend_grains()
        self._loop = self._live.grains_loop(self._policy)
        while True:
            try:
                return await self._round()
            except _Unsettled:
                log.debug("The new pillar changes a grain. Compiling again")
            except KeptOut as exc:
                self.was_refused = True
                if self._master_has_other_grains():
                    await self._resend_grains()
                return exc.outcome._replace(unchanged=self._is_staged)

    async def _round(self) -> Outcome:
        self._begin()
        resources = Resources(self._minion)
        replaced: private.Methods = {"module_refresh": self._module_refresh}
        if self._policy.reports_faults and not contract.RESOURCES.broken:
            replaced.update(resources.methods())
        connected = self._minion.connected
        if self._is_staged:
            self._sent = self._read.grains
        try:
            await private.run_pillar_refresh(
                self._minion,
                self._live.stock,
                self._arguments,
                self._before_storing,
                self._sent,
                replaced,
            )
        except KeptOut:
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
        if self._loop is not None:  # A fault that the new pillar may cure is none yet.
            reading = self._loop.reading._replace(fault=self._loop.reading.certain_fault)
        self._read = self._live.admit(reading, self._policy)
        if self._read.fault and self._policy.staged:
            raise KeptOut(outcome_of(self._read.fault))

    def _module_refresh(self, *args: object, **kwargs: object) -> None:
        named = private.named_arguments(self._live.stock["module_refresh"], args, kwargs)
        # On some releases, a proxy reloads a second time, with its new pillar.
        if self._stored is not None:
            self._live.reload_modules(self._policy, **named)
        elif not self._is_staged:
            self._live.go_live(self._read, **named)

    def _claim(self) -> None:
        """Abort if a later refresh has stored its pillar. Salt would let this older one win."""
        if not self._queue.claim(self._run):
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
        self._live.check_guards(self._policy, self._read.grains, pillar)
        state_of(self._minion).get("kept", {}).pop("pillar", None)
        is_newer = differs("grains", compiled_from, self._read.grains)
        if self._is_staged or is_newer:
            self._live.go_live(self._read, force_refresh=self._policy.force_refresh)
        self._stored = pillar

    def _judge_pillar(self, pillar: Pillar) -> None:
        policy = self._policy
        # Salt stores a pillar that failed to render like any other, with the cause under _errors.
        held = self._minion.opts["pillar"]
        fault = pillar_fault(
            pillar, held, allows_old_pillar_errors=policy.reports_faults and not policy.strict
        )
        if not fault:
            return
        has_a_good_one = not held.get("_errors")
        if policy.keep and has_a_good_one:
            self._live.keep("pillar", fault)
        if policy.staged or (policy.keep and has_a_good_one):
            raise KeptOut(outcome_of(fault))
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
        if not (self._policy.reports_faults and contract.RESOURCES.broken):
            return
        if has_resources(self._minion.opts, pillar):
            self._fail(contract.unsupported_salt(*contract.RESOURCES.broken).faults[0])

    def _fail(self, fault: Fault) -> None:
        if self._policy.staged:
            raise KeptOut(outcome_of(fault))
        self._faults.append(fault)

    def _end(self, resources: Resources, connected: bool) -> Outcome:
        if self._stored is None:
            # A master that is only slow still compiles. The caller cannot wait for it again.
            if connected and self._master_has_other_grains():
                self._repair_master()
            return _not_fetched(self._minion, connected)._replace(unchanged=self._is_staged)
        if not self._run.superseded:
            private.share_pillar(self._minion, self._stored)
        if self._faults:
            return outcome_of(self._faults[0])
        if self._policy.reports_faults and resources.in_use:
            return resources.outcome()
        return Outcome(protocol.FRESH)


def _not_fetched(minion: Minion, connected: bool) -> Outcome:
    if minion.opts.get("master_type") == "disable":
        return Outcome(protocol.FAILED, protocol.MASTERLESS)
    if not connected:
        return Outcome(protocol.UNREACHABLE, "the minion is not connected to it")
    return Outcome(protocol.UNREACHABLE, "it sent no pillar: it is down, or it refused the request")
