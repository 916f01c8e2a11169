"""Bring the calling job up to date: it has its own pillar, grains and loaders.

Fetching changes nothing, so a call that fails leaves the job as it was. Only ``apply`` does.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping

import salt.utils.dictupdate
from salt.exceptions import CommandExecutionError
from salt.loader.lazy import LazyLoader

from ._saltutil_core_deadline import Deadline
from ._saltutil_core_protocol import Changes
from ._saltutil_core_report import PROCESS_GRAINS, changed_keys, render_errors, snapshot
from ._saltutil_core_types import Grains, Opts, Pillar
from ._saltutil_salt_channel import compile_pillar
from ._saltutil_salt_grains import Reading, read_grains
from ._saltutil_salt_imports import forget_imports
from ._saltutil_salt_loader import copy_opts
from ._saltutil_salt_stack import Scope, read_caller
from ._saltutil_sync_source import source_name


class Job:
    """The job on this thread's stack. *opts* and *proxy* are the calling loader's."""

    def __init__(self, opts: Opts, proxy: object, deadline: Deadline) -> None:
        self.caller = read_caller(opts)
        self.proxy = proxy if isinstance(proxy, LazyLoader) else None
        self.last_compiled: Pillar | None = None  # What the master's targeting cache was left with.
        self._opts, self._deadline = opts, deadline
        self._fresh: dict[Scope, dict[str, Mapping[str, object]]] = {}
        self._scopes = list(self.caller.runs)
        if self.caller.continues_after_call:
            self._scopes.append(self.caller.outside)

    @property
    def continues_after_call(self) -> bool:
        return bool(self._scopes)

    @property
    def origin(self) -> str | None:
        """Name the master that sent this job, if one did."""
        opts = self.caller.daemon_opts
        return None if opts is None else str(opts["master"])

    @property
    def has_own_pillarenv(self) -> bool:
        usual = self.caller.outside.opts.get("pillarenv")
        return any(scope.opts.get("pillarenv") != usual for scope in self._scopes)

    def take_part(self) -> None:
        """Have a lone call fetch grains and pillar too, as a job that continues does."""
        self._scopes = self._scopes or [self.caller.outside]

    def read_grains(self, force: bool) -> Grains:
        """Read the grains as the job would have them, and raise unless they are whole."""
        forget_imports(self._opts)
        read = functools.partial(read_grains, self._opts, self.proxy, force)
        return whole_grains(self._deadline.run_apart(read, "this job's grains"), self._opts)

    def fetch_grains(self, force: bool) -> None:
        grains = self.read_grains(force)
        self._fresh = {s: {"grains": {**grains, **s.roster_grains()}} for s in self._scopes}

    def fetch_pillar(self, clean_cache: bool, check: Callable[[], None] | None) -> None:
        """Compile the pillar of each scope, for the grains that were fetched."""
        source = f"this job's pillar from {source_name(self._opts)}, which is slow or down"
        work = functools.partial(self._compile_all, clean_cache)
        for scope, pillar in self._deadline.run(work, source, check).items():
            self._fresh[scope]["pillar"] = pillar

    def apply(self, report: bool) -> list[Changes]:
        """Switch the job to what was fetched. With *report*, name each scope's changed keys."""
        own_process = not self.caller.in_daemon or self._opts.get("multiprocessing", True)
        changes = []
        for scope in self._scopes:
            fresh = self._fresh.get(scope, {})
            if report:
                before = {kind: scope.opts.get(kind) for kind in fresh}
                changes.append(changed_keys(snapshot(before), snapshot(fresh)))
            scope.switch(fresh, own_process)
        if self._scopes:
            self._opts.update(self._fresh.get(self._scopes[0], {}))
        self._fresh = {}
        return changes

    def _compile_all(self, clean_cache: bool) -> dict[Scope, Pillar]:
        # In an engine, only this call's options have been lent a master's address.
        address = {key: self._opts[key] for key in ("master", "master_uri") if key in self._opts}
        shared: dict[object, Pillar] = {}
        pillars = {}
        for scope in self._scopes:
            opts, grains = copy_opts(scope.opts), dict(self._fresh[scope]["grains"])
            opts.update(address)
            # Never with the override at first: a master that has no cached pillar would store it.
            key = (opts["saltenv"], opts.get("pillarenv"))
            if key not in shared:
                shared[key] = self.last_compiled = sound_pillar(opts, grains, clean_cache)
            pillars[scope] = _merged(opts, shared[key], scope.override)
            if scope.override and _differs(pillars[scope], scope.opts["pillar"]):
                # The difference may come of an external pillar, which reads the override. It is
                # safe to send now, because a master with a cache answers from that.
                self.last_compiled = sound_pillar(opts, grains, False, scope.override)
                pillars[scope] = _merged(opts, self.last_compiled, scope.override)
        return pillars


def whole_grains(reading: Reading, opts: Opts) -> Grains:
    if reading.fault:
        raise CommandExecutionError(reading.fault)
    # The job keeps the ones that it began with. New ones would reach the master, and come back
    # as a change in any pillar that echoes them.
    held = opts.get("grains") or {}
    return {**reading.grains, **{key: held[key] for key in PROCESS_GRAINS if key in held}}


def sound_pillar(
    opts: Opts, grains: Grains, clean_cache: bool, override: Pillar | None = None
) -> Pillar:
    """Compile a pillar, and raise if it has errors."""
    pillar = compile_pillar(opts, grains, clean_cache, override)
    if pillar.get("_errors") and not clean_cache and not override:
        # The master caches render errors too, so this one may have been mended.
        pillar = compile_pillar(opts, grains, True)
    if errors := render_errors(pillar, full=True):
        raise CommandExecutionError(errors)
    return pillar


def volatile_grains(opts: Opts, proxy: LazyLoader | None) -> set[str]:
    """Name the grains that differ on every read. The reads are a second apart, so clocks show."""
    first = read_grains(opts, proxy, True, remember=False).grains
    time.sleep(1)
    second = read_grains(opts, proxy, True, remember=False).grains
    return set(changed_keys(snapshot({"grains": first}), snapshot({"grains": second}))["grains"])


def _differs(one: Pillar, other: Pillar) -> bool:
    return snapshot({"pillar": one}) != snapshot({"pillar": other})


def _merged(opts: Opts, pillar: Pillar, override: Pillar | None) -> Pillar:
    """Merge a run's override in, as a state run does when it starts."""
    if not override:
        return pillar
    merged: Pillar = salt.utils.dictupdate.merge(
        pillar,
        override,
        strategy=opts.get("pillar_source_merging_strategy", "smart"),
        renderer=opts.get("renderer", "yaml"),
        merge_lists=opts.get("pillar_merge_lists", False),
    )
    return merged
