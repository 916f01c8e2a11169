"""Read the grains through Salt, and notice the sources that break. Salt only logs those."""

from __future__ import annotations

import collections
import contextlib
import inspect
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import salt.config
import salt.grains.extra
import salt.loader
import salt.utils.platform
import salt.utils.yaml
from salt.exceptions import SaltConfigurationError
from salt.loader.lazy import LazyLoader

from . import _saltutil_salt_contract as contract
from ._saltutil_core_cache import Note, read_note, write_note
from ._saltutil_core_types import Grains, Opts
from ._saltutil_salt_loader import copy_opts, watched
from ._saltutil_salt_overlay import with_globals
from ._saltutil_salt_trial import describe

_MAX_FAULTS = 10
# Sources are named after their modules, which cannot have these names.
_CONFIG, _PROXY = "the configuration", "the proxy"


class Reading(NamedTuple):
    """The grains, or why they could not be read in full."""

    grains: Grains
    fault: str | None = None


class Breakage(NamedTuple):
    """A source of grains that did not work."""

    source: str
    message: str
    raised: bool  # Otherwise it lacks a library, which is normal on a mixed fleet.


def read_grains(
    opts: Opts, proxy: LazyLoader | None, force: bool, remember: bool = True
) -> Reading:
    """Read the grains anew, and leave *opts* as they are. *force* goes past the grains cache."""
    # First, because Salt ends the process if its main configuration file does not parse.
    faults = [*_file_faults(opts)]
    if not faults:
        grains, gave, broken = _watch_salt_read(opts, proxy, force)
        known = read_note(opts, "grains")
        lost = set(opts.get("grains") or ()).difference(grains)
        faults = harmful(broken, gave, known, lost, force)
        if not faults:
            note: Note = {**{each.source: [] for each in broken}, **gave}
            if remember and gave and note != known and (force or known or broken):
                write_note(opts, "grains", note)
            return Reading(grains)
        if opts.get("grains_cache"):  # Salt has just put the incomplete grains there.
            with contextlib.suppress(FileNotFoundError):
                os.remove(os.path.join(opts["cachedir"], "grains.cache.p"))
    return Reading({}, "the grains could not be read: " + "; ".join(faults[:_MAX_FAULTS]))


def harmful(
    broken: list[Breakage], gave: Note, known: Note, lost: set[str], force: bool
) -> list[str]:
    """Choose the breakages that fail a refresh.

    Those are the ones that cost grains and, if the caller asked for grains, all that raised.
    *gave* has the grains that each source gives now, and *known* those of the last good read.
    *lost* are the grains in force that are gone; a source that is not known may have given them.
    """
    unexplained = lost.difference(*known.values())
    return [
        each.message
        for each in broken
        if (force and each.raised)
        or set(known.get(each.source, unexplained)).difference(gave.get(each.source, ()))
    ]


def _watch_salt_read(
    opts: Opts, proxy: LazyLoader | None, force: bool
) -> tuple[Grains, Note, list[Breakage]]:
    gave: dict[str, set[str]] = collections.defaultdict(set)
    broken: list[Breakage] = []
    loaders: list[LazyLoader] = []

    def note(source: str, name: str, result: object, counts: bool) -> None:
        if isinstance(result, Mapping):
            gave[source].update(map(str, result))
        elif isinstance(result, Exception) and counts:
            message = f"{name} raised {type(result).__name__}; see the minion log"
            broken.append(Breakage(source, message, True))

    def watch_grains(function: Callable[..., object], result: object) -> None:
        module, name = function.__module__ or "", getattr(function, "__name__", "")
        source = module.partition(".grains.")[2]
        counts = isinstance(result, Exception) and ".ext." in module and _is_grain(function)
        note(source, f"the custom grain {source}.{name}", result, counts)

    def watch_proxy(function: Callable[..., object], result: object) -> None:
        if getattr(function, "__name__", "") == "grains":
            note(_PROXY, "the proxy's grains function", result, True)

    def grain_funcs(*args: object, **kwargs: object) -> LazyLoader:
        loaders.append(watched(salt.loader.grain_funcs(*args, **kwargs), watch_grains))
        return loaders[-1]

    # On a copy, because Salt puts the configuration's grains into opts["grains"] along the way.
    own = copy_opts(opts)
    read = with_globals(salt.loader.grains, grain_funcs=grain_funcs)
    grains = read(own, force, proxy=watched(proxy, watch_proxy) if proxy is not None else None)
    for loader in loaders:
        contract.confirm(contract.GRAINS_ARE_WATCHED, gave)
        gave[_CONFIG].update(map(str, own["grains"]))
        for source, (path, *_) in loader.file_mapping.items():
            error = loader.missing_modules.get(source)
            if isinstance(error, BaseException) and loader.mod_type_check(path) == "ext":
                cause = describe(error, opts.get("pillar"))
                message = f"_grains/{os.path.basename(path)} {cause}"
                broken.append(Breakage(source, message, not isinstance(error, ImportError)))
    return grains, {source: sorted(keys) for source, keys in gave.items()}, broken


def _is_grain(function: Callable[..., object]) -> bool:
    """Leave out a module's public helpers, which Salt calls without their arguments."""
    return not any(
        each.default is each.empty
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and name not in ("proxy", "grains")
        for name, each in inspect.signature(function).parameters.items()
    )


def _file_faults(opts: Opts) -> Iterator[str]:
    if "conf_file" in opts:
        yield from _config_faults(opts["conf_file"], opts["default_include"])
        folder = opts["conf_file"]
        if not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        if salt.utils.platform.is_proxy():
            folder = os.path.join(folder, "proxy.d", opts["id"])
        yield from _static_file_faults(pathlib.Path(folder, "grains"))


def _config_faults(main: str, default_include: str) -> list[str]:
    """Name the configuration files that do not parse. Salt rereads them for their grains."""
    faults = []

    def read(path: str) -> Opts:
        try:
            config: Opts = salt.config._read_conf_file(path)
        except SaltConfigurationError:
            faults.append(f"{path} is not a valid configuration file; see the minion log")
            return {}
        return config

    config = read(main) if os.path.isfile(main) else {}
    include = with_globals(salt.config.include_config, _read_conf_file=read)
    for pattern in (config.get("default_include", default_include), config.get("include")):
        include(pattern, main, verbose=False)
    return faults


def _static_file_faults(path: pathlib.Path) -> Iterator[str]:
    # This is the parser that Salt uses for this file: since 3008, PyYAML's own.
    parser = getattr(salt.grains.extra, "yaml", salt.utils.yaml)
    try:
        grains = parser.safe_load(path.read_bytes()) if path.is_file() else None
    except OSError as exc:
        yield str(exc)
    except Exception as exc:  # It is not always a YAMLError: a bad date is a ValueError.
        mark = getattr(exc, "problem_mark", None)
        yield f"{path} is not valid YAML" + (f" near line {mark.line + 1}" if mark else "")
    else:
        if grains and not isinstance(grains, dict):
            yield f"{path} does not hold 'name: value' pairs"
