"""The jobs that one minion needs, and what their returns mean. This file does no I/O.

A plan is a generator: it yields a job, is sent the reply, and returns the minion's outcome.
Most minions need one waiting ``sync_all``. More jobs follow only on evidence that they must.
"""

from __future__ import annotations

import re
from collections.abc import Generator, Mapping
from typing import NamedTuple

from ._rollout_arguments import Settings
from ._rollout_window import Outcome

# A move to another environment can bring a grain that causes another move, but not for ever.
_MAX_SYNCS = 5
# Only at the start of a cause. Further on, these are the words of a user's module or ext_pillar.
_REJECTED = re.compile(
    r"The following keyword arguments are not valid|Passed invalid arguments .* unexpected keyword"
)
# A sync that fails in these ways has refreshed the pillar or synced base, so the next can succeed.
_SELF_MENDING = ("modules that look stale were kept", "the top file failed to render")


class Served(NamedTuple):
    """What the master's file server holds."""

    environments: list[str]
    override_in: str | None


class Job(NamedTuple):
    function: str
    arguments: Mapping[str, object]
    # The part of the minion's remaining time that becomes the job's timeout. None passes none.
    share: float | None = 1


class Reply(NamedTuple):
    ok: bool
    value: object
    used_its_time: bool = False


Plan = Generator[Job, Reply, Outcome]


def plan(settings: Settings, served: Served) -> Plan:
    chosen = _given(saltenv=settings.saltenv, expect=settings.expect)
    return _dry_run(chosen) if settings.test else _go_live(chosen, settings, served)


def _dry_run(chosen: Mapping[str, object]) -> Plan:
    # From the master's pillar cache, a change that the real rollout brings would look like none.
    reply = yield Job("saltutil.pending", {"kwarg": {"clean_pillar_cache": True}, **chosen})
    if not reply.ok and "'saltutil.pending' is not available" in _cause(reply):
        return Outcome(
            "failed", "it has no saltutil.pending: its saltutil-wait is missing or too old"
        )
    if not reply.ok or not isinstance(reply.value, Mapping):
        return Outcome("failed", _cause(reply))
    if unmet := _names(reply.value, "unmet"):
        return Outcome("failed", f"expect would be unmet: {'; '.join(unmet)}")
    pending = {kind: _names(reply.value, kind) for kind in ("pillar", "grains", "modules")}
    return Outcome("pending", report=pending)


def _go_live(chosen: Mapping[str, object], settings: Settings, served: Served) -> Plan:
    waiting = {"wait": True, "details": True, "clean_pillar_cache": True, **chosen}
    # A sync chooses its environments by the pillar and grains that it is about to replace.
    may_move = settings.saltenv is None and len(served.environments) > 1
    # A condition that only the new environment meets would otherwise use up all of the time.
    share = 0.5 if may_move and settings.expect else 1
    changes, deliveries = _Changes(), _deliveries(settings, served)
    mended: set[str] = set()
    syncs = 0
    while syncs < _MAX_SYNCS:
        reply = yield Job("saltutil.sync_all", waiting, share)
        if not reply.ok and _REJECTED.match(_cause(reply)):
            if not deliveries:
                return Outcome("failed", _undeliverable(settings, served))
            reply = yield deliveries.pop(0)
            if not reply.ok:
                return Outcome("failed", f"could not deliver saltutil-wait: {_cause(reply)}")
            changes.add({"synced": reply.value})
            continue
        syncs += 1
        if not reply.ok:
            faults = {fault for fault in _SELF_MENDING if fault in _cause(reply)} - mended
            if not faults and not (share < 1 and reply.used_its_time):
                return Outcome("failed", _cause(reply))
            mended |= faults
            share = 1
            continue
        if not _is_details(reply.value):
            return Outcome("failed", _cause(reply))
        if not changes.add(reply.value) or not may_move:
            return Outcome("live", report=changes.report())
        # This reads the top file by the new pillar and grains, and costs the master no compile.
        reply = yield Job("saltutil.sync_all", {"wait": True, "details": True, "refresh": False})
        if not reply.ok or not _is_details(reply.value):
            return Outcome("failed", _cause(reply))
        if not changes.add(reply.value, refreshed=False):
            return Outcome("live", report=changes.report())
    return Outcome(
        "failed", f"its modules still changed after {syncs} syncs; its top file does not settle"
    )


def _deliveries(settings: Settings, served: Served) -> list[Job]:
    """List the syncs that may bring the override, in arguments that stock Salt accepts."""
    if served.override_in is None:
        return []
    # Stock Salt deletes the modules of every environment that it is not given, so the top file
    # gets the first try.
    choices = [None, served.override_in]
    if settings.saltenv:
        choices = [f"{served.override_in},{settings.saltenv}"]
    return [Job("saltutil.sync_modules", _given(saltenv=each), share=None) for each in choices]


def _undeliverable(settings: Settings, served: Served) -> str:
    needs = "wait and expect" if settings.expect else "wait"
    if served.override_in is None:
        why = "the master serves no _modules/saltutil.py to give it"
    else:
        why = (
            f"a sync from saltenv '{served.override_in}' did not change that; check the release "
            "there, and the minion's extmod_whitelist"
        )
    return f"its saltutil.sync_all does not take {needs}, and {why}"


def _given(**arguments: object) -> dict[str, object]:
    """Pass on only what the caller gave, because an older minion refuses ``expect``."""
    return {name: value for name, value in arguments.items() if value}


def _is_details(value: object) -> bool:
    return isinstance(value, Mapping) and value.keys() >= {"changed", "synced", "removed"}


def _cause(reply: Reply) -> str:
    # Only an error's text is passed on. Data of an unknown shape could hold anything.
    if reply.ok or not isinstance(reply.value, str):
        return f"it returned an unexpected {type(reply.value).__name__}"
    first = re.sub(r"^ERROR( executing '[\w.]+')?: ", "", reply.value.strip().partition("\n")[0])
    # After a render error's first clause comes an exception's own text, which may quote pillar.
    return re.sub(r"(the pillar failed to render: .*?):( .*)?$", r"\1; see the master's log", first)


def _entry(mapping: object, key: str) -> object:
    return mapping.get(key) if isinstance(mapping, Mapping) else None


def _names(mapping: object, key: str) -> list[str]:
    names = _entry(mapping, key)
    return [str(name) for name in names] if isinstance(names, (list, tuple)) else []


class _Changes:
    """The names of all that changed on one minion, over all of its jobs."""

    def __init__(self) -> None:
        self._names: dict[str, set[str]] = {}
        self._notes: dict[str, object] = {}

    def add(self, details: object, refreshed: bool = True) -> bool:
        """Take in one job's ``details``, and tell whether that job changed anything."""
        found = {kind: _names(_entry(details, "changed"), kind) for kind in ("pillar", "grains")}
        found |= {kind: _names(details, kind) for kind in ("synced", "removed")}
        for kind, names in found.items():
            self._names.setdefault(kind, set()).update(names)
        if refreshed:
            masters = _entry(details, "masters")
            unreachable = [
                name
                for name, answer in (masters.items() if isinstance(masters, Mapping) else ())
                if _entry(answer, "outcome") != "fresh"
            ]
            self._notes = {"not_loaded": _entry(details, "not_loaded"), "unreachable": unreachable}
        return any(found.values())

    def report(self) -> dict[str, object]:
        names = {kind: sorted(names) for kind, names in self._names.items()}
        return {**names, **{key: note for key, note in self._notes.items() if note}}
