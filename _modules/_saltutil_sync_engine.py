"""Sync custom modules with the result that stock Salt gives, but faster and without losses.

A sync first plans: it finds out what would change, and stages that. An unchanged module costs one
hash request. No live file changes before ``install``, and none is deleted after any error.
"""

from __future__ import annotations

import contextlib
import fnmatch
import logging
import os
import pathlib
import re
import sys
import time
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import salt.utils.extmods
from salt.exceptions import SaltException

from . import _saltutil_sync_install as files
from ._saltutil_core_changes import SUFFIXES
from ._saltutil_core_faults import syntax_error
from ._saltutil_core_protocol import Opts
from ._saltutil_core_timebox import Deadline
from ._saltutil_salt_code import NOT_FOR_MINIONS
from ._saltutil_salt_contract import RELEASE
from ._saltutil_salt_grains import drop_grains_cache
from ._saltutil_salt_loader import Overlay, with_globals
from ._saltutil_salt_master import download_error, source_name
from ._saltutil_salt_origin import last_written
from ._saltutil_sync_install import Overtaken, Workspace, source_of
from ._saltutil_sync_source import Copy, Source, can_store

log = logging.getLogger(__name__)

# In seconds. An older file that is served by name alone is one that file_ignore_glob hides.
_LONGEST_LIST_CACHE = 3600
_OWN_FILES = ("_modules/saltutil.py", "_modules/_saltutil_*.py", "_states/saltutil_refresh.py")


class Sync:
    """One sync into ``extension_modules``. Paths are relative to that, as in ``modules/app.py``.

    With a *deadline*, it waits that long for other syncs, and sees a change that has kept a file's
    time. With *check_syntax*, it leaves out the modules that do not compile. Any step may raise
    ``Overtaken``.
    """

    def __init__(self, opts: Opts, deadline: Deadline | None, check_syntax: bool = False) -> None:
        self.source = Source(opts, trusts_hashes=deadline is None)
        self.workspace = Workspace(opts["extension_modules"], deadline)
        self.forms: list[str] = []  # The module types, such as "modules".
        self.saltenvs: set[str] = set()
        self.errors: list[str] = []
        self.unknown_saltenvs: set[str] = set()
        self.writes: dict[str, str] = {}  # For each file that changes, its staged copy.
        self.surplus: list[str] = []  # The files that are no longer served.
        self.may_delete = True  # The caller turns it off if the environments may be too few.
        self.wanted: Collection[
            str
        ] = ()  # The server's paths to ask for, if it does not list them.
        self.served: set[str] = set()  # The server's paths, as far as they are known.
        self.synced: list[str] = []  # As stock reports them, such as "modules.app".
        self.removed: list[str] = []
        self._opts = opts
        self._check_syntax = check_syntax
        self._stopped = False
        self._backups: dict[str, str] = {}

    @property
    def removals(self) -> list[str]:
        """Return the files that ``install`` would delete."""
        if self.errors or not self.may_delete:
            return []
        return self.surplus

    @property
    def changed_modules(self) -> list[str]:
        """Name the modules whose code ``install`` would change or delete."""
        return _module_names([*self.writes, *self.removals])

    def pushed(self, held: Collection[str], own_form: str) -> list[str]:
        """Name the modules that a push adds or changes, on a machine that *held* these paths.

        A first sync has nothing to lose, and its files are no push: they may be years old.
        """
        arriving = self._arriving()
        if has_had_a_whole_sync(held, own_form):
            return arriving
        held_forms = set(map(files.form_of, held))
        pushed = [name for name in arriving if name.partition(".")[0] in held_forms]
        if "modules/saltutil.py" not in held:
            return pushed
        # The stock sync that has brought saltutil-wait from base has left the other environments.
        in_base = [path.removeprefix("_") for path in self.source.listed_so_far("base")]
        known = _module_names([*held, *in_base])
        return [name for name in pushed if name in known]

    def _arriving(self) -> list[str]:
        return _module_names([*self.writes])

    def sync_form(
        self,
        opts: Opts,
        form: str,
        saltenv: object = None,
        extmod_whitelist: object = None,
        extmod_blacklist: object = None,
    ) -> tuple[list[str], bool]:
        """Plan one module type, in place of ``salt.utils.extmods.sync``. No file is touched."""
        self.forms.append(form)
        self.saltenvs.update(environments(saltenv))
        earlier = len(self.synced)
        if self._stopped:
            return [], False
        try:
            self.workspace.begin(form)
            rules = read_rules(opts, form, extmod_whitelist, extmod_blacklist)
            self._plan(rules, environments(saltenv))
        except (SaltException, OSError) as exc:
            self._fail(form, exc)
            # One bad rule or folder spoils one module type. A dead master would stall them all.
            local = isinstance(exc, BadRule) or getattr(exc, "filename", None)
            self._stopped = not local
        return self.synced[earlier:], False

    def build_tree(self) -> str | None:
        """Return a folder with the code as it would be, or None if that is the live code."""
        if not self.changed_modules:
            return None
        return self.workspace.build_tree(self.writes, self.removals)

    def install(self) -> None:
        """Carry the plan out. What fails goes into ``errors``, and out of ``synced``."""
        if not self.forms:
            return
        removals = self.removals
        failures = self.workspace.install(self.forms, self.writes, removals)
        for path, error in failures.items():
            self._fail(files.form_of(path), error)
        undelivered = _module_names([*failures])
        self.synced = [name for name in self.synced if name not in undelivered]
        gone = [path for path in removals if not self.workspace.has(path)]
        self.removed = _module_names(gone)
        self._tidy_as_stock_does(touched=bool(self.synced or gone))

    def back_up(self) -> None:
        """Copy the files that ``install`` would change or delete, so that ``undo`` can follow."""
        for path in set(map(self.workspace.spelling, [*self.writes, *self.removals])):
            if os.path.isfile(self._live(path)) and source_of(path) == path:
                self._backups[path] = self.workspace.stage(files.form_of(path), self._live(path))

    def undo(self) -> bool:
        """Put the files back as they were at ``back_up``, and tell whether that has worked."""
        # The file that could not be changed needs no putting back, and would refuse that too.
        changed = {
            path: backup
            for path, backup in self._backups.items()
            if self.workspace.live_digest(path, "sha256") != files.digest(backup, "sha256")
        }
        identity = self.workspace.identity
        added = set(map(identity, self.writes)) - set(map(identity, self._backups))
        present = [f"{form}/{n}" for form in self.forms for n in files.listing(self._live(form))]
        with_bytecode = [path for path in present if identity(source_of(path)) in added]
        try:
            failures = self.workspace.install(self.forms, changed, with_bytecode)
        except Overtaken:
            return False
        self._tidy_as_stock_does(touched=True)
        self.errors += [f"could not put {path} back: {exc}" for path, exc in failures.items()]
        return not failures

    def _tidy_as_stock_does(self, touched: bool) -> None:
        for form in self.forms:
            if self._opts["clean_dynamic_modules"] is not True:
                files.make_private_folder(self._live(form))  # list_extmods shows it.
            elif self.may_delete and not self.errors:
                files.remove_empty_folders(self._live(form))
        if touched:  # The daemon looks for this file.
            pathlib.Path(self._opts["cachedir"], "module_refresh").touch()
        if "grains" in self.forms:
            drop_grains_cache(self._opts)

    def _plan(self, rules: Rules, saltenvs: list[str]) -> None:
        form = rules.form
        wanted: dict[str, Copy] = {}
        changes: list[str] = []
        failed: set[str] = set()
        selected = self._selected(rules, saltenvs)
        _warn_of_rivals(selected)
        for saltenv, paths in selected:
            for path, version in self.source.versions(saltenv, paths).items():
                name = path.removeprefix(f"_{form}/")
                try:
                    copy = self.source.fetch(version) if version else None
                    if copy is None:
                        failed.add(name)
                        self.errors.append(download_error(path, saltenv))
                        continue
                    # Like stock, report a file for each environment that would overwrite it.
                    if self._digest_so_far(form, name, wanted, copy) != copy.digest:
                        changes.append(name)
                    wanted[name] = copy
                except OSError as exc:
                    if exc.filename is None:  # It is the connection that has failed.
                        raise
                    failed.add(name)
                    self._fail(form, exc)
        for name in sorted(set(changes) - failed):
            if not self._stage(form, name, wanted[name]):
                failed.add(name)
        self.synced += [f"{form}.{module_name(n)}" for n in changes if n not in failed]
        if self._opts["clean_dynamic_modules"] is True:
            present = list(files.listing(self._live(form)))
            stale = deletable(rules, present, wanted, self.source.serves_anywhere)
            self.surplus += [f"{form}/{name}" for name in stale]

    def _selected(self, rules: Rules, saltenvs: list[str]) -> list[tuple[str, list[str]]]:
        """List each environment's files, but for those that this machine cannot hold."""
        listed = [(env, self._served(env)) for env in saltenvs]
        self.served.update(path for _, paths in listed for path in paths)
        likely = [*self.wanted, *self._recent_arrivals(rules.form)]
        unlisted = sorted({path for path in likely if rules.selects(path)} - self.served)
        served = []
        for env, paths in listed:
            by_name = self.source.serves_by_name(env, unlisted)
            self.served.update(by_name)
            served.append((env, [*filter(rules.selects, paths), *by_name]))
        everything = [path for _, paths in served for path in paths]
        losers = twins(everything, self.workspace.identity)
        for path, winner in losers.items():
            log.warning("Leaving out %s: on this file system, %s has its place", path, winner)
        unstorable = sorted({path for path in everything if not can_store(path)})
        for path in unstorable:
            self._fail(
                rules.form,
                f"this machine's locale ({sys.getfilesystemencoding()}) cannot spell the name "
                f"{path!a}. Rename the file, or start Salt with a UTF-8 locale",
            )
        left_out = {*losers, *unstorable}
        return [(env, [path for path in paths if path not in left_out]) for env, paths in served]

    def _recent_arrivals(self, form: str) -> Iterator[str]:
        """Yield the unlisted files that an earlier sync may have asked for by name.

        For as long as the master's old list lasts, they would otherwise look retired.
        """
        for name in files.listing(self._live(form)):
            path = f"_{form}/{name}"
            if path in self.served or is_own(path) or not name.endswith(".py"):
                continue
            with contextlib.suppress(FileNotFoundError):  # Another sync has just removed it.
                if last_written(self._live(f"{form}/{name}")) > time.time() - _LONGEST_LIST_CACHE:
                    yield path

    def _served(self, saltenv: str) -> list[str]:
        """List an environment that the caller asked for, which therefore has to exist."""
        if saltenv not in self.unknown_saltenvs and not self.source.has_environment(saltenv):
            self.unknown_saltenvs.add(saltenv)
            self.errors.append(
                f"{source_name(self._opts)} does not serve saltenv '{saltenv}'; it has: "
                + ", ".join(self.source.environments())
            )
        return self.source.listing(saltenv)

    def _digest_so_far(
        self, form: str, name: str, wanted: dict[str, Copy], copy: Copy
    ) -> str | None:
        if name in wanted:
            return wanted[name].digest
        return self.workspace.live_digest(f"{form}/{name}", copy.hash_type)

    def _stage(self, form: str, name: str, copy: Copy) -> bool:
        """Stage one file, if it changes. False if it is refused, and the minion keeps its own."""
        path = f"{form}/{name}"
        if self.workspace.live_digest(path, copy.hash_type) == copy.digest:
            return True  # A later environment has put back what an earlier one changed.
        if os.path.isdir(self._live(path)):
            self._fail(form, f"{self._live(path)} is a folder")
            return False
        try:
            staged = self.workspace.stage(form, copy.path)
        except OSError as exc:
            if not os.path.exists(copy.path):  # Another sync is downloading it again.
                raise Overtaken from None
            self._fail(form, exc)
            return False
        # Any job may download into the file cache, at any time.
        if files.digest(staged, copy.hash_type) != copy.digest:
            raise Overtaken
        error = self._syntax_error(form, name, staged)
        if error:
            self.errors.append(error)
            return False
        self.writes[path] = staged
        return True

    def _syntax_error(self, form: str, name: str, staged: str) -> str | None:
        path = f"_{form}/{name}"
        module = loaded_as(loaders_folder(f"{form}/{name}")[1])
        disabled = self._opts.get(f"disable_{form}") or ()
        in_use = module is not None and module not in disabled and form not in NOT_FOR_MINIONS
        # A broken saltutil.py would leave the minion with no way to sync.
        checked = is_own(path) or (self._check_syntax and in_use)
        if not checked or not name.endswith(".py"):
            return None
        return syntax_error(path, staged)

    def _live(self, path: str) -> str:
        return os.path.join(self.workspace.folder, path)

    def _fail(self, form: str, cause: object) -> None:
        self.errors.append(f"could not sync _{form} from {source_name(self._opts)}: {cause}")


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
        def may_remove(path: str) -> bool:
            if is_own(path) and self._stays(opts, form, path, extmod_blacklist):
                return False
            self.removed += _module_names([path.removeprefix("_")])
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

    def _arriving(self) -> list[str]:
        return self.synced

    def _stays(self, opts: Opts, form: str, path: str, blacklist: object) -> bool:
        """Tell whether a file of ours is still in use, although this sync did not get it."""
        rules = read_rules(opts, form, None, blacklist)
        if module_name(path.partition("/")[2]) in rules.blacklist:
            return False
        # The helpers stay for as long as saltutil.py does.
        anchor = "_modules/saltutil.py" if form == "modules" else path
        return self.source.serves_anywhere(anchor)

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


def _warn_of_rivals(selected: list[tuple[str, list[str]]]) -> None:
    """Warn of a module that two of the synced environments have, where Salt's own sync does."""
    if RELEASE < (3008, 7):
        return
    first_in: dict[str, str] = {}
    for saltenv, paths in selected:
        for path in paths:
            rival = first_in.setdefault(path, saltenv)
            if rival != saltenv:
                log.warning(
                    "%s is in more than one of the saltenvs that are synced. That of saltenv '%s' "
                    "takes the place of that of '%s'",
                    path,
                    saltenv,
                    rival,
                )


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


def _module_names(paths: list[str]) -> list[str]:
    """Turn ``modules/app.py`` into ``modules.app``. Bytecode and data files have no such name."""
    return sorted({module_name(path) for path in paths if path.endswith(SUFFIXES)})


# What a sync takes, and what it may delete. These decisions need no I/O.


class BadRule(SaltException):  # type: ignore[misc]
    """A whitelist or blacklist entry is not a list."""


class Rules(NamedTuple):
    """The whitelist and the blacklist of one module type."""

    form: str
    whitelist: Container[str] | None
    blacklist: Container[str]

    def selects(self, path: str) -> bool:
        """Tell whether the sync takes a file, given its path on the file server."""
        relative = path.removeprefix(f"_{self.form}/")
        if relative == path or not path.endswith(SUFFIXES):
            return False
        name = module_name(relative)
        if name in self.blacklist:
            return False
        if self.whitelist is None or name in self.whitelist:
            return True
        # Naming saltutil is enough: the names of its helpers change from release to release.
        return self.form == "modules" and is_own(path) and "saltutil" in self.whitelist


def read_rules(opts: Opts, form: str, whitelist: object, blacklist: object) -> Rules:
    """Take each list from the call if it gives one, and else from the configuration."""
    return Rules(
        form,
        _names(opts, form, "extmod_whitelist", whitelist),
        _names(opts, form, "extmod_blacklist", blacklist) or (),
    )


def environments(saltenv: object) -> list[str]:
    if saltenv is None:
        return ["base"]
    if isinstance(saltenv, Iterable) and not isinstance(saltenv, str):
        names = [str(name) for name in saltenv]
    else:
        names = str(saltenv).split(",")
    # A trailing comma gives an empty name, and so do some master_tops.
    return [name for name in names if name] or names


def deletable(
    rules: Rules, present: Collection[str], wanted: Container[str], served: Callable[[str], bool]
) -> list[str]:
    """Choose, among the files that are *present*, those that may be deleted.

    Our own files stay for as long as any environment serves them and no blacklist names them.
    """
    prefix = f"_{rules.form}/"

    def spared(name: str) -> bool:
        if not is_own(prefix + name) or module_name(name) in rules.blacklist:
            return False
        # A saltutil.py that is not updated needs its helpers, even those that its successor lacks.
        not_updated = "saltutil.py" in present and "saltutil.py" not in wanted
        if name != "saltutil.py" and not_updated and spared("saltutil.py"):
            return True
        return served(prefix + name)

    sources = {source_of(name) for name in present}
    kept = {name for name in sources if name in wanted or spared(name)}
    return [name for name in present if source_of(name) not in kept]


def twins(paths: Collection[str], identity: Callable[[str], str]) -> dict[str, str]:
    """Of the files or folders whose names have one *identity*, the last wins.

    Return, for each path that loses by that, the winner.
    """

    def steps(path: str) -> Iterator[tuple[str, str]]:
        """Yield the place that each part of *path* takes, and the path up to there."""
        parent = ""
        for part in path.split("/"):
            yield parent + identity(part), parent + part
            parent += f"{part}/"

    winners = dict(step for path in paths for step in steps(path))
    losers: dict[str, str] = {}
    for path in paths:
        for place, spelling in steps(path):
            if winners[place] != spelling:
                losers.setdefault(path, winners[place])
    return losers


def has_had_a_whole_sync(held: Collection[str], own_form: str) -> bool:
    """Tell that from the *held* paths.

    Until then, a machine has at most the module type that brings saltutil-wait, which is
    *own_form*, and the grains that some minions fetch as they start.
    """
    return any(path.partition("/")[0] not in (own_form, "grains") for path in held)


def loaders_folder(path: str) -> tuple[str, str]:
    """Split a synced path into the folder that one of Salt's loaders reads, and the rest."""
    found = re.fullmatch(r"(resources/(?:[^/]+/)?(?:modules|states)|[^/]+)/(.*)", path, re.DOTALL)
    assert found is not None
    return found[1], found[2]


def loaded_as(relative: str) -> str | None:
    """Name the module that Salt's loader makes of a file. Helpers and package data are none."""
    first, *rest = relative.split("/")
    if first.startswith(("_", ".")) or not relative.endswith(SUFFIXES):
        return None
    if not rest and relative.endswith(".so"):
        return first.partition(".")[0]
    if not rest:
        return module_name(first)
    if len(rest) == 1 and module_name(rest[0]) == "__init__":
        return first
    return None


def module_name(relative: str) -> str:
    return os.path.splitext(relative)[0].replace("/", ".")


def is_own(path: str) -> bool:
    return any(fnmatch.fnmatchcase(path, pattern) for pattern in _OWN_FILES)


def _names(opts: Opts, form: str, option: str, given: object) -> Container[str] | None:
    rule = opts[option] if given is None else given
    if isinstance(given, str):
        return given.split(",")
    if isinstance(rule, Mapping):
        if option == "extmod_blacklist" and rule.get(form) is None:  # The key has no entries.
            return None
        if form in rule and not isinstance(rule[form], Iterable):
            raise BadRule(f"{option}:{form} must be a list of module names")
        return rule.get(form)
    if rule:
        log.error("Ignoring %s, which must be a string or a dictionary", option)
    return None
