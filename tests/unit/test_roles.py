"""A helper's prefix says what it may import, and whether it may touch Salt's private parts."""

import ast
import sys

import pytest

from _modules import saltutil
from tests.lab import REPO

HELPERS = sorted(REPO.glob("_modules/_saltutil_*.py"))
MAY_IMPORT = {
    "core": {"core"},
    "salt": {"core", "salt"},
    "sync": {"core", "salt", "sync"},
    "daemon": {"core", "salt", "daemon"},
    "job": {"core", "salt", "sync", "job"},
}
PRYING = {"currentframe", "f_back", "f_locals", "f_globals", "__globals__", "__code__", "pack"}


def role(name):
    return name.split("_")[2]


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from [node.module] if node.module else (alias.name for alias in node.names)


@pytest.mark.parametrize("path", HELPERS, ids=lambda path: path.stem)
def test_imports_follow_the_roles(path):
    ours = {name for name in imports(path) if name.startswith("_saltutil_")}
    assert set(map(role, ours)) <= MAY_IMPORT[role(path.stem)]
    if role(path.stem) == "core":
        others = set(imports(path)) - ours - {"salt.exceptions", "pythoncom"}
        assert {name.partition(".")[0] for name in others} <= sys.stdlib_module_names


def test_only_the_salt_role_touches_private_parts():
    def pries(node):
        if isinstance(node, ast.Name):
            return node.id in ("setattr", "vars")
        if not isinstance(node, ast.Attribute) or ast.unparse(node.value) in ("self", "os"):
            return False
        if node.attr in ("_asdict", "_fields", "_make", "_replace"):  # of a named tuple
            return False
        return node.attr in PRYING or (node.attr[0] == "_" and not node.attr.endswith("__"))

    paths = [path for path in HELPERS if role(path.stem) != "salt"]
    paths += REPO.glob("_states/*.py")
    assert [(p.name, ast.unparse(node)) for p in paths for node in nodes(p) if pries(node)] == []


def test_saltutil_py_names_every_helper():
    named = [
        f"{role}_{name}" for role, names in saltutil._HELPERS.items() for name in names.split()
    ]
    assert named == [path.stem.removeprefix("_saltutil_") for path in HELPERS]
