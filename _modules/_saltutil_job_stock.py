"""Run a stock ``refresh_*`` or ``sync_*`` function, and let it decide what is to be done.

It runs with our sync in place of Salt's, and the events that it would fire are held back.
"""

from __future__ import annotations

import collections
import math
from typing import TYPE_CHECKING

import salt.state
import salt.utils.extmods

from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_contract as contract
from ._saltutil_core_protocol import EventData, Request
from ._saltutil_salt_overlay import Overlay
from ._saltutil_salt_stack import TOP_ENVS_KEY, Choice
from ._saltutil_salt_top import BROKEN_PILLAR, checked_highstate, in_recheck, recheck_top_file
from ._saltutil_sync_engine import Sync, SyncResult
from ._saltutil_sync_source import sees_file_server
from ._saltutil_sync_stock import StockSync

if TYPE_CHECKING:
    from .saltutil import Invocation

# How long a sync that does not wait lets another one hold it up, in seconds.
_PATIENCE = 3.0


class StockRun:
    """One run of the stock function. It syncs into *folder* if one is given, as a dry run does."""

    def __init__(self, invocation: Invocation, folder: str | None = None) -> None:
        self._invocation, settings, opts = invocation, invocation.settings, invocation.opts
        self.events: dict[str, EventData] = {}
        self._read_top_file = self._top_file_failed = False
        if invocation.syncs and not sees_file_server(opts):
            opts["clean_dynamic_modules"] = False
        self.sync = (StockSync if settings.stock_sync and not folder else Sync)(
            opts,
            folder or opts["extension_modules"],
            strict=settings.wait or settings.notify,
            patience=math.inf if settings.wait else _PATIENCE,
        )
        if in_recheck():  # This sync in the top file has run already, and our caller has the turn.
            self.sync.close()

    @property
    def chose_badly(self) -> bool:
        """Tell whether the top file is at fault, which new grains or a new pillar might cure."""
        return self._top_file_failed or (self._read_top_file and self.sync.unknown_saltenv)

    def run(self) -> object:
        """Return the stock function's result."""
        invocation = self._invocation
        extmods = Overlay(salt.utils.extmods, sync=self.sync.sync_form)
        try:
            if invocation.syncs and invocation.settings.wait:
                invocation.context.pop(TOP_ENVS_KEY, None)
                self.sync.source.clear_own_list_cache()
            return invocation.stock(
                __salt__=collections.ChainMap({"event.fire": self._hold}, invocation.functions),
                salt=Overlay(
                    salt,
                    utils=Overlay(salt.utils, extmods=extmods),
                    state=Overlay(salt.state, HighState=self._highstate),
                ),
            )
        finally:
            self.sync.source.close()
            if self.sync.errors or self.sync.prune_blocker:
                # Or this job's next sync would trust these environments, and delete by them.
                invocation.context.pop(TOP_ENVS_KEY, None)

    def finish(self, choice: Choice | None) -> SyncResult:
        """Delete what is stale. *choice* is that of the highstate that asked for it, if one did."""
        if choice is not None and not self.sync.errors and self.sync.has_surplus:
            self.sync.prune_blocker = recheck_top_file(choice)
        return self.sync.finish()

    def confirm(self) -> None:
        """Raise unless we saw all that the stock function did. No events may mean lost events."""
        invocation = self._invocation
        contract.confirm(contract.SYNCS_ARE_OURS, self.sync.forms or not invocation.syncs)
        contract.confirm(contract.EVENTS_ARE_HELD, self.events or not invocation.settings.refresh)
        arguments = {name for data in self.events.values() for name in data}
        contract.confirm(contract.EVENTS_ARE_KNOWN, arguments <= {"clean_cache"})

    def request(self) -> Request:
        """Say what the daemon has to do. Without steps, it has to do nothing."""
        name, forms, steps = self._invocation.name, self.sync.forms, list(self.events)
        # Some stock syncs refresh nothing, or too little to make their files live.
        if (
            forms
            and self._invocation.settings.refresh is not False
            and protocol.MODULES not in steps
        ):
            steps.append(protocol.MODULES)
        return Request(
            steps=steps,
            clean_cache=bool(self.events.get(protocol.PILLAR, {}).get("clean_cache")),
            # Stock only deletes the grains cache, which another process can write again.
            force_refresh=name == "refresh_grains" or "grains" in forms,
            # Even if this sync changed nothing: an earlier one may have, without waiting.
            new_code=name == "refresh_modules" or bool(forms),
        )

    def _hold(self, data: EventData, tag: str) -> bool:
        self.events[tag] = data
        return True

    def _highstate(self, *args: object, **kwargs: object) -> salt.state.HighState:
        def on_error(error: str) -> None:
            self._top_file_failed = True
            self.sync.errors.append(error)

        if isinstance(self.sync, StockSync):
            return salt.state.HighState(*args, **kwargs)
        self._read_top_file = True
        if self._invocation.pillar.get("_errors"):
            self.sync.prune_blocker = BROKEN_PILLAR
        return checked_highstate(self.sync.source.client, on_error, *args, **kwargs)
