"""Read the grains through Salt, notice the sources that break, and settle them with the pillar.

Salt only logs a source that breaks. And it reads the grains before it fetches the pillar, so a
grain that reads the pillar is always one refresh behind.
"""

from __future__ import annotations

import collections
import inspect
import logging
import os
import pathlib
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import salt.config
import salt.grains.extra
import salt.loader
import salt.utils.platform
import salt.utils.yaml
from salt.exceptions import SaltConfigurationError
from salt.loader.lazy import LazyLoader

from . import _saltutil_salt_contract as contract
from ._saltutil_core_protocol import Grains, Opts, Pillar
from ._saltutil_core_report import Note, changed_keys, differs, read_note, snapshot, write_note
from ._saltutil_salt_code import code_stamp, describe
from ._saltutil_salt_loader import WatchedData, copy_opts, watched, with_globals

log = logging.getLogger(__name__)

GRAINS_FAILED = "the grains could not be read: "

_MAX_FAULTS = 10
_MAX_COMPILES = 4
# Sources are named after their modules, which cannot have these names.
_CONFIG = "the configuration"
_PROXY = "the proxy"
_RETIRED = "no source any more"


class Manner(NamedTuple):
    """How to read the grains."""

    force: bool = False  # The caller wants the grains themselves, so the grains cache will not do.
    lenient: bool = False  # What was broken already is no fault. Only a loss is.
    on_trial: bool = False  # They may never go live, so neither Salt's cache nor our notes change.


class Reading(NamedTuple):
    """The grains, or why they could not be read in full."""

    grains: Grains
    fault: str | None = None
    # All that broke reads the pillar, so a new one may cure it. The grains then have old values.
    curable: bool = False
    # The grains of the sources that read the pillar, or None if no source does.
    from_pillar: list[str] | None = None

    @property
    def incurable_fault(self) -> str | None:
        return None if self.curable else self.fault


class Breakage(NamedTuple):
    """A source of grains that did not work."""

    source: str
    message: str
    raised: bool  # Otherwise it lacks a library, which is normal on a mixed fleet.


class Settling:
    """Brings grains and pillar into agreement. *read* reads the grains by a given pillar."""

    def __init__(self, read: Callable[[Pillar], Reading], pillar: Pillar) -> None:
        self.reading = read(pillar)
        self._read = read
        self._pillar = pillar
        self._compiles = 0

    def needs_another_compile(self, pillar: Pillar) -> bool:
        """Take the pillar that was compiled from ``reading``, and read again what depends on it."""
        self._compiles += 1
        old = self.reading
        if old.from_pillar is None or not differs("pillar", self._pillar, pillar):
            return False
        new = self._read(pillar)
        names = {*old.from_pillar, *(new.from_pillar or ())}
        before = {name: old.grains.get(name) for name in names}
        after = {name: new.grains.get(name) for name in names}
        gained = any(before[name] is None and after[name] is not None for name in names)
        # The master targets by the grains of the last compile. So it is sent none that come of a
        # broken pillar, unless they are new, and may be just what that pillar lacks.
        if pillar.get("_errors") and not gained:
            return False
        self.reading = new
        self._pillar = pillar
        changed = changed_keys(snapshot({"grains": before}), snapshot({"grains": after}))["grains"]
        if new.incurable_fault or not changed:
            return False
        if self._compiles < _MAX_COMPILES:
            return True
        fault = (
            f"the grains and the pillar do not settle: after {self._compiles} compiles, each still "
            f"changes the other (grains: {', '.join(changed)})"
        )
        self.reading = Reading(new.grains, fault)
        return False


def read_grains(opts: Opts, proxy: LazyLoader | None, manner: Manner, pillar: Pillar) -> Reading:
    """Read the grains anew, by *pillar*, and leave *opts* as they are."""
    # First, because Salt ends the process if its main configuration file does not parse.
    main_faults, file_faults = _file_faults(opts)
    if main_faults or (file_faults and not manner.lenient):
        return Reading({}, _summary([*main_faults, *file_faults]))

    watch = _Watch(opts, pillar)
    if manner.on_trial:
        watch.opts["grains_cache"] = False
    # Cached grains that came of a pillar would not follow the new one. So the cache is used only
    # for code of which no grain was seen to read the pillar.
    cacheable: Note = {}
    if opts.get("grains_cache"):
        cacheable = {"code": [code_stamp(opts["extension_modules"])]}
    grains = watch.read(proxy, force=manner.force or read_note(opts, "cacheable") != cacheable)
    if not file_faults:  # A file may have broken after that check, and before Salt came to it.
        main_faults, file_faults = _file_faults(opts)
        file_faults += main_faults
    gave = {source: sorted(names) for source, names in watch.gave.items()}
    from_pillar = None
    if watch.readers:
        from_pillar = [name for source in watch.readers for name in gave.get(source, ())]

    held = opts.get("grains") or {}
    lost = set(held).difference(grains)
    known = read_note(opts, "grains")
    strict = manner.force and not manner.lenient
    faults = harmful(watch.broken, gave, known, lost, strict)
    if lost or not manner.lenient:
        faults += [Breakage(_CONFIG, message, True) for message in file_faults]
    if faults:
        if not manner.on_trial:  # Salt may just have cached the incomplete grains.
            drop_grains_cache(opts)
        curable = all(each.source in watch.readers for each in faults)
        grains.update({name: held[name] for name in lost})
        return Reading(grains, _summary([each.message for each in faults]), curable, from_pillar)

    if manner.lenient:
        for message in (*file_faults, *(each.message for each in watch.broken if each.raised)):
            log.warning("Going on, because no grain is lost by it: %s", message)
    if gave and not manner.on_trial:
        write_note(opts, "cacheable", {} if watch.readers else cacheable)
        if manner.force or known or watch.broken:
            note: Note = {each.source: [] for each in watch.broken}
            note.update(gave)
            # The daemon has these until its next refresh, which must blame no source for them.
            note[_RETIRED] = sorted(map(str, lost))
            write_note(opts, "grains", note)
    return Reading(grains, from_pillar=from_pillar)


def harmful(
    broken: list[Breakage], gave: Note, known: Note, lost: set[str], strict: bool
) -> list[Breakage]:
    """Choose the breakages that fail a refresh.

    Those are the ones that cost grains and, if *strict*, all that raised. *gave* has the grains
    that each source gives now, and *known* those of the last good read. *lost* are the grains in
    force that are gone; a source that is not known may have given them.
    """
    unexplained = lost.difference(*known.values())
    chosen = []
    for each in broken:
        used_to_give = set(known.get(each.source, unexplained))
        missing = used_to_give.difference(gave.get(each.source, ()))
        if missing or (strict and each.raised):
            chosen.append(each)
    return chosen


def volatile_grains(opts: Opts, proxy: LazyLoader | None) -> list[str]:
    """Name the grains that differ on every read. The reads are a second apart, so clocks show."""
    manner = Manner(force=True, lenient=True, on_trial=True)
    pillar = opts.get("pillar") or {}
    first = read_grains(opts, proxy, manner, pillar).grains
    time.sleep(1)
    second = read_grains(opts, proxy, manner, pillar).grains
    return changed_keys(snapshot({"grains": first}), snapshot({"grains": second}))["grains"]


def drop_grains_cache(opts: Opts) -> None:
    if opts.get("grains_cache"):
        try:
            pathlib.Path(opts["cachedir"], "grains.cache.p").unlink(missing_ok=True)
        except OSError as exc:  # On Windows, a reader may have it open.
            log.error("Could not remove the grains cache: %s", exc)


def _summary(faults: list[str]) -> str:
    return GRAINS_FAILED + "; ".join(faults[:_MAX_FAULTS])


class _Watch:
    """One read of the grains by Salt, and what each of their sources did in it."""

    def __init__(self, opts: Opts, pillar: Pillar) -> None:
        self.gave: dict[str, set[str]] = collections.defaultdict(set)
        self.broken: list[Breakage] = []
        self.readers: set[str] = set()  # The custom sources that have read the pillar.
        self._pillar = WatchedData(pillar)
        # A copy, because Salt puts the configuration's grains into opts["grains"] along the way.
        self.opts = copy_opts(opts, pillar=self._pillar)

    def read(self, proxy: LazyLoader | None, force: bool) -> Grains:
        loaders: list[LazyLoader] = []  # With a hit in the grains cache, Salt builds none.

        def grain_funcs(*args: object, **kwargs: object) -> LazyLoader:
            loaders.append(watched(salt.loader.grain_funcs(*args, **kwargs), self._saw_grain))
            return loaders[-1]

        if proxy is not None:
            proxy = watched(proxy, self._saw_proxy)
        read = with_globals(salt.loader.grains, grain_funcs=grain_funcs)
        grains: Grains = read(self.opts, force, proxy=proxy)
        for loader in loaders:
            contract.confirm(contract.GRAINS_ARE_WATCHED, self.gave)
            self.gave[_CONFIG].update(map(str, self.opts["grains"]))
            self._note_failed_imports(loader)
        return grains

    def _saw_grain(self, function: Callable[..., object], result: object) -> None:
        module = function.__module__ or ""
        source = module.partition(".grains.")[2]
        custom = ".ext." in module
        if self._pillar.was_read() and custom:
            self.readers.add(source)
        if isinstance(result, Mapping):
            self.gave[source].update(map(str, result))
        elif isinstance(result, Exception) and custom and _is_grain(function):
            name = getattr(function, "__name__", "")
            self._note_error(source, f"the custom grain {source}.{name}", result)

    def _saw_proxy(self, function: Callable[..., object], result: object) -> None:
        if getattr(function, "__name__", "") != "grains":
            return
        if isinstance(result, Mapping):
            self.gave[_PROXY].update(map(str, result))
        elif isinstance(result, Exception):
            self._note_error(_PROXY, "the proxy's grains function", result)

    def _note_error(self, source: str, name: str, error: Exception) -> None:
        message = f"{name} raised {type(error).__name__}; see the minion log"
        self.broken.append(Breakage(source, message, raised=True))

    def _note_failed_imports(self, loader: LazyLoader) -> None:
        for source, (path, *_) in loader.file_mapping.items():
            error = loader.missing_modules.get(source)
            if isinstance(error, BaseException) and loader.mod_type_check(path) == "ext":
                message = f"_grains/{os.path.basename(path)} {describe(error, self._pillar)}"
                self.broken.append(Breakage(source, message, not isinstance(error, ImportError)))


def _is_grain(function: Callable[..., object]) -> bool:
    """Leave out a module's public helpers, which Salt calls without their arguments."""
    for name, parameter in inspect.signature(function).parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        required = parameter.default is parameter.empty and not variadic
        if required and name not in ("proxy", "grains"):
            return False
    return True


def _file_faults(opts: Opts) -> tuple[list[str], list[str]]:
    """Check the files that Salt rereads for their grains: the main one, and all the others."""
    if "conf_file" not in opts:
        return [], []
    main = opts["conf_file"]
    faults = []

    def read(path: str) -> Opts:
        try:
            config: Opts = salt.config._read_conf_file(path)
        except SaltConfigurationError:
            faults.append(f"{path} is not a valid configuration file; see the minion log")
            return {}
        return config

    config = read(main) if os.path.isfile(main) else {}
    if faults:
        return faults, []
    include = with_globals(salt.config.include_config, _read_conf_file=read)
    include(config.get("default_include", opts["default_include"]), main, verbose=False)
    include(config.get("include"), main, verbose=False)

    folder = main if os.path.isdir(main) else os.path.dirname(main)
    if salt.utils.platform.is_proxy():
        folder = os.path.join(folder, "proxy.d", opts["id"])
    static_fault = _static_file_fault(pathlib.Path(folder, "grains"))
    if static_fault:
        faults.append(static_fault)
    return [], faults


def _static_file_fault(path: pathlib.Path) -> str | None:
    # This is the parser that Salt uses for this file: since 3008, PyYAML's own.
    parser = getattr(salt.grains.extra, "yaml", salt.utils.yaml)
    try:
        if not path.is_file():
            return None
        grains = parser.safe_load(path.read_bytes())
    except OSError as exc:
        return str(exc)
    except Exception as exc:  # It is not always a YAMLError: a bad date is a ValueError.
        mark = getattr(exc, "problem_mark", None)
        if mark:
            return f"{path} is not valid YAML near line {mark.line + 1}"
        return f"{path} is not valid YAML"
    if grains and not isinstance(grains, dict):
        return f"{path} does not hold 'name: value' pairs"
    return None
