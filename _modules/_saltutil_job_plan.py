"""Let the stock function decide what is to be done.

It runs with our sync in place of Salt's, and the events that it would fire are held back. What it
has asked for is the plan.
"""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import salt.utils.extmods

from . import _saltutil_core_expect as expect
from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_contract as contract
from ._saltutil_core_data import EventData
from ._saltutil_core_deadline import Deadline
from ._saltutil_core_faults import Fault
from ._saltutil_core_files import form_of, live_files
from ._saltutil_core_protocol import Request
from ._saltutil_salt_overlay import Overlay, copy_opts
from ._saltutil_salt_stack import TOP_ENVS_KEY, Caller
from ._saltutil_salt_top import BROKEN_PILLAR, Top, is_rereading, read_top, recheck_top_file
from ._saltutil_sync_baseline import (
    has_users_files,
    held_baseline,
    note_whole_sync,
    recorded_baseline,
    write_record,
)
from ._saltutil_sync_engine import Sync
from ._saltutil_sync_refusal import clear_refusal, note_guard
from ._saltutil_sync_source import sees_file_server
from ._saltutil_sync_stock import StockSync
from ._saltutil_sync_verdict import Baseline
from ._saltutil_sync_wanted import wanted_paths

if TYPE_CHECKING:
    from .saltutil import Invocation

log = logging.getLogger(__name__)


class CallPlan:
    """What one run of the stock function wants done.

    *environments*, if given, stand in for those of the top file. With a *deadline*, the sync
    waits that long for others. It asks for the *wanted* paths even if they are not listed.
    """

    def __init__(
        self,
        invocation: Invocation,
        caller: Caller,
        deadline: Deadline | None = None,
        environments: list[str] | None = None,
        wanted: Collection[str] = (),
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
        self.sync.wanted = wanted
        self.sync.source.trusts_helpers_digest = caller.choice is not None
        # Salt's own sync leaves no chance to judge a push before it is in place.
        self.is_guarded = settings.guards and invocation.syncs and not self.is_stocks
        self._is_recorded = settings.served is not None and not settings.stock_sync
        self.lacks_record = False  # It is a rollout's sync, on a minion that should have one.
        self.unlisted: list[str] = []  # More that is wanted, and served. The plan lacks it.
        self._held: list[str] = []  # The synced files, as they were before the plan.

    def open(self) -> None:
        """Get ready to plan. This part is not for a thread that may be left behind."""
        if self._invocation.syncs and not self.is_stocks:
            note_guard(self._invocation.opts, bool(self._invocation.settings.keep))
            self.sync.workspace.open()
        if self.is_guarded or (self._invocation.syncs and self._invocation.settings.wait):
            self._held = list(live_files(self.sync.workspace.folder))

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
            is_judged = invocation.settings.wait or (self.is_guarded and self.sync.writes)
            if invocation.syncs and is_judged and is_whole:
                self.unlisted = self._find_unlisted()
            if invocation.settings.served is not None and is_whole:
                self.digests = {env: self.sync.source.digest(env) for env in self.sync.saltenvs}
        if self._caller.choice and self.sync.removals:  # A highstate has chosen the environments.
            self.doubt = recheck_top_file(self._caller.choice)
        self.sync.may_delete = not self.doubt
        if self._spares_by_doubt and invocation.settings.waits_by_option:
            log.warning("Modules that look stale are kept for now: %s", self.doubt)
        if self.top and not self.doubt and not self.sync.errors and not invocation.settings.wait:
            invocation.context[TOP_ENVS_KEY] = self.top.environments

    @property
    def faults(self) -> list[Fault]:
        """Say what keeps this sync from being whole."""
        faults = list(self.sync.errors)
        if self.top and self.top.fault:
            faults.insert(0, self.top.fault)
        elif self._spares_by_doubt and not self._invocation.settings.waits_by_option:
            faults.append(f"modules that look stale were kept: {self.doubt}. Call again")
        return [Fault(text) for text in faults]

    @property
    def _spares_by_doubt(self) -> bool:
        return bool(self.doubt and self.sync.surplus and not self.sync.errors)

    @property
    def has_copied(self) -> bool:
        """Tell whether Salt's own sync has changed the live files already."""
        return self.is_stocks and bool(self.sync.synced or self.sync.removed)

    def baseline(self, candidate: str) -> Baseline:
        """Choose what the code in the folder *candidate* is measured against."""
        opts = self._invocation.opts
        if self._is_recorded and (recorded := recorded_baseline(opts, self.sync, candidate)):
            return recorded
        self.lacks_record = self._is_recorded and has_users_files(self._held)
        held = held_baseline(opts, self.sync, self._held, "modules")
        return held._replace(in_rollout=self._is_recorded)

    def note_success(self, working: Collection[str] = ()) -> None:
        """Leave for later syncs what they need to know of this one, which has gone well."""
        opts = self._invocation.opts
        if not self._invocation.syncs or self.sync.errors:
            return
        clear_refusal(opts, self.sync.forms)
        if self._invocation.name == "sync_all":
            note_whole_sync(opts)
        if self._is_recorded:
            write_record(opts, self.sync, working)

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

    def _find_unlisted(self) -> list[str]:
        sync = self.sync
        expected = expect.synced_names(self._invocation.settings.expect)
        used = self._caller.functions_to_come()
        paths = wanted_paths(self._invocation.opts, sync.served, expected, used, sync.new_sources())
        new = [
            path for path in paths if path not in sync.wanted and form_of(path[1:]) in sync.forms
        ]
        return [path for env in sync.saltenvs for path in sync.source.serves_by_name(env, new)]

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
            may_move = invocation.settings.wait and self.top.depends_on
            if may_move and self.sync.source.environments() == ["base"]:
                self.top = self.top._replace(depends_on=frozenset())  # There is nowhere to go.
            if pillar.get("_errors"):
                self.doubt = BROKEN_PILLAR
        return self.top.environments


def joined(earlier: object, later: object) -> object:
    """Join two results of a stock function, so that neither's synced modules go unreported."""
    if isinstance(earlier, list) and isinstance(later, list):
        return [*earlier, *(name for name in later if name not in earlier)]
    if isinstance(earlier, dict) and isinstance(later, dict):
        return {key: joined(earlier.get(key), value) for key, value in later.items()}
    return later
