"""Find out which of the master's synced files a minion's pillar uses. It runs in a child process.

Salt keeps no record of that, so the pillar is compiled under Python's trace function.
"""

from __future__ import annotations

import logging
import os
import pathlib
import re
import sys
import types
from collections.abc import Collection
from typing import Any

import salt.pillar
import salt.utils.minions

from ._saltutil_core_child import announce
from ._saltutil_core_data import Opts
from ._saltutil_core_files import module_name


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

    imported = set()
    for module in list(sys.modules.values()):
        members = getattr(module, "__dict__", {})
        path = str(members.get("__file__"))
        if path.startswith(folder) and "__salt_loader__" not in members:
            imported.add(path.removeprefix(folder))

    # A loader that looks for a function runs file after file until it finds it, and with each file
    # its imports. So an import counts if it is named in code that was called, or in none that ran.
    words = {path: _words(folder + path) for path in calls.ran | imported}

    def named_by(paths: Collection[str]) -> set[str]:
        return {each for each in imported for path in paths if _names(path, words[path], each)}

    used = calls.called | (imported - named_by(words))
    while more := named_by(used) - used:
        used |= more
    return {"loaded": sorted(calls.called), "imported": sorted(used & imported)}


def _words(path: str) -> set[str]:
    if not os.path.isfile(path):  # It lies in a zip file.
        return set()
    return set(re.findall(r"\w+", pathlib.Path(path).read_text(errors="replace")))


def _names(path: str, words: Collection[str], imported: str) -> bool:
    """Tell whether the file at *path*, which has *words*, may be what imports another."""
    package, module = (module_name(each).split(".")[1] for each in (path, imported))
    return path != imported and (module in words or module == package)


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
