"""Run the refreshes of one master connection, and note how they went.

Pillar refreshes take their turn in ``daemon_queue``, and each of them is a ``daemon_refresh``. The
other kinds wait for no master, so nothing can overtake them and they run at once.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping

from salt.minion import Minion

from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_minion as private
from ._saltutil_core_data import timestamp
from ._saltutil_core_faults import Failure
from ._saltutil_core_protocol import Outcome
from ._saltutil_daemon_live import KeptOut, LiveData, outcome_of
from ._saltutil_daemon_queue import Policy, Queue, Run, Waiter
from ._saltutil_daemon_refresh import PillarRefresh, Superseded
from ._saltutil_salt_minion import state_of
from ._saltutil_salt_release import gen
from ._saltutil_salt_resources import Resources

log = logging.getLogger(__name__)

# The master may also have cached a pillar that it compiled from the other grains.
_REPAIR = Policy(stores=False, clean_cache=True)
# On 3008.7 a job's trial compile does not update the pillar that "salt -I" goes by, so the compile
# that follows it up must not either.
RESEND_GRAINS = _REPAIR._replace(retargets=False)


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
        self.refresh_pillar(_REPAIR)

    def follow_undo(self, installed_at: float) -> None:
        """Go back to the old files, which a job had replaced from *installed_at* until now."""
        if self.live.reloaded_at < installed_at and not self.queue.waiting:
            grains = self.minion.opts["grains"]
            private.reload_with(self.minion, self.live.stock["module_refresh"], grains)
        else:
            # Somebody else's refresh has read the grains with the new files, or is doing so. A
            # pillar may have been compiled from those grains too.
            policy = Policy(force_refresh=True, clean_cache=True, reports_faults=True, keep=True)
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
        except KeptOut as exc:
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
            if fault and policy.staged:
                raise KeptOut(outcome_of(fault))
            self.live.check_guards(policy, read.grains, self.minion.opts.get("pillar") or {})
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
        return outcome_of(fault)

    async def _run(self, run: Run) -> None:
        refresh = PillarRefresh(
            self.live, self.queue, self.repair_master, run, self._unknown_arguments
        )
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
        if run.began_with.stores and not run.superseded:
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


def _crashed(exc: Exception) -> Outcome:
    log.error("A refresh failed", exc_info=exc)
    if isinstance(exc, Failure):
        return outcome_of(exc.faults[0])
    # The exception's text could quote pillar, so it stays off the bus.
    return Outcome(protocol.FAILED, f"the refresh raised {type(exc).__name__}; see the minion log")
