"""Check the configuration files that Salt reads grains from.

Salt logs a file that does not parse and goes on without its grains. That is a fault only if the
file has broken since the minion's grains were read: otherwise it gave none of them.
"""

from __future__ import annotations

import logging
import os
import pathlib
import re

import salt.config
import salt.grains.extra
import salt.utils.platform
import salt.utils.yaml
from salt.exceptions import SaltConfigurationError

from ._saltutil_core_data import Opts
from ._saltutil_salt_overlay import with_globals

log = logging.getLogger(__name__)

# The option in which the hook keeps, for itself and its jobs, when the daemon's grains were read.
READ_AT = "__saltutil_wait_grains_read_at"


class ConfigFiles:
    """The files that Salt rereads for their grains. It skips one that is broken."""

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
            elif re.search("grains|include", text_at(path)):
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


def text_at(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    return pathlib.Path(path).read_text(errors="replace")
