"""Read the grains through Salt, and notice the sources that break.

Salt only logs a custom grain that raises, and goes on without it. Real trees have such modules,
broken for years, so one is a fault only if a grain that the minion holds would go because of it.
"""

from __future__ import annotations

import collections
import contextlib
import glob
import inspect
import logging
import os
import pathlib
import platform
import re
import socket
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import salt.config
import salt.grains.extra
import salt.loader
import salt.payload
import salt.utils
import salt.utils.network
import salt.utils.platform
import salt.utils.yaml
from salt.exceptions import SaltConfigurationError
from salt.loader.lazy import LazyLoader

from . import _saltutil_compat as compat
from ._saltutil_data import (
    Grains,
    GrainSources,
    Opts,
    Pillar,
    changed_grains,
    changed_leaves,
    differs,
)
from ._saltutil_errors import Fault, describe, raised_at
from ._saltutil_imports import code_stamp
from ._saltutil_overlay import WatchedData, copy_opts, watched, with_globals

log = logging.getLogger(__name__)

# The option in which the hook keeps, for itself and its jobs, which source gave which grain. It
# changes together with the daemon's grains, so unlike a file it is never out of date.
SOURCES = "__saltutil_wait_grain_sources"

# The option in which the hook keeps, for itself and its jobs, when the daemon's grains were read.
READ_AT = "__saltutil_wait_grains_read_at"

# What a call says that it was waiting for, if a grain hangs.
READING_GRAINS = "this job's grains"

_SALTS_OWN = os.path.dirname(os.path.realpath(salt.__file__)) + os.sep
_MAX_FAULTS = 10
_UNSENDABLE = "the grain {} holds a value that Salt cannot serialise"
# Sources are named after their modules and functions, which cannot have these names.
_CONFIG = "the configuration"
_PROXY = "the proxy"
_MAX_COMPILES = 4
# Cached grains would not follow a new pillar. So Salt's cache is used only with these versions of
# the synced code, of which this process has seen that no grain reads the pillar.
_cacheable: set[str] = set()
_RELEASE_FILES = ("/etc/*[-_]release", "/etc/*[-_]version", "/usr/lib/os-release")
# The release files, as they were when this process last forgot them.
_seen: set[tuple[str, int, int]] | None = None


class Breakage(NamedTuple):
    """A source of grains that did not work."""

    source: str  # A function such as "rack.position", or a whole module such as "rack".
    message: str
    path: str = ""  # Of its code, if it is a custom grain.
    in_a_grain: bool = False

    @property
    def module(self) -> str:
        return self.source.partition(".")[0]

    def covers(self, source: str) -> bool:
        return self.source in (source, source.partition(".")[0]) or source == self.module


class Reading(NamedTuple):
    """The grains, or why they could not be read in full. What would be lost has its old value."""

    grains: Grains
    fault: Fault | None = None
    reads_pillar: bool = False
    # All that is to blame reads the pillar, so a new one may cure it.
    may_need_new_pillar: bool = False
    blamed: Sequence[Breakage] = ()
    losing_no_grain: Sequence[Breakage] = ()  # Broken too, but no live grain comes from them.
    time: float = 0  # When the read began.
    sources: GrainSources | None = None  # None if the grains have come from Salt's cache.

    @property
    def certain_fault(self) -> Fault | None:
        return None if self.may_need_new_pillar else self.fault


class GrainsPillarLoop:
    """Brings grains and pillar into agreement.

    The pillar is compiled from the grains, and a custom grain may read the pillar. Salt reads the
    grains first and only once, so such a grain is always one refresh behind. This goes round until
    a new pillar changes no grain.

    *read* reads the grains by a given pillar. Their *reading* by the first *pillar* may be in hand.
    """

    def __init__(
        self, read: Callable[[Pillar], Reading], pillar: Pillar, reading: Reading | None = None
    ) -> None:
        self.reading = reading or read(pillar)
        self._read = read
        self._pillar = pillar
        self._compiles = 0

    def needs_another_compile(self, pillar: Pillar) -> bool:
        """Take the pillar that was compiled from ``reading``, and read again what depends on it."""
        self._compiles += 1
        old = self.reading
        if not old.reads_pillar or not differs("pillar", self._pillar, pillar):
            return False
        new = self._read(pillar)
        leaves = changed_leaves(old.grains, new.grains)
        if leaves:
            # What has changed even by the old pillar, as a clock does, is not the new one's doing.
            leaves -= changed_leaves(old.grains, self._read(self._pillar).grains)
        changed = sorted({str(path[0]) for path in leaves})
        gained = any(old.grains.get(name) is None for name in changed)
        # The master targets by the grains of the last compile. So it is sent none that come of a
        # broken pillar, unless they are new, and may be just what that pillar lacks.
        if pillar.get("_errors") and not gained:
            return False
        self.reading = new
        self._pillar = pillar
        if new.certain_fault or not changed:
            return False
        if self._compiles < _MAX_COMPILES:
            return True
        cause = (
            f"the grains and the pillar do not settle: after {self._compiles} compiles, each still "
            f"changes the other (grains: {', '.join(changed)})"
        )
        self.reading = Reading(new.grains, Fault(cause))
        return False


def read_grains(
    opts: Opts, proxy: LazyLoader | None, pillar: Pillar, force: bool, on_trial: bool = False
) -> Reading:
    """Read the grains anew, by *pillar*, and leave *opts* as they are.

    With *force*, Salt's grains cache will not do. Grains that are *on_trial* may never go live,
    so that cache does not change.
    """
    # First, because Salt ends the process if its main configuration file does not parse.
    files = _ConfigFiles(opts)
    if files.faults:
        return Reading(dict(opts.get("grains") or {}), _summary(files.faults))
    _forget_host()
    watch = _Watch(opts, pillar, on_trial)
    watch.read(proxy, force or _code_of(opts) not in _cacheable)
    compat.confirm(compat.GRAINS_ARE_WATCHED, watch.has_seen_it_all)
    # Again, because a file may have broken after that check, and before Salt came to it.
    reading = _judge(opts, watch, _ConfigFiles(opts))
    if not on_trial:
        _remember(opts, watch, reading)
    return reading


def read_unjudged(opts: Opts, proxy: LazyLoader | None, force: bool) -> Reading:
    """Read the grains as a plain refresh does, which takes whatever it gets."""
    watch = _Watch(opts, opts.get("pillar") or {}, on_trial=False)
    watch.read(proxy, force)
    return Reading(watch.grains, time=watch.time, sources=watch.sources)


def _judge(opts: Opts, watch: _Watch, files: _ConfigFiles) -> Reading:
    held = opts.get("grains") or {}
    lost = set(held).difference(watch.grains)
    known = _known_sources(opts, watch) if lost else {}
    explained = lost if files.edited and not known else watch.named_by_working_code(lost)
    blamed = [each for each in watch.broken if is_to_blame(each, lost, known, explained)]
    losing_no_grain = [each for each in watch.broken if each not in blamed]
    reads_pillar = bool(watch.readers)
    reading = Reading(
        watch.grains,
        reads_pillar=reads_pillar,
        losing_no_grain=losing_no_grain,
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
        elif str(name) in _text_at(broken.path):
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
    for each in reading.losing_no_grain:
        if each.in_a_grain:  # Salt's own line does not say that it was no reason to fail.
            log.warning("Going on, because no grain is lost by it: %s", _sentence(each))
    _cacheable.discard(_code_of(opts))
    if not watch.readers:
        _cacheable.add(_code_of(opts))


def _code_of(opts: Opts) -> str:
    return code_stamp(opts["extension_modules"]) if opts.get("grains_cache") else ""


def drop_grains_cache(opts: Mapping[str, Any]) -> None:
    if opts.get("grains_cache"):
        try:
            pathlib.Path(opts["cachedir"], "grains.cache.p").unlink(missing_ok=True)
        except OSError as exc:  # On Windows, a reader may have it open.
            log.error("Could not remove the grains cache: %s", exc)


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
        code = "".join(_text_at(self._loader.file_mapping[module][0]) for module in working)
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


# The grains that come from configuration files.


class _ConfigFiles:
    """The files that Salt rereads for their grains. It logs and skips one that is broken.

    That is a fault only if the file has broken since the minion's grains were read. Otherwise it
    gave none of them.
    """

    def __init__(self, opts: Opts) -> None:
        self.faults: list[str] = []
        self.suspects: list[str] = []  # These say nothing of grains, but may have until now.
        self.edited = False  # A file with grains in it has changed since the held ones were read.
        self._since = opts.get(READ_AT) or _changed_at(opts["pidfile"])
        if "conf_file" in opts:
            self._check_configuration(opts)
            self._check_static_file(opts)

    def _check_configuration(self, opts: Opts) -> None:
        main = opts["conf_file"]
        config = self._read(main, is_main=True) if os.path.isfile(main) else {}
        include = with_globals(salt.config.include_config, _read_conf_file=self._read)
        include(config.get("default_include", opts["default_include"]), main, verbose=False)
        include(config.get("include"), main, verbose=False)

    def _read(self, path: str, is_main: bool = False) -> Opts:
        try:
            config: Opts = salt.config._read_conf_file(path)
        except SaltConfigurationError:
            fault = f"{path} is not a valid configuration file; see the minion log"
            if is_main:
                self.faults.append(fault)
            elif re.search("grains|include", _text_at(path)):
                self._note(path, fault)
            elif _changed_at(path) > self._since:
                self.suspects.append(fault)
            return {}
        if config.get("grains") and not isinstance(config["grains"], dict):
            self._note(path, f"{path} does not hold 'name: value' pairs under grains")
        elif "grains" in config:
            self._note(path, None)
        return config

    def _check_static_file(self, opts: Opts) -> None:
        main = opts["conf_file"]
        folder = main if os.path.isdir(main) else os.path.dirname(main)
        if salt.utils.platform.is_proxy():
            folder = os.path.join(folder, "proxy.d", opts["id"])
        path = pathlib.Path(folder, "grains")
        # If it was deleted, only its folder shows when.
        self._note(str(path) if path.exists() else folder, _static_file_fault(path))

    def _note(self, path: str, fault: str | None) -> None:
        is_edited = _changed_at(path) > self._since
        self.edited |= is_edited
        if fault and is_edited:
            self.faults.append(fault)
        elif fault:
            log.warning("Going on, because no grain is lost by it: %s", fault)


def _changed_at(path: str) -> float:
    """Return when a file was last written, renamed or given other rights, or 0 without one."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return max(status.st_mtime, status.st_ctime)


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


def _text_at(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    return pathlib.Path(path).read_text(errors="replace")


# The grains that come from the machine.


def _forget_host() -> None:
    """Make this process forget what it has read about the machine, as a restart would.

    Salt's core grains ask Python and the ``distro`` library, and those look only once in a process.
    Learning their answers again starts commands, so that is done only where something has changed.
    """
    global _seen
    # For the nodename grain. The others from uname change only with a reboot.
    if platform.node() != socket.gethostname():
        vars(platform)["_uname_cache"] = None
    # For fqdn and its addresses. The C library may have read resolv.conf only once.
    salt.utils.network.refresh_dns()
    if sys.platform != "win32":
        time.tzset()  # For the time zone in locale_info.
    release_files = _release_files()
    if release_files != _seen:
        _forget_release()
        _seen = release_files


def _release_files() -> set[tuple[str, int, int]]:
    files = set()
    for pattern in _RELEASE_FILES:
        for path in glob.glob(pattern):
            with contextlib.suppress(FileNotFoundError):  # It is a dangling link.
                status = os.stat(path)
                files.add((path, status.st_ino, status.st_ctime_ns))
    return files


def _forget_release() -> None:
    """This is for os, osrelease, oscodename, the lsb_distrib grains, and those made from them."""
    vars(platform)["_os_release_cache"] = None
    distro = sys.modules.get("distro")
    if distro is not None:
        # Its functions all ask one object, in whichever file this release has them.
        distro.name.__globals__["_distro"] = distro.LinuxDistribution()
