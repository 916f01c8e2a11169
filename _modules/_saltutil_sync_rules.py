"""What a sync takes, and what it may delete. These decisions need no I/O."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from salt.exceptions import SaltException

from ._saltutil_core_data import Opts
from ._saltutil_core_files import SUFFIXES, module_name, source_of
from ._saltutil_core_own import is_own

log = logging.getLogger(__name__)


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
