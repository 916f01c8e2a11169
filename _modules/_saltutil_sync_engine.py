"""Sync custom modules with the result that stock Salt gives, but faster and without losses.

An unchanged module costs one hash request. Nothing is deleted before every module type has been
synced without an error.
"""

from __future__ import annotations

import logging
import os
from typing import NamedTuple

from salt.exceptions import SaltException

from . import _saltutil_sync_files as files
from . import _saltutil_sync_rules as decide
from ._saltutil_core_types import Opts
from ._saltutil_salt_top import download_error
from ._saltutil_salt_trial import is_never_loaded
from ._saltutil_sync_source import Source, SyncError, source_name
from ._saltutil_sync_turn import Overtaken, Turn

log = logging.getLogger(__name__)

# How often one module type is begun again because other syncs keep overtaking this one.
_ATTEMPTS = 5
_NOT_ALONE = "another sync on this minion ran at the same time"


class SyncResult(NamedTuple):
    forms: list[str]  # The module types, such as "modules".
    synced: list[str]
    removed: list[str]
    errors: list[str]
    kept_because: str | None  # Why modules that look stale were not deleted, if any were not.


class Sync:
    """The sync work of one call, into *folder*. It waits *patience* seconds for other syncs.

    A *strict* one refuses modules that do not compile, and can be undone. ``sync_form`` may run in
    a thread that the call leaves behind: ``close`` stops its writes.
    """

    def __init__(self, opts: Opts, folder: str, strict: bool, patience: float) -> None:
        self.source = Source(opts)
        self.errors: list[str] = []
        self.prune_blocker: str | None = None  # Why the environments may be too few to delete by.
        self.unknown_saltenv = False
        self._opts, self._folder, self._strict = opts, folder, strict
        self.forms: list[str] = []
        self._synced: list[str] = []
        self._removed: list[str] = []
        self._checked: set[str] = set()
        self._surplus: dict[str, list[str]] = {}
        self._turn = Turn(folder, patience)
        self._journal = files.Journal(self._turn, undoable=strict)
        self._stopped = False

    def close(self) -> None:
        self._turn.close()

    def sync_form(
        self,
        opts: Opts,
        form: str,
        saltenv: object = None,
        extmod_whitelist: object = None,
        extmod_blacklist: object = None,
    ) -> tuple[list[str], bool]:
        """Stand in for ``salt.utils.extmods.sync``, leaving the deletions to ``finish``."""
        self.forms.append(form)
        first = len(self._synced)
        if not self._stopped and not self._turn.closed:
            try:
                rules = decide.read_rules(opts, form, extmod_whitelist, extmod_blacklist)
                self._sync_in_turn(rules, decide.environments(saltenv))
            except (SaltException, OSError) as exc:
                # One bad file or rule spoils one module type. A dead master would stall them all.
                local = isinstance(exc, decide.BadRule) or getattr(exc, "filename", None)
                self._stopped = not local
                self.errors.append(f"could not sync _{form} from {source_name(opts)}: {exc}")
        synced = self._synced[first:]
        live = self._folder == opts["extension_modules"]
        return synced, live and bool(synced or self._surplus.get(form))

    @property
    def uninstalls(self) -> bool:
        """Tell whether ``finish`` would remove files of saltutil-wait itself."""
        return any(decide.is_own(f"_modules/{name}") for name in self._surplus.get("modules", ()))

    @property
    def has_surplus(self) -> bool:
        return any(self._surplus.values())

    def finish(self) -> SyncResult:
        """Delete what the master no longer serves, unless anything has gone wrong."""
        blocker = self.prune_blocker or (None if self._turn.exclusive else _NOT_ALONE)
        if not self.errors and not blocker:
            try:
                self._prune()
            except Overtaken:
                blocker = _NOT_ALONE
            except OSError as exc:
                self.errors.append(f"could not remove a stale module: {exc}")
        kept = f"modules that look stale were kept: {blocker}. Call again"
        kept_because = kept if blocker and self.has_surplus else None
        return SyncResult(self.forms, self._synced, self._removed, self.errors, kept_because)

    def undo(self) -> None:
        """Take back all that this sync has changed. Only a strict one can, before it is closed."""
        try:
            self._journal.undo()
        except (Overtaken, OSError) as exc:
            log.warning("Could not take back a failed sync: %r", exc)

    def _prune(self) -> None:
        for form, surplus in self._surplus.items():
            self._journal.remove(os.path.join(self._folder, form), surplus)
            sources = (name for name in surplus if name.endswith(decide.SUFFIXES))
            self._removed += sorted(f"{form}.{decide.module_name(name)}" for name in sources)

    def _sync_in_turn(self, rules: decide.Rules, saltenvs: list[str]) -> None:
        for attempt in range(_ATTEMPTS):
            try:
                if attempt:
                    self._turn.become_newest()
                    self.source.forget_listings()
                self._turn.begin()
                return self._sync(rules, saltenvs)
            except Overtaken:
                continue
        raise SyncError("other syncs on this minion kept overtaking this one")

    def _served(self, saltenv: str) -> list[str]:
        """List an environment that the caller asked for, which therefore has to exist."""
        if saltenv not in self._checked and not self.source.has_environment(saltenv):
            source, known = source_name(self._opts), ", ".join(self.source.environments())
            self.errors.append(f"{source} does not serve saltenv '{saltenv}'; it has: {known}")
            self.unknown_saltenv = True
        self._checked.add(saltenv)
        return self.source.listing(saltenv)

    def _sync(self, rules: decide.Rules, saltenvs: list[str]) -> None:
        form, folder = rules.form, os.path.join(self._folder, rules.form)
        wanted: dict[str, files.Copy] = {}
        changes: list[str] = []
        failed: set[str] = set()
        for saltenv in saltenvs:
            paths = [*filter(rules.selects, self._served(saltenv))]
            for path, version in self.source.versions(saltenv, paths).items():
                name = path.removeprefix(f"_{form}/")
                copy = self.source.fetch(version) if version else None
                if copy is None:
                    failed.add(name)
                    self.errors.append(download_error(path, saltenv))
                    continue
                # Like stock, report a file for each environment that would overwrite it.
                target = os.path.join(folder, name)
                old = (
                    wanted[name].digest if name in wanted else files.digest(target, copy.hash_type)
                )
                if old != copy.digest:
                    changes.append(name)
                wanted[name] = copy
        delivered: set[str] = set()
        try:
            for name in sorted(set(changes) - failed):
                if self._deliver(form, name, wanted[name]):
                    delivered.add(name)
        finally:
            self._synced += [f"{form}.{decide.module_name(n)}" for n in changes if n in delivered]
        if self._opts["clean_dynamic_modules"] is True:
            present, served = [*files.listing(folder)], self.source.serves_anywhere
            self._surplus[form] = decide.deletable(rules, present, wanted, served)
        else:
            os.makedirs(folder, mode=0o700, exist_ok=True)  # As stock does: list_extmods shows it.

    def _deliver(self, form: str, name: str, copy: files.Copy) -> bool:
        """Bring one file up to date. False if it is refused, and the minion keeps what it had."""
        path, target = f"_{form}/{name}", os.path.join(self._folder, form, name)
        module = decide.loaded_as(name)
        in_use = module is not None and not is_never_loaded(self._opts, form, module)
        # A broken saltutil.py would leave the minion with no way to sync.
        if name.endswith(".py") and (decide.is_own(path) or (self._strict and in_use)):
            error = files.syntax_error(copy, path)
            if error:
                self.errors.append(error)
                return False
        if files.digest(target, copy.hash_type) != copy.digest:
            self._journal.install(copy, target)
        return True
