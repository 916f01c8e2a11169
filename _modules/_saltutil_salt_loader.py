"""Work with Salt's loaders: run Salt's code in other surroundings, watch it, and reload it."""

from __future__ import annotations

import copy
import importlib.util
import inspect
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import salt.loader
import salt.utils.minions
from salt.loader.lazy import LazyLoader

from ._saltutil_core_expect import engines
from ._saltutil_core_protocol import Opts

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


# Salt's own code, with some of its surroundings replaced for one caller and nobody else.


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


# Watching users' code.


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


# New data and code for loaders that are in use.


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


# Salt's matchers.


def unmet_matches(opts: Opts, matches: list[str]) -> list[str]:
    """Return the compound matches that Salt's own matchers deny for the data in *opts*."""
    if not matches:
        return []
    opts = copy_opts(opts)
    opts.setdefault("pillar", {})  # A masterless daemon has none.
    compound = salt.loader.matchers(opts)["compound_match.match"]
    return [match for match in matches if compound(match, opts=opts) is not True]


def why_hopeless(opts: Opts, match: str) -> str | None:
    """Say why no refresh can make a well-formed compound match hold on this minion, if none can."""
    for word in match.split():
        term = salt.utils.minions.parse_target(word)
        if "@" in word and not term["engine"]:
            return f"this Salt has no matcher for {word!r}"
        if term["engine"] == "R" and not importlib.util.find_spec("seco"):
            return f"{word!r} needs the range library, which this minion lacks"
        if term["engine"] == "N" and term["pattern"] not in (opts.get("nodegroups") or ()):
            return f"only the master knows the nodegroup in {word!r}; write its definition instead"
    if engines(match) <= {"E", "L"} and unmet_matches(opts, [match]):
        return "it is only about the minion's id, which does not match"
    return None
