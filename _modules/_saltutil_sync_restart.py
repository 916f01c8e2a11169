"""Name the synced modules that only a restart of the minion can make live.

The daemon loads its engines, its log handlers and a proxy's connection module once, as it starts.
"""

from __future__ import annotations

import os
import pathlib
from collections.abc import Collection, Iterator, Mapping

import salt.config

from . import _saltutil_salt_origin as origin
from ._saltutil_core_data import Opts
from ._saltutil_core_files import SUFFIXES, live_files
from ._saltutil_salt_imports import imports_any
from ._saltutil_sync_wanted import names_of

_LOADED_ONCE = ("engines", "log_handlers", "proxy")


def needing_restart(
    opts: Opts, folder: str, changed: Collection[str], proxy_module: origin.Members | None
) -> list[str]:
    """Name them as a sync does. *folder* has the code as it will be, with these paths *changed*.

    A change counts until the restart, whichever sync has brought it.
    """
    live = opts["extension_modules"]
    in_use = {*_in_use(opts, live), *_in_use(opts, folder)}
    if not in_use or not os.path.exists(opts["pidfile"]):
        return []
    started = os.path.getmtime(opts["pidfile"])
    earlier = [each for each in live_files(live) if _is_younger(f"{live}/{each}", started)]
    if proxy_module is None:
        outdated = _with_importers(folder, in_use, [*changed, *earlier])
    else:
        # A proxy syncs after it has started, and only then loads its modules. So for those, a
        # young file is no sign of old code. The connection module itself shows whether it is.
        outdated = _with_importers(folder, in_use, changed)
        if not origin.matches_its_file(proxy_module):
            outdated.update(unit for unit in in_use if unit.startswith("proxy/"))
    return sorted(unit.replace("/", ".") for unit in in_use & outdated)


def _is_younger(path: str, than: float) -> bool:
    try:
        return origin.last_written(path) > than
    except FileNotFoundError:  # Another sync has just removed it.
        return True


def _in_use(opts: Opts, folder: str) -> Iterator[str]:
    """Yield those in *folder* that a daemon with *opts* loads, such as ``engines/beat``."""
    configured: dict[str, set[object]] = {"engines": set(), "proxy": set()}
    if opts.get("engines") and os.path.isdir(f"{folder}/engines"):
        # Salt takes engine_module out of the options as it starts an engine. The files keep it.
        configured["engines"] = _engines(opts) | _engines(_configuration(opts))
    if isinstance(opts.get("proxy"), Mapping):
        configured["proxy"].add(opts["proxy"].get("proxytype"))
    for form in _LOADED_ONCE:
        for path in pathlib.Path(folder, form).glob("[!_.]*"):
            # Salt sets every log handler up. Only the handler knows if it is configured.
            if form not in configured or not configured[form].isdisjoint(names_of(path)):
                yield _unit(f"{form}/{path.name}")


def _configuration(opts: Opts) -> Opts:
    main = opts["conf_file"]
    config: Opts = salt.config.load_config(main, "SALT_MINION_CONFIG", exit_on_config_errors=False)
    for include in (opts["default_include"], config.get("include")):
        config.update(salt.config.include_config(include, main, verbose=False))
    return config


def _engines(opts: Opts) -> set[object]:
    """Name the modules in the engines option, whose entries have several shapes."""
    option = opts.get("engines") or []
    modules = set()
    for entry in [option] if isinstance(option, Mapping) else option:
        for name, settings in (entry if isinstance(entry, Mapping) else {entry: None}).items():
            given = settings.get("engine_module") if isinstance(settings, Mapping) else None
            modules.add(given or name)
    return modules


def _with_importers(folder: str, in_use: Collection[str], changed: Collection[str]) -> set[str]:
    """Add to the *changed* files all that import one of them, if only through other modules."""
    paths = [
        each for each in live_files(folder) if each.startswith("utils/") or _unit(each) in in_use
    ]
    outdated: set[str] = set()
    found = {_unit(path) for path in changed if path.endswith(SUFFIXES)}
    while found:
        outdated |= found
        importable = [unit for unit in found if unit.startswith(("utils/", *_LOADED_ONCE))]
        names = {unit.partition("/")[2] for unit in importable}
        importers = [path for path in paths if imports_any(f"{folder}/{path}", names, False)]
        found = set(map(_unit, importers)) - outdated
    return outdated


def _unit(path: str) -> str:
    """Name the file or the package that a path belongs to, such as ``engines/beat``."""
    form, first, *_ = path.split("/")
    return f"{form}/{first.partition('.')[0]}"
