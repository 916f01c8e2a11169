"""Read the grains through Salt, and notice the sources that break.

Salt only logs a custom grain that raises, and goes on without it. Real trees have such modules,
broken for years, so one is a fault only if a grain that the minion holds would go because of it.
"""

from __future__ import annotations

import collections
import inspect
import logging
import os
import time
from collections.abc import Callable, Collection, Mapping

import salt.loader
import salt.payload
from salt.loader.lazy import LazyLoader

from . import _saltutil_salt_contract as contract
from ._saltutil_core_changes import changed_grains
from ._saltutil_core_data import Grains, GrainSources, Opts, Pillar
from ._saltutil_core_faults import Fault, describe, raised_at
from ._saltutil_core_files import code_stamp, drop_grains_cache
from ._saltutil_core_notes import Note, read_note, write_note
from ._saltutil_core_reading import Breakage, Reading
from ._saltutil_salt_grain_files import ConfigFiles, text_at
from ._saltutil_salt_host import forget_host
from ._saltutil_salt_overlay import WatchedData, copy_opts, watched, with_globals

log = logging.getLogger(__name__)

# The option in which the hook keeps, for itself and its jobs, which source gave which grain. It
# changes together with the daemon's grains, so unlike a file it is never out of date.
SOURCES = "__saltutil_wait_grain_sources"

# What a call says that it was waiting for, if a grain hangs.
READING_GRAINS = "this job's grains"

_SALTS_OWN = os.path.dirname(os.path.realpath(salt.__file__)) + os.sep
_MAX_FAULTS = 10
_UNSENDABLE = "the grain {} holds a value that Salt cannot serialise"
# Sources are named after their modules and functions, which cannot have these names.
_CONFIG = "the configuration"
_PROXY = "the proxy"


def read_grains(
    opts: Opts, proxy: LazyLoader | None, pillar: Pillar, force: bool, on_trial: bool = False
) -> Reading:
    """Read the grains anew, by *pillar*, and leave *opts* as they are.

    With *force*, Salt's grains cache will not do. Grains that are *on_trial* may never go live,
    so that cache does not change.
    """
    # First, because Salt ends the process if its main configuration file does not parse.
    files = ConfigFiles(opts)
    if files.faults:
        return Reading(dict(opts.get("grains") or {}), _summary(files.faults))
    forget_host()
    watch = _Watch(opts, pillar, on_trial)
    watch.read(proxy, force or not _cache_is_safe(opts))
    contract.confirm(contract.GRAINS_ARE_WATCHED, watch.has_seen_it_all)
    # Again, because a file may have broken after that check, and before Salt came to it.
    reading = _judge(opts, watch, ConfigFiles(opts))
    if not on_trial:
        _remember(opts, watch, reading)
    return reading


def read_unjudged(opts: Opts, proxy: LazyLoader | None, force: bool) -> Reading:
    """Read the grains as a plain refresh does, which takes whatever it gets."""
    watch = _Watch(opts, opts.get("pillar") or {}, on_trial=False)
    watch.read(proxy, force)
    return Reading(watch.grains, time=watch.time, sources=watch.sources)


def _judge(opts: Opts, watch: _Watch, files: ConfigFiles) -> Reading:
    held = opts.get("grains") or {}
    lost = set(held).difference(watch.grains)
    known = _known_sources(opts, watch) if lost else {}
    explained = lost if files.edited and not known else watch.named_by_working_code(lost)
    blamed = [each for each in watch.broken if is_to_blame(each, lost, known, explained)]
    harmless = [each for each in watch.broken if each not in blamed]
    reads_pillar = bool(watch.readers)
    reading = Reading(
        watch.grains,
        reads_pillar=reads_pillar,
        harmless=harmless,
        time=watch.time,
        sources=watch.sources,
    )
    unsendable = _unsendable(opts, watch.grains)
    others = [*files.faults, *(_UNSENDABLE.format(name) for name in unsendable)]
    if lost:
        others += files.suspects
    if not blamed and not others:
        return reading
    sound = {name: value for name, value in watch.grains.items() if name not in unsendable}
    return reading._replace(
        grains={**sound, **{name: held[name] for name in held if name not in sound}},
        fault=_summary([*map(_sentence, blamed), *others], of_a_file=bool(blamed)),
        may_need_new_pillar=not others and all(each.module in watch.readers for each in blamed),
        blamed=blamed,
    )


def is_to_blame(
    broken: Breakage, lost: Collection[str], known: GrainSources, explained: Collection[str]
) -> bool:
    """Tell whether one of the *lost* grains, which the minion holds now, has come from *broken*.

    *known* has the grains that each source gave when those were read. Before the hook has seen a
    read, their origin is unknown. Such a grain is blamed on broken code that names it, and on any
    other unless its going can be *explained* otherwise.
    """
    was_broken_already = known.get(broken.source) == []
    for name in lost:
        sources = [source for source in known if name in known[source]]
        if sources:
            is_its_own = any(map(broken.covers, sources))
        elif str(name) in text_at(broken.path):
            is_its_own = True
        else:
            is_its_own = not was_broken_already and name not in explained
        if is_its_own:
            return True
    return False


def _known_sources(opts: Opts, watch: _Watch) -> GrainSources:
    """What a function has given that is gone since, its module may give now."""
    known: GrainSources = {}
    running = {*watch.gave, *(each.source for each in watch.broken)}
    for source, names in (opts.get(SOURCES) or {}).items():
        key = source if source in running or not names else source.partition(".")[0]
        known.setdefault(key, []).extend(names)
    return known


def _unsendable(opts: Opts, grains: Grains) -> list[str]:
    """Name the grains that would fail every request for a pillar, which carries them."""
    if opts["file_client"] == "local":
        return []
    names = []
    for name, value in grains.items():
        try:
            salt.payload.dumps({name: value})
        except (TypeError, ValueError):
            names.append(name)
    return names


def _remember(opts: Opts, watch: _Watch, reading: Reading) -> None:
    if reading.fault:
        drop_grains_cache(opts)  # Salt may just have cached the incomplete grains.
        return
    if not watch.gave:  # They have come from that cache.
        return
    for each in reading.harmless:
        if each.in_a_grain:  # Salt's own line does not say that it was no reason to fail.
            log.warning("Going on, because no grain is lost by it: %s", _sentence(each))
    write_note(opts, "cacheable", {} if watch.readers else _cache_key(opts))


def _cache_is_safe(opts: Opts) -> bool:
    """Cached grains would not follow a new pillar. So no grain of this code may read it."""
    return read_note(opts, "cacheable") == _cache_key(opts)


def _cache_key(opts: Opts) -> Note:
    if not opts.get("grains_cache"):
        return {}
    return {"code": [code_stamp(opts["extension_modules"])]}


def volatile_grains(opts: Opts, proxy: LazyLoader | None) -> list[str]:
    """Name the grains that differ on every read. The reads are a second apart, so clocks show."""
    pillar = opts.get("pillar") or {}
    first = read_grains(opts, proxy, pillar, force=True, on_trial=True).grains
    time.sleep(1)
    second = read_grains(opts, proxy, pillar, force=True, on_trial=True).grains
    return changed_grains(first, second)


def _sentence(broken: Breakage) -> str:
    if not broken.path:
        return broken.message
    return f"_grains/{os.path.basename(broken.path)} {broken.message}"


def _summary(faults: list[str], of_a_file: bool = False) -> Fault:
    text = "the grains could not be read: " + "; ".join(faults[:_MAX_FAULTS])
    return Fault(text, "file" if of_a_file else "other")


class _Watch:
    """One read of the grains by Salt, and what each of their sources did in it."""

    def __init__(self, opts: Opts, pillar: Pillar, on_trial: bool) -> None:
        self.time = time.time()
        self.grains: Grains = {}
        self.gave: dict[str, set[str]] = collections.defaultdict(set)
        self.broken: list[Breakage] = []
        self.readers: set[str] = set()  # The custom modules that have read the pillar.
        self.has_seen_it_all = True
        self._pillar = WatchedData(pillar)
        self._loader: LazyLoader | None = None  # With a hit in the grains cache, Salt builds none.
        self._failed_imports: dict[str, Exception] = {}
        # A copy, because Salt puts the configuration's grains into opts["grains"] along the way.
        self._opts = copy_opts(opts, pillar=self._pillar)
        if on_trial:
            self._opts["grains_cache"] = False

    def read(self, proxy: LazyLoader | None, force: bool) -> None:
        def grain_funcs(*args: object, **kwargs: object) -> LazyLoader:
            self._loader = watched(salt.loader.grain_funcs(*args, **kwargs), self._saw_grain)
            return self._loader

        if proxy is not None:
            proxy = watched(proxy, self._saw_proxy)
        read = with_globals(salt.loader.grains, grain_funcs=grain_funcs)
        self.grains = read(self._opts, force, proxy=proxy)
        if self._loader is None:
            return
        modules = {source.partition(".")[0] for source in self.gave}
        self.has_seen_it_all = not modules.isdisjoint(self._loader.file_mapping)
        self.gave[_CONFIG].update(map(str, self._opts["grains"]))
        for module in self._loader.file_mapping:
            error = self._failed_imports.get(module) or self._loader.missing_modules.get(module)
            path = self._custom_path(module)
            if path and isinstance(error, BaseException):
                self.broken.append(
                    Breakage(module, describe(error, path, bool(self.readers)), path)
                )

    @property
    def sources(self) -> GrainSources | None:
        if self._loader is None:
            return None
        sources: GrainSources = {each.source: [] for each in self.broken}
        sources.update({source: sorted(names) for source, names in self.gave.items() if names})
        return sources

    def named_by_working_code(self, names: Collection[str]) -> set[str]:
        """Return those of *names* that stand in quotes in a module of which nothing is broken."""
        if self._loader is None or not (names and self.broken):
            return set()
        working = self._loader.file_mapping.keys() - {each.module for each in self.broken}
        code = "".join(text_at(self._loader.file_mapping[module][0]) for module in working)
        return {name for name in names if f'"{name}"' in code or f"'{name}'" in code}

    def _custom_path(self, module: str) -> str | None:
        assert self._loader is not None
        path = self._loader.file_mapping.get(module, [""])[0]
        return path if path and not path.startswith(_SALTS_OWN) else None

    def _saw_grain(self, function: Callable[..., object], result: object) -> None:
        was_read = self._pillar.was_read()
        # Salt keeps only a text of some errors in an import, which runs as a method of Python's.
        importing = getattr(getattr(function, "__self__", None), "name", None)
        if importing and isinstance(result, Exception):
            self._failed_imports[importing.rpartition(".")[2]] = result
        module = (function.__module__ or "").partition(".grains.")[2].partition(".")[0]
        name = getattr(function, "__name__", "")
        path = self._custom_path(module)
        if was_read and path:
            self.readers.add(module)
        if isinstance(result, Mapping):
            self.gave[f"{module}.{name}"].update(map(str, result))
        elif isinstance(result, Exception) and path and _is_grain(function):
            # Never its text: a grain is handed other grains, which may have come from the pillar.
            error = type(result).__name__ + raised_at(result, path)
            grain = f"the custom grain {module}.{name}"
            message = f"is broken: {grain} raised {error}; see the minion log"
            is_grain = not name.startswith("_")
            source = f"{module}.{name}" if is_grain else module
            self.broken.append(Breakage(source, message, path, in_a_grain=is_grain))

    def _saw_proxy(self, function: Callable[..., object], result: object) -> None:
        if getattr(function, "__name__", "") != "grains":
            return
        if isinstance(result, Mapping):
            self.gave[_PROXY].update(map(str, result))
        elif isinstance(result, Exception):
            error = type(result).__name__
            message = f"the proxy's grains function raised {error}; see the minion log"
            self.broken.append(Breakage(_PROXY, message))


def _is_grain(function: Callable[..., object]) -> bool:
    """Leave out a module's other public functions, which Salt calls without their arguments."""
    for name, parameter in inspect.signature(function).parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        required = parameter.default is parameter.empty and not variadic
        if required and name not in ("proxy", "grains"):
            return False
    return True
