"""The files that a minion has reason to want, whatever the master's file list says.

The master caches that list, for 20 s by default. It serves a changed file at once, but does not
list a new one. A sync that went by the list alone would take half a push: the new ``app.py``, but
not the ``fresh.py`` that it calls. So a waiting sync asks by name for what ``expect`` names, what
changed code imports or calls, and what the rest of the job uses. That is only for a master which
gives it no fresh list: see ``server.py``.

Paths here are the file server's, such as ``_modules/fresh.py``.
"""

from __future__ import annotations

import functools
import importlib.machinery
import itertools
import os
import pathlib
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import salt.state

from .._saltutil_data import Opts
from .._saltutil_imports import read_imports
from .._saltutil_job import Job

# The module type behind each dunder through which code calls a function by its name.
_DUNDERS = {
    "__salt__": "modules",
    "__states__": "states",
    "__utils__": "utils",
    "__serializers__": "serializers",
    "__ret__": "returners",
    "__proxy__": "proxy",
}
_CALL = re.compile(rf"({'|'.join(_DUNDERS)})\s*(?:\[|\.get\()\s*f?[\"'](\w+\.\w*)")
_FUNCTION = re.compile(r"(?:__slot__:salt:)?([A-Za-z]\w*\.\w+)")
_VIRTUAL_NAME = re.compile(r"^__virtualname__\s*=\s*[\"'](\w+)[\"']", re.MULTILINE)


def wanted_paths(
    opts: Opts,
    listed: Collection[str],
    expected: Iterable[str],
    used: Iterable[str],
    changed: Mapping[str, bytes],
) -> list[str]:
    """Return the paths to ask for. A name that something provides already costs no request.

    *expected* has names like ``modules.fresh``, and *used* functions like ``modules.fresh.v``.
    *changed* has the new source of each file that the sync changes.
    """
    wanted = [name.replace(".", "/") for name in expected]
    called = set(used)
    # A push may have a thousand modules that ask these same questions, so each is answered once.
    is_installed = functools.cache(functools.partial(_is_installed, opts))
    synced_modules = functools.cache(functools.partial(_synced_modules, opts))
    for path, source in changed.items():
        text = source.decode(errors="replace")
        called.update(f"{_DUNDERS[dunder]}.{name}" for dunder, name in _CALL.findall(text))
        for name, level, _ in read_imports(source):
            if level or not is_installed(name.partition(".")[0]):
                wanted += _places(listed, path, name, level)
    for name in sorted(called):
        form, module, function = name.split(".")
        stem = f"{form}/{module}"
        if _is_listed(listed, stem):
            continue
        if not _is_provided(form, module, function, synced_modules(form).get(module, [])):
            wanted.append(stem)
    missing = [stem for stem in dict.fromkeys(wanted) if not _is_listed(listed, stem)]
    return [path for stem in missing for path in _spellings(stem)]


def functions_to_come(job: Job) -> set[str]:
    """Name the functions that the rest of the job uses, as in ``states.app.deployed``."""
    states = set()
    texts: list[object] = [*job.compound]
    for run in job.runs:
        for low in run.chunks:
            if salt.state._gen_tag(low) not in run.results:
                states.add(f"{low['state']}.{low['fun']}")
                texts += _functions_in(low)
    names: set[str] = set()
    for form, candidates in (("states", states), ("modules", texts)):
        matches = [_FUNCTION.match(str(each)) for each in candidates]
        names.update(f"{form}.{match[1]}" for match in matches if match)
    return names


def _functions_in(low: Mapping[str, Any]) -> Iterator[object]:
    """Yield what in a state may name an execution function."""
    if low["state"] == "module":
        functions: list[object] = [key for key in low if "." in str(key)]
        yield from functions or [low.get("name")]  # The old style has it under name.
    pending: list[object] = [low]
    for value in pending:
        if isinstance(value, str) and value.startswith("__slot__:"):
            yield value
        elif isinstance(value, Mapping):
            yield value.get("fun")  # As in onlyif and unless.
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def names_of(path: pathlib.Path) -> set[str]:
    """Return the names by which Salt's loader may offer a file or a package."""
    return {path.name.partition(".")[0], *_VIRTUAL_NAME.findall(_source_of(path))}


def _source_of(path: pathlib.Path) -> str:
    file = path / "__init__.py" if path.is_dir() else path
    return file.read_text(errors="replace") if file.suffix == ".py" and file.exists() else ""


def _spellings(stem: str) -> tuple[str, str]:
    return f"_{stem}.py", f"_{stem}/__init__.py"


def _is_listed(listed: Collection[str], stem: str) -> bool:
    return any(path in listed for path in _spellings(stem))


def _synced_modules(opts: Opts, form: str) -> dict[str, list[pathlib.Path]]:
    """Return the synced files of a module type, under each name that they may be offered by."""
    modules: dict[str, list[pathlib.Path]] = {}
    for path in pathlib.Path(opts["extension_modules"], form).glob("[!_.]*"):
        for name in names_of(path):
            modules.setdefault(name, []).append(path)
    return modules


def _is_provided(form: str, module: str, function: str, synced: list[pathlib.Path]) -> bool:
    """Tell whether the minion has a function. Loading modules would cost more than a request."""
    # Salt's own virtual modules have the name in that of their files, as aptpkg has pkg.
    similar = pathlib.Path(salt.__path__[0], form).glob(f"*{module}*")
    salts = (path for path in similar if module in names_of(path))
    # The module's name is not enough: Salt has hundreds that load only elsewhere, as "task" does.
    definition = re.compile(rf"^(def )?{function}_?\b", re.MULTILINE)
    return any(definition.search(_source_of(path)) for path in itertools.chain(synced, salts))


def _places(listed: Collection[str], path: str, name: str, level: int) -> Iterator[str]:
    """Yield where the file at *path* may find a module that it imports, without a suffix."""
    if not re.fullmatch(r"\w[\w.]*", name):  # The source does not name a module.
        return
    folders = path.split("/")[:-1]
    parts = name.split(".")
    if level:
        places = ["/".join(folders[: max(len(folders) - level + 1, 1)])]
    else:
        # While a module loads, its own folder is on the path, and so is _utils.
        both = [folders[0], "utils"]
        places = [each for each in both if _is_listed(listed, f"{each}/{parts[0]}")] or both
    for stem in places:
        for part in parts:
            stem = f"{stem}/{part}"
            yield stem
            if f"_{stem}.py" in listed:  # The rest are names in that file.
                break


def _is_installed(opts: Opts, name: str) -> bool:
    if name in sys.stdlib_module_names:
        return True
    synced = os.path.join(opts["extension_modules"], "")
    others = [folder for folder in sys.path if not folder.startswith(synced)]
    return importlib.machinery.PathFinder.find_spec(name, others) is not None
