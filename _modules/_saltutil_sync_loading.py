"""Find out whether the synced modules load, and remember the ones that were seen to."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Iterable

import salt.version

from . import _saltutil_sync_files as files
from ._saltutil_core_cache import code_stamp, read_note, write_note
from ._saltutil_core_types import Opts
from ._saltutil_salt_trial import NOT_FOR_MINIONS, NotLoaded
from ._saltutil_sync_rules import SUFFIXES, loaded_as, module_name

Trial = Callable[[list[str]], dict[str, NotLoaded]]


class Loading:
    """The modules in *folder* of the synced *forms*, and those that *expected* names."""

    def __init__(self, folder: str, forms: Iterable[str], expected: Collection[str]) -> None:
        self.not_loaded: dict[str, NotLoaded] = {}
        self._folder, self._forms, self._expected = folder, set(forms), expected
        self._paths: dict[str, str] = {}  # Of each module, as the file server has it.
        # For each synced name, the module whose loading decides, if Salt loads it as one.
        self._deciders: dict[str, str] = {}
        for form in self._forms.union(name.partition(".")[0] for name in expected):
            for relative in files.listing(os.path.join(folder, form)):
                if form not in NOT_FOR_MINIONS and (module := loaded_as(relative)):
                    self._paths[f"{form}.{module}"] = f"_{form}/{relative}"
                    self._deciders[f"{form}.{module}"] = f"{form}.{module}"
                if relative.endswith(SUFFIXES):
                    top = relative.partition("/")[0].partition(".")[0]
                    self._deciders.setdefault(f"{form}.{module_name(relative)}", f"{form}.{top}")

    def check(self, opts: Opts, trial: Trial) -> None:
        """Try the expected modules, and all that were not seen to load since any file changed."""
        names = [name for name in self._paths if name.partition(".")[0] in self._forms]
        if not names and not self._expected:
            return
        stamp = f"{code_stamp(self._folder)} {salt.version.__version__} {sys.hexversion}"
        known = set(read_note(opts, "loaded").get(stamp, ()))
        tried = {*(name for name in names if name not in known), *self._expected_modules()}
        self.not_loaded = trial(sorted(tried)) if tried else {}
        loaded = (known | tried).difference(self.not_loaded)
        if loaded != known and self._folder == opts["extension_modules"]:
            write_note(opts, "loaded", {stamp: sorted(loaded)})

    def depends_on_data(self) -> list[str]:
        """Name the modules whose outcome new grains or a new pillar could turn."""
        turnable = {name for name, failure in self.not_loaded.items() if failure.by_data}
        return sorted(turnable.union(self._expected_modules().difference(self.not_loaded)))

    def declines_expected(self) -> bool:
        return not self._expected_modules().isdisjoint(self.not_loaded)

    def recheck(self, trial: Trial) -> None:
        names = self.depends_on_data()
        others = {name: why for name, why in self.not_loaded.items() if name not in names}
        self.not_loaded = {**others, **trial(names)}

    def errors(self, by_data: bool) -> list[str]:
        """Describe the modules that raise: on import, and with *by_data* after it too."""
        return [
            f"{self._paths[name]} {why.reason}"
            for name, why in self.not_loaded.items()
            if why.broken and (by_data or not why.by_data)
        ]

    def unmet(self) -> list[str]:
        """Name each expected module that is missing or does not load, with the reason."""
        unmet = []
        for name in self._expected:
            if name not in self._deciders:
                unmet.append(f"{name} (not on the minion)")
            elif failure := self.not_loaded.get(self._deciders[name]):
                unmet.append(f"{name} ({failure.reason})")
        return unmet

    def _expected_modules(self) -> set[str]:
        return self._paths.keys() & {self._deciders.get(name, "") for name in self._expected}
