"""Leave copying and deleting to Salt's own code, but spare the files of saltutil-wait."""

from __future__ import annotations

import os
from collections.abc import Callable

import salt.utils.extmods

from . import _saltutil_sync_rules as decide
from ._saltutil_core_types import Opts
from ._saltutil_salt_overlay import Overlay, with_globals
from ._saltutil_sync_engine import Sync


class StockSync(Sync):
    """The sync of the ``saltutil.stock_sync`` option."""

    def sync_form(
        self,
        opts: Opts,
        form: str,
        saltenv: object = None,
        extmod_whitelist: object = None,
        extmod_blacklist: object = None,
    ) -> tuple[list[str], bool]:
        def may_remove(path: str) -> bool:
            name = path.partition("/")[2]
            if decide.is_own(path):
                rules = decide.read_rules(opts, form, None, extmod_blacklist)
                # The helpers stay for as long as saltutil.py does.
                anchor = "_modules/saltutil.py" if form == "modules" else path
                listed = decide.module_name(name) in rules.blacklist
                if not listed and self.source.serves_anywhere(anchor):
                    return False
            if name.endswith(decide.SUFFIXES):
                self._removed.append(f"{form}.{decide.module_name(name)}")
            return True

        self.forms.append(form)
        if form == "modules":
            extmod_whitelist = self._with_helpers(opts, saltenv, extmod_whitelist)
        sync = with_globals(salt.utils.extmods.sync, os=guarded_os(opts, may_remove))
        synced, touched = sync(opts, form, saltenv, extmod_whitelist, extmod_blacklist)
        self._synced += synced
        return synced, touched

    def _with_helpers(self, opts: Opts, saltenv: object, whitelist: object) -> object:
        """Widen a whitelist that names saltutil, or an upgrade would leave its helpers behind."""
        rules = decide.read_rules(opts, "modules", whitelist, {})
        if rules.whitelist is None or "saltutil" not in rules.whitelist:
            return whitelist
        listed = (path for env in decide.environments(saltenv) for path in self.source.listing(env))
        names = (path.removeprefix("_modules/") for path in listed if rules.selects(path))
        return {"modules": [*map(decide.module_name, names)]}


def guarded_os(opts: Opts, may_remove: Callable[[str], bool]) -> Overlay:
    """Stand in for ``os``, with a ``remove`` that asks first, by the file server's path."""
    folder = os.path.join(os.path.normpath(opts["extension_modules"]), "")

    def remove(path: str) -> None:
        if may_remove("_" + os.path.normpath(path).removeprefix(folder).replace(os.sep, "/")):
            os.remove(path)

    return Overlay(os, remove=remove)


def os_that_spares_own_files(opts: Opts) -> Overlay:
    return guarded_os(opts, lambda path: not decide.is_own(path))
