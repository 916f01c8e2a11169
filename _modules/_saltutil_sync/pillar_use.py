"""Find out which of the master's synced files a minion's pillar uses. It runs in a child process.

Salt keeps no record of that, so the pillar is compiled under Python's trace function.
"""

from __future__ import annotations

import logging
import os
import sys
import types
from typing import Any

import salt.pillar
import salt.utils
import salt.utils.minions

from .._saltutil_child import announce
from .._saltutil_data import Opts
from .._saltutil_imports import plain_imports, unit_of, with_importers


def trace_pillar_compiles(opts: Opts, proxy: None, minions: list[str]) -> dict[str, list[str]]:
    folder = os.path.join(opts["extension_modules"], "")
    logging.disable()  # Salt logs the source of a pillar that fails to render.
    calls = _Calls(folder)
    for minion in minions:
        announce(f"the pillar of {minion} to compile")
        _, grains, _ = salt.utils.minions.get_minion_data(minion, opts)
        sys.settrace(calls.on_call)
        salt.pillar.Pillar(dict(opts), grains or {"id": minion}, minion, None).compile_pillar()
        sys.settrace(None)

    # A loader that looks for a function runs file after file until it finds it, and with each file
    # its imports. So an import counts only if it was made for code that the pillar uses.
    imported = set(plain_imports(folder).values())
    ran = calls.ran | imported
    used = set(map(unit_of, calls.called))
    # What no loader has run and no synced file imports, the pillar's own source has imported.
    units = set(map(unit_of, imported))
    for unit in units.difference(map(unit_of, ran - imported)):
        if with_importers(folder, [unit], ran) == {unit}:
            used.add(unit)
    needed = {unit for unit in units if used & with_importers(folder, [unit], ran, if_unclear=True)}
    return {
        "loaded": sorted(calls.called),
        "imported": sorted(path for path in imported if unit_of(path) in needed),
    }


class _Calls:
    """Traces which files below *folder* run, and which of them are called once they are loaded."""

    def __init__(self, folder: str) -> None:
        self.ran: set[str] = set()
        self.called: set[str] = set()
        self._folder = folder
        self._loading = False

    def on_call(self, frame: types.FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if not code.co_filename.startswith(self._folder):
            return None
        path = code.co_filename.removeprefix(self._folder)
        self.ran.add(path)
        if self._loading:
            return None
        if code.co_name in ("<module>", "__init__", "__virtual__"):
            self._loading = True
            return self._while_loading
        self.called.add(path)
        return None

    def _while_loading(self, frame: types.FrameType, event: str, argument: object) -> Any:
        self._loading = event != "return"
        return self._while_loading
