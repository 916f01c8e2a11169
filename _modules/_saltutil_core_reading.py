"""One reading of the grains, and how the grains and the pillar are brought into agreement.

The pillar is compiled from the grains, and a custom grain may read the pillar. Salt reads the
grains first and only once, so such a grain is always one refresh behind. ``GrainsPillarLoop`` goes
round until a new pillar changes no grain.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ._saltutil_core_changes import changed_leaves, differs
from ._saltutil_core_data import Grains, GrainSources, Pillar
from ._saltutil_core_faults import Fault

_MAX_COMPILES = 4


class Breakage(NamedTuple):
    """A source of grains that did not work."""

    source: str  # A function such as "rack.position", or a whole module such as "rack".
    message: str
    path: str = ""  # Of its code, if it is a custom grain.
    in_a_grain: bool = False

    @property
    def module(self) -> str:
        return self.source.partition(".")[0]

    def covers(self, source: str) -> bool:
        return self.source in (source, source.partition(".")[0]) or source == self.module


class Reading(NamedTuple):
    """The grains, or why they could not be read in full. What would be lost has its old value."""

    grains: Grains
    fault: Fault | None = None
    reads_pillar: bool = False
    may_need_new_pillar: bool = (
        False  # All that is to blame reads the pillar, so a new one may cure it.
    )
    blamed: Sequence[Breakage] = ()
    harmless: Sequence[Breakage] = ()
    time: float = 0  # When the read began.
    sources: GrainSources | None = None  # None if the grains have come from Salt's cache.

    @property
    def certain_fault(self) -> Fault | None:
        return None if self.may_need_new_pillar else self.fault


class GrainsPillarLoop:
    """Brings grains and pillar into agreement.

    *read* reads the grains by a given pillar. Their *reading* by the first *pillar* may be in hand.
    """

    def __init__(
        self, read: Callable[[Pillar], Reading], pillar: Pillar, reading: Reading | None = None
    ) -> None:
        self.reading = reading or read(pillar)
        self._read = read
        self._pillar = pillar
        self._compiles = 0

    def needs_another_compile(self, pillar: Pillar) -> bool:
        """Take the pillar that was compiled from ``reading``, and read again what depends on it."""
        self._compiles += 1
        old = self.reading
        if not old.reads_pillar or not differs("pillar", self._pillar, pillar):
            return False
        new = self._read(pillar)
        leaves = changed_leaves(old.grains, new.grains)
        if leaves:
            # What has changed even by the old pillar, as a clock does, is not the new one's doing.
            leaves -= changed_leaves(old.grains, self._read(self._pillar).grains)
        changed = sorted({str(path[0]) for path in leaves})
        gained = any(old.grains.get(name) is None for name in changed)
        # The master targets by the grains of the last compile. So it is sent none that come of a
        # broken pillar, unless they are new, and may be just what that pillar lacks.
        if pillar.get("_errors") and not gained:
            return False
        self.reading = new
        self._pillar = pillar
        if new.certain_fault or not changed:
            return False
        if self._compiles < _MAX_COMPILES:
            return True
        cause = (
            f"the grains and the pillar do not settle: after {self._compiles} compiles, each still "
            f"changes the other (grains: {', '.join(changed)})"
        )
        self.reading = Reading(new.grains, Fault(cause))
        return False
