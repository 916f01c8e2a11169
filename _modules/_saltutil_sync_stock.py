"""Salt's own sync, for the ``saltutil.stock_sync`` option, and Salt's own ``clear_cache``.

Both would delete saltutil-wait along with other files, and the next ``wait=True`` would silently
be stock's. So they run with an ``os.remove`` that asks first.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import salt.utils.extmods

from ._saltutil_core_data import Opts
from ._saltutil_core_files import drop_grains_cache, listing, module_name, module_names
from ._saltutil_core_own import is_own
from ._saltutil_salt_overlay import Overlay, with_globals
from ._saltutil_sync_engine import Sync
from ._saltutil_sync_rules import deletable, environments, read_rules


class StockSync(Sync):
    """The sync of the ``saltutil.stock_sync`` option: Salt's own, but it spares our files.

    It changes the live files at once, so nothing is left to judge beforehand, or to install.
    """

    def sync_form(
        self,
        opts: Opts,
        form: str,
        saltenv: object = None,
        extmod_whitelist: object = None,
        extmod_blacklist: object = None,
    ) -> tuple[list[str], bool]:
        lists = extmod_whitelist, extmod_blacklist
        # Only on demand: as a rule Salt's sync gets all of our files, and asks to remove none.
        retired = functools.cache(lambda: self._retired(opts, form, saltenv, lists))

        def may_remove(path: str) -> bool:
            if is_own(path) and path.removeprefix(f"_{form}/") not in retired():
                return False
            self.removed += module_names([path.removeprefix("_")])
            return True

        self.forms.append(form)
        self.saltenvs.update(environments(saltenv))
        if form == "modules":
            extmod_whitelist = self._with_helpers(opts, saltenv, extmod_whitelist)
        sync = with_globals(salt.utils.extmods.sync, os=_guarded_os(opts, may_remove))
        synced, touched = sync(self._opts, form, saltenv, extmod_whitelist, extmod_blacklist)
        self.synced += synced
        if form == "grains":
            drop_grains_cache(self._opts)
        return synced, touched

    def install(self) -> None:
        """Do nothing: Salt's sync has."""

    @property
    def arriving(self) -> list[str]:
        return self.synced

    def _retired(
        self, opts: Opts, form: str, saltenv: object, lists: tuple[object, object]
    ) -> list[str]:
        """Name the files that our own sync would delete."""
        rules = read_rules(opts, form, *lists)
        served = [path for env in environments(saltenv) for path in self.source.listing(env)]
        wanted = [path.removeprefix(f"_{form}/") for path in filter(rules.selects, served)]
        present = list(listing(self._live(form)))
        return deletable(rules, present, wanted, self.source.serves_anywhere)

    def _with_helpers(self, opts: Opts, saltenv: object, whitelist: object) -> object:
        """Widen a whitelist that names saltutil, or an upgrade would leave its helpers behind."""
        rules = read_rules(opts, "modules", whitelist, {})
        if rules.whitelist is None or "saltutil" not in rules.whitelist:
            return whitelist
        names = []
        for environment in environments(saltenv):
            for path in filter(rules.selects, self.source.listing(environment)):
                names.append(module_name(path.removeprefix("_modules/")))
        return {"modules": names}


def os_that_spares_own_files(opts: Opts) -> Overlay:
    return _guarded_os(opts, lambda path: not is_own(path))


def _guarded_os(opts: Opts, may_remove: Callable[[str], bool]) -> Overlay:
    """Stand in for ``os``, with a ``remove`` that asks first, by the file server's path."""
    folder = os.path.join(os.path.normpath(opts["extension_modules"]), "")

    def remove(path: str) -> None:
        relative = os.path.normpath(path).removeprefix(folder)
        if may_remove("_" + relative.replace(os.sep, "/")):
            os.remove(path)

    return Overlay(os, remove=remove)
