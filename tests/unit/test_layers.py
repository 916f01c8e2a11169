"""The refresh layer is complete by itself, and all layers agree on which files are ours."""

import importlib
import sys

from _modules import saltutil
from _modules._saltutil_sync import own
from tests import stamp
from tests.lab import REPO, own_files


def test_each_helper_can_be_the_first_that_is_imported(monkeypatch):
    """A child process that is not forked begins with any of them, so none may be in a cycle."""
    for path in saltutil._helper_files():
        with monkeypatch.context() as patch:
            package = type(sys)("first")
            package.__path__ = [str(REPO / "_modules")]
            patch.setitem(sys.modules, "first", package)
            try:
                module = importlib.import_module(f"first.{path[:-3].replace('/', '.')}")
            finally:
                for name in [name for name in sys.modules if name.startswith("first.")]:
                    del sys.modules[name]
        assert module.__doc__


def test_saltutil_py_has_the_names_and_the_digest_of_its_helpers():
    assert stamp.MAIN.read_text() == stamp.stamped(), "run: python tests/stamp.py"


def test_saltutil_py_and_the_sync_agree_on_which_files_are_ours():
    shipped = {str(path.relative_to(REPO)) for path in own_files()}
    helpers = {f"_modules/{path}" for path in saltutil._helper_files()}
    assert set(filter(own.is_helper, shipped)) == helpers
    assert all(map(own.is_own, shipped))
    assert saltutil._UNSYNCED_MARK == own.UNSYNCED_MARK
