"""Sync the master's own modules from base.

The stock runner only logs its errors, copies in place under workers that are compiling pillar,
and takes half a second for one changed file. This leaves the same modules on disk.
"""

from __future__ import annotations

import os
import pathlib
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import salt.utils.atomicfile
from salt.exceptions import SaltRunnerError

_SUFFIXES = (".py", ".pyx", ".so", ".zip")
# The module types whose stock sync function is not named after their folder.
_FOLDERS = {"proxymodules": "proxy", "eauth_tokens": "tokens"}


class Changes(NamedTuple):
    synced: Sequence[str] = ()
    removed: Sequence[str] = ()
    # Salt's loader reads a module anew for each compile, but Python imports a helper only once.
    imported: Sequence[str] = ()


def forms(stock_functions: Collection[str]) -> list[str]:
    """Name the module types that this Salt's master syncs."""
    prefix = "saltutil.sync_"
    kinds = {name.removeprefix(prefix) for name in stock_functions if name.startswith(prefix)}
    return sorted(_FOLDERS.get(kind, kind) for kind in kinds - {"all"})


def sync(opts: dict[str, Any], server: Any, forms: Iterable[str]) -> Changes:
    """Make the master's modules those of base. Nothing is touched unless every file is in order."""
    root = pathlib.Path(opts["extension_modules"])
    listing = server.file_list({"saltenv": "base", "prefix": "_"})
    stale: dict[str, bytes] = {}
    surplus: list[str] = []
    imports: set[str] = set()
    for form in forms:
        served = [path[1:] for path in listing if path.startswith(f"_{form}/")]
        wanted = [name for name in served if _is_module(name) and _is_allowed(opts, name)]
        files = (path for path in (root / form).rglob("*") if path.is_file())
        present = {str(path.relative_to(root)) for path in files}
        for name in wanted:
            content = _read(server, f"_{name}")
            imports.update(_imported_words(content))
            if name not in present or (root / name).read_bytes() != content:
                _check_syntax(f"_{name}", content)
                stale[name] = content
        if opts["clean_dynamic_modules"] is True:
            surplus += sorted(filter(_is_module, present.difference(wanted)))
    replaced = [_dotted(name) for name in stale if (root / name).exists()]
    helpers = [name for name in replaced if name.startswith("utils.")]
    try:
        for name, content in stale.items():
            _write(root, name, content)
        for name in surplus:
            _remove(root, name)
    except OSError as exc:
        raise SaltRunnerError(f"the master could not sync its own modules: {exc}") from exc
    imported = [name for name in helpers if name.split(".")[1] in imports]
    return Changes(list(map(_dotted, stale)), list(map(_dotted, surplus)), imported)


def _imported_words(source: bytes) -> list[str]:
    """List the first name after each ``from``, and each name in a plain ``import``."""
    text = source.decode(errors="replace")
    clauses = re.findall(r"^[ \t]*(?:from +(\w+)|import +(.+))", text, re.MULTILINE)
    return re.findall(r"(?<![\w.])\w+", " ".join(map("".join, clauses)))


def _is_module(name: str) -> bool:
    """Tell a module from other files, an editor's lock link among them."""
    return name.endswith(_SUFFIXES) and not os.path.basename(name).startswith(".")


def _dotted(name: str) -> str:
    return os.path.splitext(name)[0].replace("/", ".")


def _is_allowed(opts: dict[str, Any], name: str) -> bool:
    form, _, module = _dotted(name).partition(".")
    allowed = (opts["extmod_whitelist"] or {}).get(form)
    barred = (opts["extmod_blacklist"] or {}).get(form) or ()
    return module not in barred and (allowed is None or module in allowed)


def _read(server: Any, path: str) -> bytes:
    source = server.find_file(path, "base")["path"]
    if not source:
        raise SaltRunnerError(f"{path} is listed in saltenv 'base' but cannot be read")
    return pathlib.Path(source).read_bytes()


def _check_syntax(path: str, content: bytes) -> None:
    # An ext_pillar that does not load leaves no error, so its data would vanish from the fleet.
    if path.endswith(".py"):
        try:
            compile(content, path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as exc:
            raise SaltRunnerError(f"{path} has a syntax error: {exc}") from exc


def _write(root: pathlib.Path, name: str, content: bytes) -> None:
    path = root / name
    for folder in reversed(pathlib.Path(name).parents):
        (root / folder).mkdir(mode=0o700, parents=True, exist_ok=True)
    with salt.utils.atomicfile.atomic_open(str(path), "wb") as file:
        file.write(content)
    # Python trusts bytecode whose source has the same size and was written in the same second.
    for bytecode in path.parent.glob("__pycache__/*"):
        if bytecode.name.startswith(f"{path.stem}."):
            bytecode.unlink(missing_ok=True)


def _remove(root: pathlib.Path, name: str) -> None:
    """Delete a module, and the folders that it leaves empty, which would import as packages."""
    (root / name).unlink(missing_ok=True)
    for folder in list(pathlib.Path(name).parents)[:-1]:
        if set(os.listdir(root / folder)) <= {"__pycache__"}:
            shutil.rmtree(root / folder)
