"""Name the synced modules that only a restart of the minion can make live.

The daemon loads its engines, its log handlers and a proxy's connection module once, as it starts.
"""

from __future__ import annotations

import inspect
import os
import pathlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import salt.config
from salt.loader.lazy import LazyLoader

from .._saltutil_data import Opts
from .._saltutil_imports import (
    SUFFIXES,
    Members,
    form_of,
    last_written,
    matches_its_file,
    unit_of,
    with_importers,
)
from .files import live_files
from .wanted import names_of

_LOADED_ONCE = ("engines", "log_handlers", "proxy")


def needing_restart(
    opts: Opts, folder: str, changed: Collection[str], proxy_module: Members | None
) -> list[str]:
    """Name them as a sync does. *folder* has the code as it will be, with these paths *changed*.

    A change counts until the restart, whichever sync has brought it.
    """
    live = opts["extension_modules"]
    in_use = {*_in_use(opts, live), *_in_use(opts, folder)}
    if not in_use or not os.path.exists(opts["pidfile"]):
        return []
    paths = list(changed)
    # A proxy syncs after it has started, and only then loads its modules. So for those, a young
    # file is no sign of old code. The connection module itself shows whether it is.
    if proxy_module is None:
        started = os.path.getmtime(opts["pidfile"])
        paths += [path for path in live_files(live) if last_written(f"{live}/{path}") > started]
    units = {unit_of(path) for path in paths if path.endswith(SUFFIXES)}
    importable = [unit for unit in units if form_of(unit) in ("utils", *_LOADED_ONCE)]
    among = [
        path for path in live_files(folder) if form_of(path) == "utils" or unit_of(path) in in_use
    ]
    outdated = with_importers(folder, importable, among)
    if proxy_module is not None and not matches_its_file(proxy_module):
        outdated.update(unit for unit in in_use if form_of(unit) == "proxy")
    return sorted(unit.replace("/", ".") for unit in in_use & outdated)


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
                yield unit_of(f"{form}/{path.name}")


def _configuration(opts: Opts) -> Opts:
    main = opts["conf_file"]
    default = salt.config.DEFAULT_MINION_OPTS["conf_file"]
    config: Opts = salt.config.load_config(
        main, "SALT_MINION_CONFIG", default, exit_on_config_errors=False
    )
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


def connection_module(proxy: LazyLoader, opts: Opts) -> dict[str, Any] | None:
    """Return the globals of the module through which a proxy minion talks to its device."""
    function = proxy._dict.get(f"{opts['proxy']['proxytype']}.init")
    return getattr(inspect.unwrap(function), "__globals__", None) if function else None
