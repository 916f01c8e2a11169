"""Run Salt's own code with some of its surroundings replaced, for one caller and nobody else.

Salt's functions take no hooks, and patching its modules would reach every other thread too. So a
caller gets a private stand-in: for options, for an object, for a function's globals, for a loader.
"""

from __future__ import annotations

import copy
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from salt.loader.lazy import LazyLoader

from ._saltutil_data import Opts

# Functions that stand in for an object's methods, by their names.
Methods = dict[str, Callable[..., Any]]
# Is told of each function that a loader has run, and of what it returned or raised.
Watcher = Callable[[Callable[..., object], object], None]


def copy_opts(opts: Opts, **changes: object) -> Opts:
    """Copy options shallowly. 3008's own ``copy`` rebuilds all of pillar, and can fail at it."""
    own: Opts = opts.from_parent(opts) if hasattr(opts, "from_parent") else dict(opts)
    own.update(changes)
    return own


def shrink_opts(opts: Opts) -> None:
    """Drop the views that a copy of 3008's options has cached. It makes them again on demand."""
    if hasattr(opts, "_proxy_cache"):
        opts._proxy_cache.clear()
        opts.clear()  # This class keeps only such views in its own dict.


class Overlay:
    """Stand in for an object, with some attributes replaced."""

    def __init__(self, target: object, **replaced: object) -> None:
        vars(self).update(replaced, _overlaid=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._overlaid, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._overlaid, name, value)


def with_globals(function: types.FunctionType, **replaced: object) -> Callable[..., Any]:
    """Copy a function, with some of its globals replaced. If it recurses, it calls the copy."""
    namespace = {**function.__globals__, **replaced}
    twin = types.FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    namespace[function.__name__] = twin
    return twin


def watched(loader: LazyLoader, watcher: Watcher) -> LazyLoader:
    """Return a twin of *loader* that tells *watcher* of the calls that are made through it.

    Salt logs most errors in users' code and carries on. This is how we learn of them.
    """

    def run(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        try:
            result = loader.run(function, *args, **kwargs)
        except Exception as exc:
            watcher(function, exc)
            raise
        watcher(function, result)
        return result

    twin = object.__new__(type(loader))
    vars(twin).update(vars(loader), run=run)
    return twin


def _counted(name: str) -> Any:
    def method(self: WatchedData, *args: object) -> object:
        self.reads.append(name)
        return getattr(dict, name)(self, *args)

    return method


class WatchedData(dict[str, object]):
    """Pillar or grains that notice being read, which shows what depends on them."""

    def __init__(self, data: Mapping[str, object]) -> None:
        # By its items: 3008's own view of a pillar makes a deep copy at the first lookup.
        super().__init__(data.items())
        self.reads: list[str] = []
        self._copied: dict[str, object] | None = None

    def was_read(self) -> bool:
        """Tell whether it was read since the last time that this was asked."""
        read = bool(self.reads)
        self.reads.clear()
        return read

    def __deepcopy__(self, memo: dict[int, object]) -> WatchedData:
        # Before 3008 each loader makes a copy, which takes seconds for a large pillar. The
        # first one keeps users' code away from the real data, so the later ones can share it.
        if self._copied is None:
            self._copied = copy.deepcopy(dict(super().items()), memo)
        twin = WatchedData(self._copied)
        twin._copied = self._copied
        twin.reads = self.reads  # Copying is no read, but reading the copy is.
        return twin

    __contains__ = _counted("__contains__")
    __getitem__ = _counted("__getitem__")
    __iter__ = _counted("__iter__")
    __len__ = _counted("__len__")
    get = _counted("get")
    items = _counted("items")
    keys = _counted("keys")
    values = _counted("values")


# Giving new data to loaders that are in use. Salt itself would build new ones.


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


def rebind(loader: LazyLoader, data: Mapping[str, object]) -> None:
    """Give a loader new ``pillar`` or ``grains``. The old dicts may be shared, so they stay."""
    for key, value in data.items():
        loader.opts[key] = value
        loader.pack[f"__{key}__"] = value
