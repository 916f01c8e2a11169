"""Give new pillar, grains and code to loaders that are in use.

Salt itself builds new loaders for that. A running job holds on to its old ones, so those change.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import salt.loader
from salt.loader.lazy import LazyLoader

from ._saltutil_core_data import Opts


def linked_loaders(roots: Iterable[object]) -> Iterator[LazyLoader]:
    """Yield *roots* and the loaders behind their dunders, but for the proxy's live connection."""
    seen = set()
    pending = list(roots)
    while pending:
        loader = _behind_weak_proxy(pending.pop())
        if isinstance(loader, LazyLoader) and loader.tag != "proxy" and id(loader) not in seen:
            seen.add(id(loader))
            pending.extend(loader.pack.values())
            yield loader


def _behind_weak_proxy(value: Any) -> object:
    """After 3008.6 ``__wire_salt__`` is a weak proxy, whose loader may have been collected."""
    if type(value) not in weakref.ProxyTypes:
        return value
    try:
        return value.__repr__.__self__
    except ReferenceError:
        return None


def connection_module(proxy: LazyLoader, opts: Opts) -> dict[str, Any] | None:
    """Return the globals of the module through which a proxy minion talks to its device."""
    function = proxy._dict.get(f"{opts['proxy']['proxytype']}.init")
    return getattr(inspect.unwrap(function), "__globals__", None) if function else None


def rebind(loader: LazyLoader, data: Mapping[str, object]) -> None:
    """Give a loader new ``pillar`` or ``grains``. The old dicts may be shared, so they stay."""
    for key, value in data.items():
        loader.opts[key] = value
        loader.pack[f"__{key}__"] = value


def unload(loader: LazyLoader) -> None:
    """Make a loader read its modules from disk again, the next time each one is used."""

    class Functions(dict[str, Any]):
        # A caller may hold on to __salt__["x.y"], which reads this dict without loading.
        def __missing__(self, name: str) -> object:
            loader._load(name)
            if name not in self:
                raise KeyError(name)
            return self[name]

    with loader._lock:
        # Salt puts this one and the providers in by hand, so no file would bring them back.
        kept = {name: func for name, func in loader._dict.items() if name == "sys.reload_modules"}
        # After a "clear", Salt would also run the parts of each package twice.
        initial_load = loader.initial_load
        loader.clear()
        loader.initial_load = initial_load
        loader._dict = Functions(kept)
    providers = loader.opts.get("providers")
    if loader.tag == "module" and isinstance(providers, Mapping):
        for alias, module in providers.items():
            for name, function in salt.loader.raw_mod(loader.opts, str(module), loader).items():
                loader._dict[f"{alias}.{name.rpartition('.')[2]}"] = function
