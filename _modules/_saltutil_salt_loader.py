"""Give Salt's loaders new data and code, and watch what they run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import salt.loader
from salt.loader.lazy import LazyLoader

from ._saltutil_core_types import Opts

# Is told of each function that a loader has run, and of what it returned or raised.
Watcher = Callable[[Callable[..., object], object], None]


def copy_opts(opts: Opts) -> Opts:
    """Copy options shallowly. 3008's own ``copy`` rebuilds all of pillar, and can fail at it."""
    copy: Opts = opts.from_parent(opts) if hasattr(opts, "from_parent") else dict(opts)
    return copy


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


def linked_loaders(roots: Iterable[object]) -> Iterator[LazyLoader]:
    """Yield *roots* and the loaders behind their dunders, but for the proxy's live connection."""
    seen, pending = set(), list(roots)
    while pending:
        loader = pending.pop()
        if isinstance(loader, LazyLoader) and loader.tag != "proxy" and id(loader) not in seen:
            seen.add(id(loader))
            pending.extend(loader.pack.values())
            yield loader


def rebind(loader: LazyLoader, data: Mapping[str, object]) -> None:
    """Give a loader new ``pillar`` or ``grains``. The old dicts may be shared, so they stay."""
    for key, value in data.items():
        loader.opts[key] = loader.pack[f"__{key}__"] = value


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
        loader._dict = Functions(kept)
        loader.loaded = False
        for record in (loader.loaded_files, loader.loaded_modules, loader.missing_modules):
            record.clear()
        loader._refresh_file_mapping()
    providers = loader.opts.get("providers")
    if loader.tag == "module" and isinstance(providers, Mapping):
        for alias, module in providers.items():
            for name, function in salt.loader.raw_mod(loader.opts, str(module), loader).items():
                loader._dict[f"{alias}.{name.rpartition('.')[2]}"] = function


def unmet_matches(opts: Opts, conditions: list[str]) -> list[str]:
    """Return the compound matches that Salt's own matchers deny for the data in *opts*."""
    if not conditions:
        return []
    opts = copy_opts(opts)
    opts.setdefault("pillar", {})  # A masterless daemon has none.
    match = salt.loader.matchers(opts)["compound_match.match"]
    return [condition for condition in conditions if match(condition, opts=opts) is not True]
