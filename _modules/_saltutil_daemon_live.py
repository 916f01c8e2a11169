"""Let new grains and code go live on one master connection, or keep the last good ones.

Salt's module refresh reads the grains itself, and takes whatever it gets. So the grains are read
here first, judged, and then handed to Salt's method.
"""

from __future__ import annotations

import itertools
import logging
import math
import time
from typing import NamedTuple

from salt.minion import Minion

from . import _saltutil_core_protocol as protocol
from . import _saltutil_salt_minion as private
from ._saltutil_core_data import Grains, Pillar, timestamp
from ._saltutil_core_faults import Fault
from ._saltutil_core_protocol import Outcome
from ._saltutil_core_reading import GrainsPillarLoop, Reading
from ._saltutil_daemon_queue import Policy
from ._saltutil_salt_grain_files import READ_AT
from ._saltutil_salt_grains import SOURCES, read_grains, read_unjudged
from ._saltutil_salt_matchers import unmet_matches
from ._saltutil_salt_minion import state_of
from ._saltutil_salt_overlay import copy_opts

log = logging.getLogger(__name__)


class KeptOut(Exception):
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


class LiveData:
    """The grains and the code that one ``Minion`` object has, and what may take their place.

    *stock* holds its methods as they were before the hook.
    """

    def __init__(self, minion: Minion, stock: private.Methods) -> None:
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
        if not policy.reports_faults:
            return None
        minion = self.minion

        def read(pillar: Pillar) -> Reading:
            return read_grains(minion.opts, private.proxy_of(minion), pillar, policy.force_refresh)

        return GrainsPillarLoop(read, minion.opts.get("pillar") or {})

    def read_grains(self, policy: Policy) -> Reading | None:
        loop = self.grains_loop(policy)
        return loop.reading if loop else None

    def admit(self, reading: Reading | None, policy: Policy) -> NewGrains:
        """Decide which grains are to go live after *reading*."""
        order = next(self._orders)
        fault = reading.fault if reading else None
        if reading is None or (fault and not policy.keep):
            proxy = private.proxy_of(self.minion)
            reading = read_unjudged(self.minion.opts, proxy, policy.force_refresh)
        # With this option Salt rereads the grains for each job, so they are not kept for long.
        elif fault and not self.minion.opts.get("grains_refresh_pre_exec"):
            self.keep("grains", fault)
        return NewGrains(order, reading, fault)

    def check_guards(self, policy: Policy, grains: Grains, pillar: Pillar) -> None:
        """Raise unless the new data meet what their callers expect."""
        if not policy.guards:
            return
        future = copy_opts(self.minion.opts, grains=grains, pillar=pillar)
        if unmet := unmet_matches(future, sorted(policy.guards)):
            cause = f"expect is unmet: {'; '.join(unmet)}"
            raise KeptOut(Outcome(protocol.FAILED, cause, unmet=tuple(unmet)))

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
        private.reload_with(minion, self.stock["module_refresh"], grains, **arguments)
        self.reloaded_at = time.monotonic()

    def keep(self, what: str, fault: Fault) -> None:
        log.warning("Keeping the last good %s: %s", what, fault.text)
        kept = state_of(self.minion).setdefault("kept", {})
        kept.setdefault(what, {"since": timestamp()})["cause"] = fault.text


def outcome_of(fault: Fault | None) -> Outcome:
    if fault:
        return Outcome(protocol.FAILED, fault.text, fault.detail, kind=fault.kind)
    return Outcome(protocol.FRESH)
