"""Let the stock function decide what is to be done, and carry out a call that does not wait.

The stock function runs with our sync in place of Salt's, and the events that it would fire are
held back. What it has asked for is the plan.
"""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import salt.utils.extmods
from salt.exceptions import CommandExecutionError, SaltException

from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_contract as contract
from ._saltutil_core_deadline import Deadline
from ._saltutil_core_protocol import EventData, Request
from ._saltutil_core_report import RENDER_FAILED, short_form
from ._saltutil_job_link import open_link
from ._saltutil_job_update import Job
from ._saltutil_salt_bus import fire
from ._saltutil_salt_loader import Overlay, copy_opts
from ._saltutil_salt_master import BROKEN_PILLAR, Top, is_rereading, read_top, recheck_top_file
from ._saltutil_salt_stack import TOP_ENVS_KEY, Caller
from ._saltutil_sync_engine import StockSync, Sync
from ._saltutil_sync_install import Overtaken
from ._saltutil_sync_source import sees_file_server

if TYPE_CHECKING:
    from .saltutil import Invocation

log = logging.getLogger(__name__)

# How often a call that does not wait plans its sync. Each time, another sync has got through.
_MAX_PLANS = 5


class Plan:
    """What one run of the stock function wants done.

    *environments*, if given, stand in for those of the top file. With a *deadline*, the sync
    waits that long for others.
    """

    def __init__(
        self,
        invocation: Invocation,
        caller: Caller,
        deadline: Deadline | None = None,
        environments: list[str] | None = None,
    ) -> None:
        self.result: object = None  # The stock function's.
        self.events: dict[str, EventData] = {}
        self.top: Top | None = None  # Only if it is the top file that chooses the environments.
        self.doubt: str | None = None  # Why they may be too few to delete by.
        self.digests: dict[str, str] = {}  # Of each synced environment, if a rollout has asked.
        self._invocation = invocation
        self._caller = caller
        self._environments = environments
        settings = invocation.settings
        if invocation.syncs and not sees_file_server(invocation.opts):
            invocation.opts["clean_dynamic_modules"] = False
        self.is_stocks = settings.stock_sync and not settings.dry_run
        kind = StockSync if self.is_stocks else Sync
        # A waiting call finds syntax errors, among all others, when it loads the modules.
        check_syntax = settings.notify and not settings.wait
        self.sync = kind(invocation.opts, deadline, check_syntax)

    def open(self) -> None:
        """Get ready to plan. This part is not for a thread that may be left behind."""
        if self._invocation.syncs and not self.is_stocks:
            self.sync.workspace.open()

    def close(self) -> None:
        self.sync.workspace.close()

    def make(self) -> None:
        """Run the stock function. Unless the option ``stock_sync`` is on, it changes nothing."""
        invocation = self._invocation
        with contextlib.closing(self.sync.source):
            if invocation.syncs and invocation.settings.wait:
                invocation.context.pop(TOP_ENVS_KEY, None)
                self.sync.source.clear_own_list_cache()
            self.result = invocation.stock(**self._surroundings())
            # Stock's sync hides its errors, so what is served is no evidence of what it installed.
            is_whole = not self.sync.errors and not self.is_stocks
            if invocation.settings.served is not None and is_whole:
                self.digests = {env: self.sync.source.digest(env) for env in self.sync.saltenvs}
        if self._caller.choice and self.sync.removals:  # A highstate has chosen the environments.
            self.doubt = recheck_top_file(self._caller.choice)
        self.sync.may_delete = not self.doubt
        if self.top and not self.doubt and not self.sync.errors and not invocation.settings.wait:
            invocation.context[TOP_ENVS_KEY] = self.top.environments

    @property
    def faults(self) -> list[str]:
        """Say what keeps this sync from being whole."""
        faults = list(self.sync.errors)
        if self.top and self.top.fault:
            faults.insert(0, self.top.fault)
        elif self.doubt and self.sync.surplus and not faults:
            kept = f"modules that look stale were kept: {self.doubt}"
            if self._invocation.settings.lenient:
                log.warning("Going on, although %s", kept)
            else:
                faults.append(f"{kept}. Call again")
        return faults

    @property
    def suspects_top_file(self) -> bool:
        """Tell whether the top file may have chosen wrongly for lack of new grains or pillar."""
        return self.top is not None and bool(self.doubt or self.sync.unknown_saltenvs)

    def request(self) -> Request:
        """Say what the daemon has to do. Without steps, it has to do nothing."""
        name = self._invocation.name
        forms = self.sync.forms
        refresh = self._invocation.settings.refresh
        # No events may mean lost events, and no forms a sync that went past us.
        contract.confirm(contract.SYNCS_ARE_OURS, forms or not self._invocation.syncs)
        contract.confirm(contract.EVENTS_ARE_HELD, self.events or not refresh)
        arguments = {argument for data in self.events.values() for argument in data}
        contract.confirm(contract.EVENTS_ARE_KNOWN, arguments <= {"clean_cache"})

        steps = list(self.events)
        # Some stock syncs refresh nothing, or too little to make their files live.
        if forms and refresh is not False and protocol.MODULES not in steps:
            steps.append(protocol.MODULES)
        return Request(
            steps=steps,
            clean_cache=bool(self.events.get(protocol.PILLAR, {}).get("clean_cache")),
            # Stock only deletes the grains cache, which another process can write again.
            force_refresh=name == "refresh_grains" or "grains" in forms,
            # Even if this sync changed nothing: an earlier one may have, without waiting.
            new_code=name == "refresh_modules" or bool(forms),
        )

    def _surroundings(self) -> dict[str, object]:
        """Return the globals that are replaced for the stock function."""
        invocation = self._invocation
        extmods = Overlay(salt.utils.extmods, sync=self._sync_form)
        held: dict[str, Callable[..., object]] = {"event.fire": self._hold}
        replaced: dict[str, object] = {
            "__salt__": collections.ChainMap(held, invocation.functions),
            "salt": Overlay(salt, utils=Overlay(salt.utils, extmods=extmods)),
        }
        if invocation.syncs or invocation.settings.dry_run:
            # It would delete that cache at once. It is for the install to do so.
            replaced["__opts__"] = copy_opts(invocation.opts, grains_cache=False)
        if not self.is_stocks:
            replaced["_get_top_file_envs"] = self._top_file_environments
        return replaced

    def _hold(self, data: EventData, tag: str) -> bool:
        self.events[tag] = data
        return True

    def _sync_form(self, *args: object, **kwargs: object) -> tuple[list[str], bool]:
        if is_rereading():
            return [], False
        return self.sync.sync_form(*args, **kwargs)  # type: ignore[arg-type]

    def _top_file_environments(self) -> object:
        invocation = self._invocation
        if TOP_ENVS_KEY in invocation.context:
            return invocation.context[TOP_ENVS_KEY]
        if self.top is None and self._environments is not None:
            self.top = Top(self._environments)
        elif self.top is None:
            pillar = dict(invocation.pillar)
            self.top = read_top(invocation.opts, pillar, self.sync.source.client)
            self.doubt = self.top.fault
            if pillar.get("_errors"):
                self.doubt = BROKEN_PILLAR
        return self.top.environments


def start(invocation: Invocation, job: Job) -> object:
    """Sync, set the refresh off, and return as stock does."""
    settings = invocation.settings
    events: dict[str, EventData] = {}
    try:
        plan, result = _sync_at_once(invocation, job, events)
        cause = "; ".join(plan.faults) or None
        if cause:
            log.error("saltutil.%s deleted nothing: %s", invocation.name, cause)
        elif settings.notify:
            try:
                if _hand_over(invocation, job, plan.request()):
                    events.clear()
                    return result
            except CommandExecutionError as exc:
                cause = str(exc)
                log.error("saltutil.%s cannot follow the refresh: %s", invocation.name, cause)
    finally:
        # Also after an error: whatever was synced should get loaded, as with stock Salt.
        if events and not fire(invocation.opts, events.items()):
            log.debug("No minion daemon took the events of saltutil.%s", invocation.name)
    if settings.notify:
        notify_master(invocation, job, cause)
    return result


def _sync_at_once(
    invocation: Invocation, job: Job, events: dict[str, EventData]
) -> tuple[Plan, object]:
    """Plan and install without judging. Return the last plan and the result; collect *events*."""
    # A file that another sync has installed first is still new to this job, and a highstate
    # reloads its grains only if its sync reports some.
    result = None
    for _ in range(_MAX_PLANS):
        with contextlib.closing(Plan(invocation, job.caller)) as plan:
            try:
                plan.open()
                if invocation.settings.on_loop:
                    # On 3008 a file client on the daemon's loop hangs at its second request.
                    Deadline(0).run(plan.make, "the sync")
                else:
                    plan.make()
                result = joined(result, plan.result)
                planned = set(plan.sync.synced)
                plan.sync.install()
                return plan, _without(result, planned.difference(plan.sync.synced))
            except Overtaken:
                log.debug("Another sync came first. Planning saltutil.%s again", invocation.name)
            finally:
                events.update(plan.events)
    plan.sync.errors.append("other syncs on this minion kept changing its modules")
    return plan, _without(result, plan.sync.synced)


def _hand_over(invocation: Invocation, job: Job, request: Request) -> bool:
    """Leave the refresh, and telling the master, to the hook. False if it is not needed."""
    request["notify"] = f"saltutil.{invocation.name}"
    if not request["steps"]:
        return False
    if invocation.settings.on_loop:  # Loading saltutil.py here has installed the hook.
        return fire(invocation.opts, [(protocol.REQUEST, protocol.stamped(request, ""))])
    # Without wait, the sync has no limit and uses up none.
    deadline = Deadline(invocation.settings.timeout)
    link = open_link(invocation.opts, deadline, job.caller.in_daemon)
    if link is None:
        return False
    with contextlib.closing(link):
        link.ensure_hook()
        link.request(request)
    return True


def notify_master(invocation: Invocation, job: Job, cause: str | None) -> None:
    """Send the event of ``notify_master``: a failure if there is a *cause*."""
    if cause and RENDER_FAILED in cause:
        cause = short_form(cause)
    functions = invocation.functions
    event = protocol.master_event(invocation.opts["id"], f"saltutil.{invocation.name}", cause)

    def send() -> bool:
        if "event.fire_master" not in functions:
            return False
        return bool(functions["event.fire_master"](event["data"], event["tag"]))

    try:
        if job.caller.in_daemon:
            sent = fire(invocation.opts, [("fire_master", event)])
        else:
            sent = Deadline(max(job.deadline.left, 1)).run(send, "the master")
    except SaltException as exc:
        log.error("Sending %s: %s", event["tag"], exc)
        return
    if not sent:
        log.error("Could not send %s to the master", event["tag"])


def joined(earlier: object, later: object) -> object:
    """Join two results of a stock function, so that neither's synced modules go unreported."""
    if isinstance(earlier, list) and isinstance(later, list):
        return [*earlier, *(name for name in later if name not in earlier)]
    if isinstance(earlier, dict) and isinstance(later, dict):
        return {key: joined(earlier.get(key), value) for key, value in later.items()}
    return later


def _without(result: object, names: Collection[str]) -> object:
    """Take the modules that did not arrive after all out of a stock function's result."""
    if isinstance(result, list):
        return [name for name in result if name not in names]
    if isinstance(result, dict):
        return {key: _without(value, names) for key, value in result.items()}
    return result
