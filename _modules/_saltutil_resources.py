"""The step that refreshes resources, which came with 3008.

Salt only logs a source that breaks. Here its code runs on a stand-in for the minion, and unless
all of it works, neither the master nor the daemon gets anything.

Up to 3008.6 Salt discovers the resources first, and keeps them in its options. Later releases
keep none: they discover them while they register, and send each kind in chunks.
"""

from __future__ import annotations

import inspect
import logging
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import salt.loader
import salt.utils
from salt.loader.lazy import LazyLoader
from salt.minion import Minion

from . import _saltutil_compat as compat
from . import _saltutil_protocol as protocol
from ._saltutil_errors import describe
from ._saltutil_overlay import Methods, Overlay, watched, with_globals
from ._saltutil_protocol import Outcome

log = logging.getLogger(__name__)


class _StandIn:
    """Runs a minion's methods, and holds back the attributes they set and the loads they send."""

    def __init__(self, minion: Minion) -> None:
        self.loads: list[Mapping[str, object]] = []
        self._minion = minion

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._minion, name)
        if inspect.ismethod(value):
            return types.MethodType(value.__func__, self)
        return value

    def _discover_resources(self) -> object:
        return self._minion.opts["resources"]  # They have just been discovered.

    async def _send_req_async_main(self, load: Mapping[str, object], timeout: float) -> None:
        self.loads.append(load)


class Resources:
    """One refresh."""

    def __init__(self, minion: Minion) -> None:
        self._minion = minion
        self._faults: list[str] = []
        self._kinds: list[str] = []
        self._loader: LazyLoader  # The last one that Salt has made for this refresh.
        self._registered = False

    def methods(self) -> Methods:
        """Return stand-ins for the methods that Salt's pillar refresh calls."""
        return {
            "_discover_resources": self._discover,
            "_register_resources_with_master": self._register,
        }

    async def refresh(self) -> None:
        if compat.discovers_resources_first():
            self._minion.opts["resources"] = self._discover()
        await self._register()

    def outcome(self) -> Outcome:
        if self._faults:
            cause = "the resources could not be read: " + "; ".join(sorted(set(self._faults)))
            return Outcome(protocol.FAILED, cause)
        if not self._registered:
            return Outcome(protocol.UNREACHABLE, "the resources could not be registered with it")
        return Outcome(protocol.FRESH)

    @property
    def in_use(self) -> bool:
        """Tell whether the refresh found that the minion has resources, or should have."""
        return bool(self._faults or self._kinds)

    def _discover(self) -> Mapping[str, list[str]]:
        minion = self._minion
        found: Mapping[str, list[str]] = self._watching(type(minion)._discover_resources)(minion)
        held: Mapping[str, list[str]] = minion.opts.get("resources") or {}
        self._check_modules(held)
        if self._faults:
            return held
        return found

    async def _register(self) -> None:
        minion = self._minion
        if compat.discovers_resources_first():
            self._kinds = list(minion.opts.get("resources") or ())
        else:
            self._kinds = salt.utils.resources.enabled_resource_types(minion.opts)
        if self._faults or not hasattr(minion, "tok"):
            return

        stand_in = _StandIn(minion)
        if self._kinds:
            # No refresh of Salt's builds the resources' loaders again: they keep old code and data.
            self._watching(type(minion).gen_modules)(stand_in)
            self._check_modules(self._kinds)
        await stand_in._register_resources_with_master()
        if self._kinds and not self._faults and not compat.discovers_resources_first():
            await self._complete_chunks(stand_in)
        if self._faults:
            return

        try:
            for load in stand_in.loads:
                await minion._send_req_async_main(load, timeout=minion._return_retry_timer())
        except Exception:
            log.exception("Could not register the resources")
            return
        self._registered = True
        # The daemon matches each job's target by these.
        minion._resource_grains_cache = stand_in._resource_grains_cache
        if self._kinds:
            minion.resource_funcs = self._loader
            minion.resource_loaders = stand_in.resource_loaders

    async def _complete_chunks(self, stand_in: _StandIn) -> None:
        """The master keeps a kind's old resources until it gets a final chunk of that kind."""
        ended = {load["chunk_rtype"] for load in stand_in.loads if load["chunk_final"]}
        for kind in self._kinds:
            if kind not in ended and _has_module(self._loader, kind):
                self._faults.append(f"what {kind}.discover gives is broken; see the minion log")
        for kind in getattr(self._minion, "resource_loaders", ()):
            if kind not in ended and _has_module(self._minion.resource_funcs, kind):
                await stand_in._send_register_chunk(kind, [], 0, final=True)

    def _check_modules(self, kinds: Iterable[str]) -> None:
        """A kind with no module at all is no fault: pillar may use ``resources`` for other data."""
        for kind in kinds:
            if _has_module(self._loader, kind):
                continue
            error = self._loader.missing_modules.get(kind)
            if isinstance(error, BaseException):
                cause = describe(error, self._loader.file_mapping[kind][0], read_pillar=True)
                self._faults.append(f"the module {kind} {cause}")

    def _watching(self, method: types.FunctionType) -> Callable[..., Any]:
        """Copy one of Salt's methods, so that the resource loader which it makes is watched."""

        def resource(*args: object, **kwargs: object) -> LazyLoader:
            self._loader = salt.loader.resource(*args, **kwargs)
            return watched(self._loader, self._watch)

        own_salt = Overlay(salt, loader=Overlay(salt.loader, resource=resource))
        return with_globals(method, salt=own_salt)

    def _watch(self, function: Callable[..., object], result: object) -> None:
        name = getattr(function, "__name__", "")
        if isinstance(result, Exception) and name in ("init", "discover", "grains"):
            kind = function.__module__.rpartition(".")[2]
            self._faults.append(f"{kind}.{name} raised {type(result).__name__}; see the minion log")


def _has_module(loader: LazyLoader, kind: str) -> bool:
    return f"{kind}.discover" in loader
