"""Sync custom modules with the result that stock Salt gives, but faster and without losses.

An unchanged module costs one hash request. Nothing is deleted before every module type has been
synced without an error.
"""

from __future__ import annotations

import fnmatch
import logging
import os
import threading
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from salt.exceptions import SaltException

from . import _saltutil_files as files
from ._saltutil_salt import Overlay
from ._saltutil_source import Source, SyncError, Version, download_error

log = logging.getLogger(__name__)

_SUFFIXES = (".py", ".pyx", ".so", ".zip")
_OWN_FILES = ("_modules/saltutil.py", "_modules/_saltutil_*.py", "_states/saltutil_refresh.py")
# As long as Salt itself waits for a master that does not answer.
_LOCK_SECONDS = 180


class _BadRule(SyncError):
    """A whitelist or blacklist entry is not a list."""


class Sync:
    """The sync work of one call. *strict* also refuses Python files that do not compile.

    ``sync_form`` may run in a thread that the call leaves behind: ``close`` stops its writes.
    """

    def __init__(self, opts: Any, strict: bool) -> None:
        self.source = Source(opts)
        self.forms: list[str] = []
        self.synced: list[str] = []
        self.removed: list[str] = []
        self.errors: list[str] = []
        self.doubt: str | None = None  # why the environments may be too few to delete by
        self.withheld: str | None = None  # says so, if that has kept anything
        self._opts, self._strict = opts, strict
        self._checked: set[str] = set()
        self._kept: dict[str, set[str]] = {}
        self._mutex = threading.Lock()
        self._lock: files.FolderLock | None = None
        self._stopped = False

    def close(self) -> None:
        with self._mutex:
            self._stopped = True
            lock, self._lock = self._lock, None
            if lock is not None:
                lock.close()

    def sync_form(
        self,
        opts: Any,
        form: str,
        saltenv: Any = None,
        extmod_whitelist: Any = None,
        extmod_blacklist: Any = None,
    ) -> tuple[list[str], bool]:
        """Stand in for ``salt.utils.extmods.sync``, leaving the deletions to ``prune``."""
        self.forms.append(form)
        first = len(self.synced)
        if not self._stopped:
            try:
                self._acquire()
                self._sync(
                    form,
                    _environments(saltenv),
                    _names(opts, form, "extmod_whitelist", extmod_whitelist),
                    _names(opts, form, "extmod_blacklist", extmod_blacklist) or (),
                )
            except (SaltException, OSError) as exc:
                # One bad file or rule spoils one module type. A dead master would stall them all.
                if not isinstance(exc, _BadRule) and not getattr(exc, "filename", None):
                    self._stopped = True
                self.errors.append(f"could not sync _{form} from {self.source}: {exc}")
        synced = self.synced[first:]
        return synced, bool(synced or self._surplus(form))

    @property
    def uninstalls(self) -> bool:
        """Tell whether pruning would remove files of saltutil-wait itself."""
        return any(_is_own(f"_modules/{name}") for name in self._surplus("modules"))

    @property
    def has_surplus(self) -> bool:
        return any(map(self._surplus, self._kept))

    def prune(self) -> None:
        """Delete what the master no longer serves, unless anything has gone wrong."""
        if self.errors:
            return
        if self.doubt:
            if self.has_surplus:
                self.withheld = f"modules that look stale were kept: {self.doubt}. Call again"
            return
        for form in self._kept:
            surplus = self._surplus(form)
            try:
                files.remove(self._folder(form), surplus)
            except OSError as exc:
                self.errors.append(f"could not remove a stale module: {exc}")
                return
            sources = (name for name in surplus if name.endswith(_SUFFIXES))
            self.removed += sorted(f"{form}.{_module_name(name)}" for name in sources)

    def _acquire(self) -> None:
        # From listing to pruning, or an older sync could undo what a newer one has promised.
        if self._lock is not None:
            return
        lock = files.FolderLock(self._opts["extension_modules"])
        give_up = time.monotonic() + _LOCK_SECONDS
        while True:
            with self._mutex:
                if self._stopped or time.monotonic() > give_up:
                    lock.close()
                    raise SyncError("another sync on this minion has not finished")
                if lock.try_acquire():
                    self._lock = lock
                    return
            time.sleep(0.02)

    def _folder(self, form: str) -> str:
        return os.path.join(self._opts["extension_modules"], form)

    def _served(self, saltenv: str) -> list[str]:
        """List an environment that the caller asked for, which therefore has to exist."""
        if saltenv not in self._checked and not self.source.has_environment(saltenv):
            known = ", ".join(self.source.environments())
            self.errors.append(f"{self.source} does not serve saltenv '{saltenv}'; it has: {known}")
        self._checked.add(saltenv)
        return self.source.listing(saltenv)

    def _sync(self, form: str, saltenvs: list[str], whitelist: Any, blacklist: Any) -> None:
        prefix, folder = f"_{form}/", self._folder(form)

        def selected(path: str) -> bool:
            if not path.startswith(prefix) or not path.endswith(_SUFFIXES):
                return False
            name = _module_name(path.removeprefix(prefix))
            return name not in blacklist and (whitelist is None or name in whitelist)

        wanted: dict[str, Version] = {}
        changes: list[str] = []
        unreadable: set[str] = set()
        for saltenv in saltenvs:
            paths = [*filter(selected, self._served(saltenv))]
            versions = self.source.versions(saltenv, paths)
            for path in paths:
                relative, version = path.removeprefix(prefix), versions.get(path)
                if version is None:
                    unreadable.add(relative)
                    if not _is_hidden(path):
                        self.errors.append(
                            f"{path} is listed in saltenv '{saltenv}' but cannot be read; if it "
                            "was just removed, run 'salt-run fileserver.clear_file_list_cache'"
                        )
                    continue
                # Like stock, report a file for each environment that would overwrite it.
                if relative in wanted:
                    same = wanted[relative].digest == version.digest
                else:
                    same = version.matches(files.read(os.path.join(folder, relative)))
                if not same:
                    changes.append(relative)
                wanted[relative] = version
        changed = set(changes)
        delivered = {
            name
            for name, version in wanted.items()
            if name not in unreadable
            and self._deliver(version, os.path.join(folder, name), name in changed)
        }
        self.synced += [f"{form}.{_module_name(name)}" for name in changes if name in delivered]
        if self._opts["clean_dynamic_modules"] is True:
            self._kept[form] = {*wanted, *self._protected(form, wanted, blacklist)}
        else:
            os.makedirs(folder, mode=0o700, exist_ok=True)  # as stock does: list_extmods shows it

    def _deliver(self, version: Version, target: str, changed: bool) -> bool:
        """Bring *target* up to date. False if it must not be reported as synced."""
        path = version.path
        # A broken saltutil.py would leave the minion with no way to sync.
        matters = (self._strict and not _is_hidden(path)) or (changed and _is_own(path))
        check = matters and path.endswith(".py")
        # A sync that did not wait may have delivered a broken file: it must not pass as live.
        if not changed and (not check or files.compiles(target)):
            return True
        present = files.read(target)
        current = version.matches(present)
        content = present if current else self.source.download(version)
        if content is None:
            self.errors.append(download_error(path, version.saltenv))
            return False
        error = files.syntax_error(content, path) if check else None
        if error:
            self.errors.append(error)
            return False
        if content != present:
            with self._mutex:
                if self._stopped:
                    raise SyncError("the call has ended")
                files.write(target, content)
        # Otherwise the file only looked changed, because the master's hash is wrong.
        return current or content != present

    def _protected(self, form: str, wanted: Container[str], blacklist: Any) -> Iterator[str]:
        """Name the files of ours that this sync leaves out but the master still serves."""

        def stays(relative: str) -> bool:
            left_out = relative not in wanted and _module_name(relative) not in blacklist
            return left_out and self.source.serves_anywhere(f"_{form}/{relative}")

        own = [name for name in files.listing(self._folder(form)) if _is_own(f"_{form}/{name}")]
        # A saltutil.py that is not updated needs its helpers, even those that its successor lacks.
        if "saltutil.py" in own and stays("saltutil.py"):
            return (name for name in own if _module_name(name) not in blacklist)
        return filter(stays, own)

    def _surplus(self, form: str) -> list[str]:
        present = files.listing(self._folder(form)) if form in self._kept else ()
        return [name for name in present if files.source_of(name) not in self._kept[form]]


def os_that_spares_own_files(opts: Any) -> Overlay:
    """Stand in for the ``os`` module, with a ``remove`` that passes over our synced files."""
    folder = os.path.join(os.path.normpath(opts["extension_modules"]), "")

    def remove(path: str) -> None:
        if not _is_own("_" + os.path.normpath(path).removeprefix(folder).replace(os.sep, "/")):
            os.remove(path)

    return Overlay(os, remove=remove)


def _environments(saltenv: Any) -> list[str]:
    if saltenv is None:
        return ["base"]
    listed = isinstance(saltenv, Iterable) and not isinstance(saltenv, str)
    names = [str(name) for name in saltenv] if listed else str(saltenv).split(",")
    # A trailing comma gives an empty name, and so do some master_tops.
    return [name for name in names if name] or names


def _names(opts: Any, form: str, option: str, given: Any) -> Any:
    """Return the module names that a whitelist or blacklist holds for *form*, if it has any."""
    rule = opts[option] if given is None else given
    if isinstance(given, str):
        return given.split(",")
    if isinstance(rule, Mapping):
        if option == "extmod_blacklist" and rule.get(form) is None:  # a key without entries
            return None
        if form in rule and not isinstance(rule[form], Iterable):
            raise _BadRule(f"{option}:{form} must be a list of module names")
        return rule.get(form)
    if rule:
        log.error("Ignoring %s, which must be a string or a dictionary", option)
    return None


def _module_name(relative: str) -> str:
    return os.path.splitext(relative)[0].replace("/", ".")


def _is_hidden(path: str) -> bool:
    """Tell an editor's lock link or a macOS resource file from a module."""
    return path.rpartition("/")[2].startswith(".")


def _is_own(path: str) -> bool:
    return any(fnmatch.fnmatchcase(path, pattern) for pattern in _OWN_FILES)
