"""A helper's prefix says what it may import, and whether it may touch Salt's private parts."""

import ast
import sys

import pytest

from _modules import _saltutil_core_own as own
from _modules import saltutil
from _runners._rollout_delivery import SALTUTIL, STATES, is_own_module
from tests import stamp
from tests.lab import REPO, own_files
from tests.lab.fleet import runner_files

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
        others = (
            set(imports(path)) - ours - {"salt.exceptions", "salt.utils.hashutils", "pythoncom"}
        )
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


def test_saltutil_py_has_the_names_and_the_digest_of_its_helpers():
    assert stamp.MAIN.read_text() == stamp.stamped(), "run: python tests/stamp.py"


def test_saltutil_py_and_the_runner_agree_on_which_files_are_ours():
    shipped = sorted(str(path.relative_to(REPO)) for path in own_files())
    patterns = [each for main, helpers in saltutil._OWN_FILES.items() for each in (main, *helpers)]
    named = sorted(
        str(path.relative_to(REPO)) for each in patterns for path in REPO.glob(f"_{each}")
    )
    assert named == shipped == list(filter(own.is_own, shipped))
    assert saltutil._UNSYNCED_MARK == own.UNSYNCED_MARK
    assert [path for path in shipped if not own.is_helper(path)] == [SALTUTIL, STATES]
    paths = [*own_files(), *runner_files()]
    assert all(is_own_module(f"{path.parent.name[1:]}.{path.stem}") for path in paths)
