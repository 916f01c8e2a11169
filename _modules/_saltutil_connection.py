"""Daemon side: run Salt's own refreshes on one master connection, and find out how they went."""

from __future__ import annotations

import datetime
import logging
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from . import _saltutil_protocol as protocol
from ._saltutil_grains import grain_errors, raising_grains
from ._saltutil_queue import Queue, Run
from ._saltutil_report import render_errors
from ._saltutil_salt import Overlay, gen, is_loader, linked_loaders, rebind

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    outcome: str
    cause: str | None = None


class Superseded(Exception):
    """Aborts Salt's refresh between receiving a pillar and storing it."""

    def __init__(self) -> None:
        super().__init__("saltutil-wait dropped a late pillar: a newer one is already live")


def record(minion: Any) -> dict[str, Any]:
    """Return what is known of a connection: plain data on the Minion, so it outlives upgrades."""
    known: dict[str, Any] = vars(minion).setdefault("_saltutil_wait", {})
    return known


class Connection:
    """One ``Minion`` object. *stock* holds its methods as they were before the hook."""

    def __init__(self, minion: Any, stock: dict[str, Any], idle: Callable[[], None]) -> None:
        self.minion = minion
        self.queue = Queue(
            lambda run: gen.convert_yielded(self._run(run)), minion.io_loop.call_later
        )
        self._stock = stock
        self._idle = idle
        self._raised: list[str] = []  # the grain functions that raised, at the latest forced read
        self._merges_pillar = minion.opts.get("ssh_merge_pillar")

    def refresh_pillar(self, flags: Iterable[str]) -> Any:
        """Queue a refresh of code, grains and pillar; return a future of its ``Outcome``."""
        future = gen.Future()

        def answer(outcome: Outcome) -> None:
            if not future.done():  # cancelled at shutdown
                future.set_result(outcome)

        self.queue.submit(flags, answer)
        return future

    def repair_master(self) -> None:
        """Compile once more: the late compile has left its old data in the master's caches."""
        self.refresh_pillar(record(self.minion).get("flags", ()))

    async def refresh(self, steps: Collection[str], flags: Collection[str]) -> Outcome:
        """Carry out the steps of one request. Never raises."""
        minion, outcome = self.minion, Outcome(protocol.FRESH)
        try:
            if protocol.PILLAR in steps:  # includes all the other steps
                return self._with_grains(await self.refresh_pillar(flags), flags)
            if protocol.MODULES in steps:
                self._reload_modules("force_refresh" in flags)
            if protocol.BEACONS in steps:
                minion.beacons_refresh()
            # The matchers hold their own copy of the grains, which a module refresh has reread.
            if protocol.MODULES in steps or protocol.MATCHERS in steps:
                minion.matchers_refresh()
            if protocol.RESOURCES in steps:
                outcome = await self._refresh_resources()
            outcome = self._with_grains(outcome, flags)
        except Exception as exc:
            outcome = _crashed(exc)
        self._note(outcome)
        return outcome

    def _reload_modules(self, force_refresh: bool = False, *args: Any, **kwargs: Any) -> None:
        with raising_grains() as raised:
            self.minion.module_refresh(force_refresh, *args, **kwargs)
        if force_refresh:  # any other read may have come from the grains cache
            self._raised = raised

    def _with_grains(self, outcome: Outcome, flags: Collection[str]) -> Outcome:
        """Fail a request for new grains if some could not be read. Others do not mind."""
        if outcome.outcome == protocol.FRESH and "force_refresh" in flags:
            errors = grain_errors(self.minion.opts, self._raised)
            return Outcome(protocol.FAILED, errors) if errors else outcome
        return outcome

    async def _run(self, run: Run) -> None:
        try:
            outcome = await self._refresh_pillar(run)
        except Superseded as exc:
            log.info("%s", exc)
            self.repair_master()
            return
        except Exception as exc:
            outcome = _crashed(exc)
        if not run.superseded:
            self._note(outcome)
        self.queue.finish(run, outcome)
        self._idle()

    async def _refresh_pillar(self, run: Run) -> Outcome:
        minion, stored = self.minion, False

        # Salt calls this method only after a good fetch, and stores the pillar right after it.
        def before_storing(*args: Any) -> Any:
            nonlocal stored
            if not self.queue.claim(run):
                raise Superseded
            stored = True
            record(minion).update(stored=True, suspect=False, flags=sorted(run.flags))
            return self._stock["pillar_schedule_refresh"](minion, *args)

        replaced: dict[str, Any] = {
            "pillar_schedule_refresh": before_storing,
            "module_refresh": self._reload_modules,
        }
        if not hasattr(minion, "tok"):
            # A sub-proxy has no token. On 3008, registering would abort its refresh halfway.
            replaced["_register_resources_with_master"] = lambda: gen.sleep(0)
        connected = minion.connected
        # A local compile would merge the old pillar in, with its removed keys and its errors.
        if minion.opts["file_client"] == "local":
            minion.opts["ssh_merge_pillar"] = False
        try:
            await self._stock["pillar_refresh"](
                Overlay(minion, **replaced),
                force_refresh="force_refresh" in run.flags,
                clean_cache="clean_cache" in run.flags,
            )
        finally:
            minion.opts["ssh_merge_pillar"] = self._merges_pillar
        if not stored:
            return self._not_fetched(connected)
        # Salt built these loaders before the fetch. Proxy jobs, schedules and beacons use them.
        pillar = minion.opts["pillar"]
        loaders = [*linked_loaders([minion.functions, minion.returners])]
        for loader in filter(is_loader, [*loaders, getattr(minion, "proxy", None)]):
            rebind(loader, {"pillar": pillar})
        errors = render_errors(pillar)
        return Outcome(protocol.FAILED if errors else protocol.FRESH, errors)

    def _not_fetched(self, connected: bool) -> Outcome:
        if self.minion.opts.get("master_type") == "disable":
            return Outcome(
                protocol.FAILED,
                "the daemon is masterless (master_type: disable), and Salt never refreshes the "
                "pillar of such a daemon; its modules and grains were reloaded",
            )
        if not connected:
            return Outcome(protocol.UNREACHABLE, "the minion is not connected to it")
        return Outcome(
            protocol.UNREACHABLE, "it sent no pillar: it is down, or it refused the request"
        )

    async def _refresh_resources(self) -> Outcome:
        minion, registered = self.minion, False

        # Salt logs a failed registration and carries on, so watch the request itself.
        async def send(*args: Any, **kwargs: Any) -> Any:
            nonlocal registered
            answer = await minion._send_req_async_main(*args, **kwargs)
            registered = True
            return answer

        minion.opts["resources"] = minion._discover_resources()
        await type(minion)._register_resources_with_master(
            Overlay(minion, _send_req_async_main=send)
        )
        if registered:
            return Outcome(protocol.FRESH)
        return Outcome(protocol.UNREACHABLE, "the resources could not be registered with it")

    def _note(self, outcome: Outcome) -> None:
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        record(self.minion)["last_refresh"] = {"time": now, **outcome._asdict()}
        if outcome.outcome == protocol.UNREACHABLE:
            record(self.minion)["suspect"] = True


def _crashed(exc: Exception) -> Outcome:
    log.error("A refresh failed", exc_info=exc)
    # The exception's text could quote pillar, so it stays off the bus.
    return Outcome(protocol.FAILED, f"the refresh raised {type(exc).__name__}; see the minion log")
