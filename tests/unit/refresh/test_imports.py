"""Which imported helpers are renewed, by what the disk and the process show."""

import importlib
import os
import shutil
import sys
import time
from unittest import mock

import pytest

from _modules import _saltutil_salt_imports as imports
from _modules import _saltutil_salt_origin as origin
from tests.lab import until

OLD = "V = str(1)\ndef f(): return 1\n"
NEW_VALUE = OLD.replace("str(1)", "str(22)")
NEW_FUNCTION = OLD.replace("return 1", "return 22")


class Process:
    def __init__(self, folder):
        self.utils = folder / "utils"
        self.utils.mkdir()
        self._opts = {
            "root_dir": "/",
            "extension_modules": str(folder),
            "utils_dirs": [str(self.utils)],
        }

    def load(self, name, before_us=True):
        importlib.invalidate_caches()
        module = importlib.import_module(name)
        if before_us:
            origin._IMPORT_TIMES.clear()
        return module

    def renews(self, module):
        assert imports.renew_imports(self._opts) is None
        return sys.modules[module.__name__] is not module


@pytest.fixture
def process(tmp_path, monkeypatch):
    process = Process(tmp_path)
    monkeypatch.syspath_prepend(process.utils)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    with mock.patch.dict(sys.modules):
        yield process


def let_age(path, seconds=0.15):
    until(lambda: time.time() > path.stat().st_ctime + seconds)


@pytest.mark.parametrize(
    ("text", "in_place", "keeps_bytecode"),
    [(NEW_VALUE, True, False), (NEW_VALUE, False, True), (NEW_FUNCTION, False, False)],
    ids=["overwritten by stock", "renamed over", "deleted and synced again"],
)
def test_a_file_that_was_replaced_before_our_first_look(process, text, in_place, keeps_bytecode):
    path = process.utils / "kit.py"
    path.write_text(OLD)
    kit = process.load("kit")
    let_age(path)
    if not in_place:
        path.unlink()
    path.write_text(text)
    if not keeps_bytecode:
        shutil.rmtree(process.utils / "__pycache__")
    assert process.renews(kit)


def test_a_file_that_came_after_the_start_and_has_lost_its_bytecode(process):
    (process.utils / "kit.py").write_text(OLD)
    kit = process.load("kit")
    shutil.rmtree(process.utils / "__pycache__")
    assert not process.renews(kit)


def test_a_file_that_was_replaced_before_its_import_and_has_a_time_in_the_future(process):
    path = process.utils / "kit.py"
    path.write_text(OLD)
    os.utime(path, (time.time() + 60,) * 2)
    let_age(path)
    kit = process.load("kit", before_us=False)
    assert not process.renews(kit)
    path.write_text(OLD)
    assert not process.renews(kit)
    path.write_text(NEW_VALUE)
    assert process.renews(kit)


def test_a_helper_that_has_looked_for_a_new_one_in_vain(process):
    path = process.utils / "kit.py"
    path.write_text("try:\n    import os, \\\n        extra\nexcept ImportError:\n    pass")
    kit = process.load("kit")
    let_age(path, 0.6)
    (process.utils / "extra.py").touch()
    assert process.renews(kit)


def test_only_a_file_that_names_a_changed_one_is_parsed(process):
    for name, text in {
        "kit": OLD,
        "user": "from kit import V",
        "other": "import os\nkit = 1",
    }.items():
        (process.utils / f"{name}.py").write_text(text)
    user, other = process.load("user"), process.load("other")
    assert not process.renews(user)
    (process.utils / "kit.py").write_text(NEW_VALUE)
    with mock.patch.object(imports, "_imported_by", wraps=imports._imported_by) as parse:
        assert process.renews(user)
    assert not process.renews(other)
    assert parse.call_args_list == [mock.call("from kit import V")]


def test_a_package_without_an_init_goes_by_its_parts(process):
    (process.utils / "kit").mkdir()
    path = process.utils / "kit/part.py"
    path.write_text(OLD)
    part = process.load("kit.part")
    assert not process.renews(part)
    shutil.rmtree(path.parent)
    imports.renew_imports(process._opts)
    assert not {"kit", "kit.part"} & sys.modules.keys()
