"""Refresh a connection's resources, which came with 3008, and find out how that went.

Salt only logs a source that breaks. Here it is a failure, and the old resources stay.

Up to 3008.6 Salt discovers the resources first, and keeps them in its options. Later releases keep
none: they discover them while they register, and send them in chunks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import salt.loader
import salt.utils
from salt.loader.lazy import LazyLoader
from salt.minion import Minion

from . import _saltutil_core_protocol as protocol
from ._saltutil_core_protocol import Outcome
from ._saltutil_salt_code import code_stamp, describe
from ._saltutil_salt_contract import discovers_resources_first
from ._saltutil_salt_loader import Overlay, watched, with_globals
from ._saltutil_salt_minion import Methods, record


class Resources:
    """One refresh."""

    def __init__(self, minion: Minion) -> None:
        self._minion = minion
        self._faults: list[str] = []
        self._kinds: list[str] = []
        self._registered = False

    def methods(self) -> Methods:
        """Return stand-ins for the methods that Salt's pillar refresh calls."""
        return {
            "_discover_resources": self._discover,
            "_register_resources_with_master": self._register,
        }

    async def refresh(self) -> None:
        if discovers_resources_first():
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
        loader = watched(salt.loader.resource(minion.opts), self._watch)
        own_salt = Overlay(salt, loader=Overlay(salt.loader, resource=lambda opts: loader))
        discover = with_globals(type(minion)._discover_resources, salt=own_salt)
        found: Mapping[str, list[str]] = discover(minion)
        held: Mapping[str, list[str]] = minion.opts.get("resources") or {}
        self._check_modules(loader, held)
        if self._faults:
            return held
        return found

    async def _register(self) -> None:
        minion = self._minion
        if discovers_resources_first():
            self._kinds = list(minion.opts.get("resources") or ())
        else:
            self._kinds = salt.utils.resources.enabled_resource_types(minion.opts)
        old_functions = getattr(minion, "resource_funcs", None)
        if self._kinds and not self._faults:
            self._load_new_code()
        if not self._faults:
            await self._run_salts_registration()
        if self._faults and old_functions is not None:
            # The daemon may match each job's target with these, and drops the job if they raise.
            minion.resource_funcs = old_functions
            record(minion).pop("resource_code", None)

    def _load_new_code(self) -> None:
        """No refresh of Salt's builds the resources' loaders again, so they keep old code."""
        minion = self._minion
        code = f"{sorted(self._kinds)} {code_stamp(minion.opts['extension_modules'])}"
        if record(minion).get("resource_code") == code:
            return
        self._check_modules(salt.loader.resource(minion.opts), self._kinds)
        if not self._faults:
            minion.gen_modules()
            record(minion)["resource_code"] = code

    async def _run_salts_registration(self) -> None:
        minion = self._minion
        overlay = Overlay(
            minion,
            _iter_resource_ids=self._read_ids,
            _collect_resource_grains=self._read_grains,
            _send_req_async_main=self._send,
        )
        if not discovers_resources_first():
            send_chunk = functools.partial(type(minion)._send_register_chunk, overlay)
            vars(overlay)["_send_register_chunk"] = send_chunk
        # Without a token Salt sends nothing. A request that fails takes this back.
        self._registered = hasattr(minion, "tok")
        await type(minion)._register_resources_with_master(overlay)

    def _check_modules(self, loader: LazyLoader, kinds: Iterable[str]) -> None:
        """A kind with no module at all is no fault: pillar may use ``resources`` for other data."""
        for kind in kinds:
            if f"{kind}.discover" in loader:
                continue
            error = loader.missing_modules.get(kind)
            if isinstance(error, BaseException):
                cause = describe(error, self._minion.opts.get("pillar"))
                self._faults.append(f"the module {kind} {cause}")

    def _read_ids(self, kind: str, **kwargs: object) -> Iterator[str]:
        # Not through a watched loader: discover may be a generator, which raises after its call.
        try:
            yield from self._minion._iter_resource_ids(kind, **kwargs)
        except Exception as exc:
            if f"{kind}.discover" in self._minion.resource_funcs:
                self._note(f"{kind}.discover", exc)
            raise

    def _read_grains(self, *args: object) -> object:
        minion = self._minion
        overlay = Overlay(minion, resource_funcs=watched(minion.resource_funcs, self._watch))
        grains = type(minion)._collect_resource_grains(overlay, *args)
        if self._faults:
            return getattr(minion, "_resource_grains_cache", {})
        return grains

    async def _send(self, *args: object, **kwargs: object) -> None:
        if self._faults:
            return
        try:
            await self._minion._send_req_async_main(*args, **kwargs)
        except Exception:
            self._registered = False
            raise

    def _watch(self, function: Callable[..., object], result: object) -> None:
        name = getattr(function, "__name__", "")
        if isinstance(result, Exception) and name in ("discover", "grains"):
            kind = function.__module__.rpartition(".")[2]
            self._note(f"{kind}.{name}", result)

    def _note(self, function: str, error: Exception) -> None:
        self._faults.append(f"{function} raised {type(error).__name__}; see the minion log")
