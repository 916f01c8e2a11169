"""Discover and register 3008's resources through Salt, and notice what it only logs."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import salt.loader
from salt.loader.lazy import LazyLoader
from salt.minion import Minion

from . import _saltutil_core_protocol as protocol
from ._saltutil_core_cache import code_stamp
from ._saltutil_core_protocol import Outcome
from ._saltutil_salt_loader import watched
from ._saltutil_salt_minion import Methods, record
from ._saltutil_salt_overlay import Overlay, with_globals
from ._saltutil_salt_trial import describe


class Resources:
    """One refresh of a connection's resources. If a source breaks, the old resources stay."""

    def __init__(self, minion: Minion) -> None:
        self._minion = minion
        self._faults: list[str] = []
        self._registered = False

    def methods(self) -> Methods:
        """Return stand-ins for the two methods that Salt's pillar refresh calls."""
        return {
            "_discover_resources": self._discover,
            "_register_resources_with_master": self._register,
        }

    async def refresh(self) -> None:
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
    def matter(self) -> bool:
        """Tell whether the minion has resources, or should have."""
        return bool(self._faults or self._minion.opts.get("resources"))

    def _watch(self, function: Callable[..., object], result: object) -> None:
        name = getattr(function, "__name__", "")
        if isinstance(result, Exception) and name in ("discover", "grains"):
            kind = function.__module__.rpartition(".")[2]
            self._faults.append(f"{kind}.{name} raised {type(result).__name__}; see the minion log")

    def _discover(self) -> Mapping[str, list[str]]:
        minion, loaders = self._minion, []

        def resource(*args: object, **kwargs: object) -> LazyLoader:
            loaders.append(watched(salt.loader.resource(*args, **kwargs), self._watch))
            return loaders[-1]

        own_salt = Overlay(salt, loader=Overlay(salt.loader, resource=resource))
        found = with_globals(type(minion)._discover_resources, salt=own_salt)(minion)
        held = minion.opts.get("resources") or {}
        for kind in held:
            error = loaders[0].missing_modules.get(kind)
            if isinstance(error, BaseException):
                cause = describe(error, minion.opts.get("pillar"))
                self._faults.append(f"the module {kind} {cause}")
        resources: Mapping[str, list[str]] = held if self._faults else found
        return resources

    async def _register(self) -> None:
        minion = self._minion
        if self._faults:
            return
        if kinds := minion.opts.get("resources"):
            # No refresh of Salt's builds the resources' loaders again, so they keep old code.
            code = f"{sorted(kinds)} {code_stamp(minion.opts['extension_modules'])}"
            if record(minion).get("resource_code") != code:
                minion.gen_modules()
                record(minion)["resource_code"] = code

        def collect() -> object:
            functions = watched(minion.resource_funcs, self._watch)
            grains = type(minion)._collect_resource_grains(
                Overlay(minion, resource_funcs=functions)
            )
            return getattr(minion, "_resource_grains_cache", {}) if self._faults else grains

        async def send(*args: object, **kwargs: object) -> None:
            if not self._faults:
                await minion._send_req_async_main(*args, **kwargs)
                self._registered = True

        await type(minion)._register_resources_with_master(
            Overlay(minion, _collect_resource_grains=collect, _send_req_async_main=send)
        )
