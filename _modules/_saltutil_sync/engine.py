"""Sync custom modules with the result that stock Salt gives, but faster and without losses.

A sync first plans: it finds out what would change, and stages that. An unchanged module costs one
hash request. No live file changes before ``install``, and none is deleted after any error.

Salt's own sync writes over the live files, so it could only run on a copy of them. With a large
file in the tree, making that copy would take longer than all of a stock sync.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pathlib
import sys
import time
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from salt.exceptions import SaltException

from .. import _saltutil_compat as compat
from .._saltutil_data import Opts
from .._saltutil_errors import source_name, syntax_error
from .._saltutil_grains import drop_grains_cache
from .._saltutil_imports import SUFFIXES, form_of, last_written
from .files import (
    file_hash,
    listing,
    loaded_as,
    loaders_folder,
    module_name,
    module_names,
    source_of,
)
from .own import is_helper, is_own
from .server import Copy, FileServer, can_store, download_error
from .trial import NOT_FOR_MINIONS
from .workspace import Overtaken, Workspace, make_private_folder, remove_empty_folders

log = logging.getLogger(__name__)

# In seconds. An older file that is served by name alone is one that file_ignore_glob hides.
_LONGEST_LIST_CACHE = 3600


class Sync:
    """One sync into ``extension_modules``. Paths are relative to that, as in ``modules/app.py``.

    It asks for the server's paths in *wanted* even if they are not listed. With *check_syntax*, it
    leaves out the modules that do not compile. Any step may raise ``Overtaken``.
    """

    def __init__(
        self,
        opts: Opts,
        server: FileServer,
        workspace: Workspace,
        wanted: Collection[str] = (),
        check_syntax: bool = False,
    ) -> None:
        self.server = server
        self.workspace = workspace
        self.forms: list[str] = []  # The module types, such as "modules".
        self.saltenvs: set[str] = set()
        self.errors: list[str] = []
        self.unknown_saltenvs: set[str] = set()
        self.writes: dict[str, str] = {}  # For each file that changes, its staged copy.
        self.surplus: list[str] = []  # The files that are no longer served.
        self.may_delete = True  # The caller turns it off if the environments may be too few.
        self.served: set[str] = set()  # The server's paths, as far as they are known.
        self.synced: list[str] = []  # As stock reports them, such as "modules.app".
        self.removed: list[str] = []
        self._opts = opts
        self._wanted = wanted
        self._cleans = opts["clean_dynamic_modules"] is True
        self._check_syntax = check_syntax
        self._stopped = False
        self._begun_removals: list[str] | None = None
        self._backups: dict[str, str] = {}

    @property
    def removals(self) -> list[str]:
        """Return the files that ``install`` would delete, or has set out to."""
        if self._begun_removals is not None:  # An error since then has not undone them.
            return self._begun_removals
        if self.errors or not self.may_delete:
            return []
        return self.surplus

    @property
    def changed_modules(self) -> list[str]:
        """Name the modules whose code ``install`` would change or delete."""
        return module_names([*self.writes, *self.removals])

    @property
    def arriving(self) -> list[str]:
        """Name the modules that ``install`` would add or change."""
        return module_names([*self.writes])

    def plan(
        self,
        form: str,
        saltenv: object = None,
        extmod_whitelist: object = None,
        extmod_blacklist: object = None,
    ) -> list[str]:
        """Plan one module type, and name what would be synced. No live file is touched."""
        self.forms.append(form)
        self.saltenvs.update(environments(saltenv))
        earlier = len(self.synced)
        if self._stopped:
            return []
        try:
            self.workspace.begin(form)
            rules = read_rules(self._opts, form, extmod_whitelist, extmod_blacklist)
            self._plan(rules, environments(saltenv))
        except (SaltException, OSError) as exc:
            self._fail(form, exc)
            # One bad rule or folder spoils one module type. A dead master would stall them all.
            local = isinstance(exc, BadRule) or getattr(exc, "filename", None)
            self._stopped = not local
        return self.synced[earlier:]

    def new_sources(self) -> dict[str, bytes]:
        """Return the source of each Python file that ``install`` would add or change."""
        paths = [path for path in self.writes if path.endswith(".py")]
        return {path: pathlib.Path(self.writes[path]).read_bytes() for path in paths}

    def build_tree(self) -> str | None:
        """Return a folder with the code as it would be, or None if that is the live code."""
        if not self.changed_modules:
            return None
        return self.workspace.build_tree(self.writes, self.removals)

    def install(self) -> None:
        """Carry the plan out. What fails goes into ``errors``, and out of ``synced``."""
        removals = self._begun_removals = self.removals
        failures = self.workspace.install(self.forms, self.writes, removals)
        for path, error in failures.items():
            self._fail(form_of(path), error)
        undelivered = module_names([*failures])
        self.synced = [name for name in self.synced if name not in undelivered]
        gone = [path for path in removals if not self.workspace.has(path)]
        self.removed = module_names(gone)
        self._tidy_as_stock_does(touched=bool(self.synced or gone))

    def back_up(self) -> None:
        """Copy the files that ``install`` would change or delete, so that ``undo`` can follow."""
        for path in set(map(self.workspace.spelling, [*self.writes, *self.removals])):
            if os.path.isfile(self._live(path)) and source_of(path) == path:
                self._backups[path] = self.workspace.back_up(path)

    def undo(self) -> bool:
        """Put the files back as they were at ``back_up``, and tell whether that has worked."""
        # The file that could not be changed needs no putting back, and would refuse that too.
        changed = {
            path: backup
            for path, backup in self._backups.items()
            if self.workspace.live_digest(path, "sha256") != file_hash(backup, "sha256")
        }
        # A new module's bytecode has to go with it, or Salt's loader would go on loading that.
        identity = self.workspace.identity
        added = set(map(identity, self.writes)) - set(map(identity, self._backups))
        present = [f"{form}/{n}" for form in self.forms for n in listing(self._live(form))]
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
            if not self._cleans:
                make_private_folder(self._live(form))  # list_extmods shows it.
            elif self.may_delete and not self.errors:
                remove_empty_folders(self._live(form))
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
            for path, version in self.server.versions(saltenv, paths).items():
                name = path.removeprefix(f"_{form}/")
                try:
                    copy = self.server.fetch(version) if version else None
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
        if self._cleans:
            present = list(listing(self._live(form)))

            def is_served(path: str) -> bool:
                # An old tag serves retired helpers for ever, and this saltutil.py needs none.
                if is_helper(path) and "saltutil.py" in wanted:
                    return path in self.server.listing("base")
                return self.server.serves_anywhere(path)

            stale = deletable(rules, present, wanted, is_served)
            self.surplus += [f"{form}/{name}" for name in stale]

    def _selected(self, rules: Rules, saltenvs: list[str]) -> list[tuple[str, list[str]]]:
        """List each environment's files, but for those that this machine cannot hold."""
        listed = [(env, self._served(env)) for env in saltenvs]
        self.served.update(path for _, paths in listed for path in paths)
        likely = [*self._wanted, *self._recent_arrivals(rules.form)]
        unlisted = sorted({path for path in likely if rules.selects(path)} - self.served)
        served = []
        for env, paths in listed:
            by_name = self.server.serves_by_name(env, unlisted)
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
        for name in listing(self._live(form)):
            path = f"_{form}/{name}"
            if path in self.served or is_own(path) or not name.endswith(".py"):
                continue
            with contextlib.suppress(FileNotFoundError):  # Another sync has just removed it.
                if last_written(self._live(f"{form}/{name}")) > time.time() - _LONGEST_LIST_CACHE:
                    yield path

    def _served(self, saltenv: str) -> list[str]:
        """List an environment that the caller asked for, which therefore has to exist."""
        if saltenv not in self.unknown_saltenvs and not self.server.has_environment(saltenv):
            self.unknown_saltenvs.add(saltenv)
            self.errors.append(
                f"{source_name(self._opts)} does not serve saltenv '{saltenv}'; it has: "
                + ", ".join(self.server.environments())
            )
        return self.server.listing(saltenv)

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
            staged = self.workspace.stage(copy.path)
        except OSError as exc:
            if not os.path.exists(copy.path):  # Another sync is downloading it again.
                raise Overtaken from None
            self._fail(form, exc)
            return False
        # Any job may download into the file cache, at any time.
        if file_hash(staged, copy.hash_type) != copy.digest:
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
        return syntax_error(path, pathlib.Path(staged).read_bytes())

    def _live(self, path: str) -> str:
        return os.path.join(self.workspace.folder, path)

    def _fail(self, form: str, cause: object) -> None:
        self.errors.append(f"could not sync _{form} from {source_name(self._opts)}: {cause}")


def _warn_of_rivals(selected: list[tuple[str, list[str]]]) -> None:
    """Warn of a module that two of the synced environments have, where Salt's own sync does."""
    if compat.RELEASE < (3008, 7):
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
    Salt's sync from an environment that lacks them would delete them, and the next ``wait=True``
    would silently be stock's.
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
