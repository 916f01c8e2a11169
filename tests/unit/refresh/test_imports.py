"""Which imported helpers are renewed, by what the disk and the process show."""

import importlib
import os
import pathlib
import shutil
import site
import sys
import time
from unittest import mock

import pytest
import salt.utils.entrypoints

from _modules import _saltutil_imports as imports
from _modules._saltutil_sync import wanted
from tests.lab import until
from tests.lab.daemons import write

OLD = "V = str(1)\nPORT = 1\ndef f(): return 1\n"
NEW_VALUE = OLD.replace("str(1)", "str(22)")
NEW_CONSTANT = OLD.replace("PORT = 1", "PORT = 22")
NEW_FUNCTION = OLD.replace("return 1", "return 22")
ONCE = "import sys\nassert 'ran_once' not in sys.modules\nsys.modules['ran_once'] = sys\n"


def optional(statement):
    return f"try:\n    {statement}\nexcept ImportError:\n    pass\n"


class Process:
    def __init__(self, folder):
        self.utils = folder / "extmods/utils"
        self.libraries = folder / "site-packages"
        self.opts = {
            "root_dir": "/",
            "extension_modules": str(self.utils.parent),
            "utils_dirs": [str(self.utils)],
        }

    def load(self, name, text):
        write(self.utils / f"{name.replace('.', '/')}.py", text)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    def look(self):
        return imports.renew_imports(self.opts)

    def renews(self, module):
        assert self.look() is None
        return sys.modules[module.__name__] is not module

    def install(self, path, text=""):
        let_age(self.libraries)
        write(self.libraries / path, text)
        os.utime(self.libraries, (1e9, 1e9))  # So Python goes on trusting its listing.


@pytest.fixture
def process(tmp_path, monkeypatch):
    process = Process(tmp_path)
    for folder in (process.utils, process.libraries):
        folder.mkdir(parents=True)
        os.utime(folder, (1e9, 1e9))
        monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(process.libraries)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    with mock.patch.dict(sys.modules):
        yield process


def let_age(path):
    until(lambda: time.time() > imports.last_written(str(path)))


def replace_as_our_sync_does(path, text):
    write(path, text)
    os.utime(path, (time.time() + 1,) * 2)


def test_a_file_from_before_the_start_stays_until_it_changes(process, monkeypatch):
    kit = process.load("kit", OLD)
    monkeypatch.setattr(imports, "_PYTHON_STARTED", time.time() + 1)
    assert not process.renews(kit)
    (process.utils / "kit.py").write_text(NEW_VALUE)
    assert process.renews(kit)


def test_a_file_that_came_after_the_start_is_imported_anew_once(process):
    kit = process.load("kit", OLD)
    (process.utils / "kit.py").write_text(NEW_VALUE)
    assert process.renews(kit)
    assert sys.modules["kit"].V == "22"
    assert not process.renews(sys.modules["kit"])


def test_a_file_that_was_deleted_before_the_first_look(process):
    process.load("kit", OLD)
    (process.utils / "kit.py").unlink()
    assert process.look() is None and "kit" not in sys.modules


@pytest.mark.parametrize("has_looked", [False, True])
def test_a_new_helper_that_runs_only_once_is_no_fault(process, has_looked):
    if has_looked:
        process.look()
    kit = process.load("kit", ONCE + OLD)
    process.load("user", "import kit")
    assert not process.renews(kit)


@pytest.mark.parametrize(
    ("text", "replace", "has_looked"),
    [
        (NEW_FUNCTION, write, False),
        (OLD + "def added(): pass", write, False),
        (NEW_CONSTANT, write, False),
        (NEW_VALUE, replace_as_our_sync_does, False),
        (NEW_VALUE, write, True),
    ],
    ids=["a function", "one more function", "a constant", "by our sync", "after a look"],
)
def test_a_changed_helper_that_runs_only_once_is_named(process, text, replace, has_looked):
    kit = process.load("kit", ONCE + OLD)
    process.load("user", "import kit")
    if has_looked:
        process.look()
    replace(process.utils / "kit.py", ONCE + text)
    for _ in range(2):
        assert "the old _utils/kit stays in use" in process.look()
    assert sys.modules["kit"] is kit


def test_a_helper_that_runs_only_once_and_holds_a_changed_one_is_named(process):
    process.load("deep", OLD)
    process.load("kit", ONCE + "from deep import f")
    process.load("user", "import kit")
    write(process.utils / "deep.py", NEW_FUNCTION)
    assert "the old _utils/kit stays in use" in process.look()


def test_a_helper_that_has_looked_for_a_new_one_in_vain(process):
    process.load("kit", optional("import os, \\\n        extra"))
    process.look()
    kit = sys.modules["kit"]
    (process.utils / "extra.py").touch()
    assert process.renews(kit)


@pytest.mark.parametrize(
    ("text", "installed"),
    [
        (optional("import acme"), {"acme.py": ""}),
        (optional("from acme.api import V"), {"acme/api.py": "V = 1"}),
        (optional("from cloud import storage"), {"cloud/storage.py": ""}),
        (optional("import needy"), {"acme.py": ""}),
        (optional("import acme"), {"acme.pth": "../source", "../source/acme.py": ""}),
        (optional("__import__('ac' + 'me')"), {"acme.py": ""}),
        ("import importlib.util\nHAS = importlib.util.find_spec('acme')", {"acme.py": ""}),
        ("import contextlib\nwith contextlib.suppress(ImportError): import acme", {"acme.py": ""}),
    ],
    ids=["try", "from", "namespace", "dependency", "editable", "computed", "find_spec", "with"],
)
def test_a_library_renews_only_the_helpers_that_did_without_it(process, text, installed):
    process.install("cloud/core.py")
    process.install("needy.py", "import acme")
    process.install("unused.py")
    other = optional("import absent") + optional("from cloud import core")
    other += optional("from urllib import quote") + "def later(): import unused"
    names = {"kit": text, "user": "import kit", "other": other}
    for name, code in names.items():
        process.load(name, code)
    process.look()
    before = {name: sys.modules[name] for name in names}
    for path, code in installed.items():
        process.install(path, code)
    assert [name for name in names if process.renews(before[name])] == ["kit", "user"]
    assert not process.renews(sys.modules["kit"])


def test_a_library_that_somebody_else_has_imported_first(process):
    process.load("kit", optional("import acme"))
    process.look()
    kit = sys.modules["kit"]
    process.install("acme.py")
    process.load("other", "import acme")
    assert process.renews(kit)


def test_salt_sees_an_extension_that_is_installed_just_after_it_has_looked(process):
    def extensions():
        return [each.name for each in salt.utils.entrypoints.iter_entry_points("salt.loader")]

    assert "acme" not in extensions()
    process.install("acme-1.dist-info/METADATA", "Name: acme\nVersion: 1")
    process.install("acme-1.dist-info/entry_points.txt", "[salt.loader]\nacme = acme")
    process.look()
    assert "acme" in extensions()


def test_an_unchanged_look_reads_no_file(process):
    process.load("kit", optional("import acme"))
    process.look()
    with mock.patch.object(pathlib.Path, "read_bytes") as read:
        process.look()
    read.assert_not_called()


def test_without_proc_a_replaced_extension_still_needs_a_restart(process):
    native = process.load("native", "")
    path = write(process.utils / "native.so", "one")
    native.__file__ = str(path)
    with mock.patch.object(pathlib.Path, "read_bytes", side_effect=FileNotFoundError):
        assert imports.restart_needed(process.opts) is None
        replace_as_our_sync_does(path, "two")
        assert "cannot replace _utils/native.so" in imports.restart_needed(process.opts)


def test_a_name_means_the_file_in_utils_and_not_the_module(process):
    files = {
        "utils/deep.py": "",
        "utils/vault.py": "",
        "modules/vault.py": "import deep",
        "modules/app.py": "import vault",
    }
    folder = process.utils.parent
    for path, text in files.items():
        write(folder / path, text)
    found = imports.with_importers(str(folder), ["utils/deep"], files)
    assert found == {"utils/deep", "modules/vault"}


def test_modules_that_call_each_other_by_virtual_names_are_not_read_for_each_call(process):
    changed = {}
    for number in range(50):
        text = f"__virtualname__ = 'v{number}'\ndef f(): __salt__['v{(number + 1) % 50}.f']()"
        changed[f"_modules/m{number}.py"] = text.encode()
        write(process.utils.parent / f"modules/m{number}.py", text)
    with mock.patch.object(wanted, "_source_of", wraps=wanted._source_of) as read:
        assert wanted.wanted_paths(process.opts, set(changed), [], [], changed) == []
    assert read.call_count < 3 * 50


def test_only_a_file_that_names_a_changed_one_is_parsed(process):
    for name, text in {"kit": OLD, "user": "from kit import V", "other": "import os"}.items():
        process.load(name, text)
    process.look()
    user, other = sys.modules["user"], sys.modules["other"]
    (process.utils / "kit.py").write_text(NEW_VALUE)
    with mock.patch.object(imports, "read_imports", wraps=imports.read_imports) as parse:
        assert process.renews(user)
    assert not process.renews(other)
    assert {call.args for call in parse.call_args_list} == {(b"from kit import V",)}


def test_a_package_without_an_init_goes_by_its_parts(process):
    process.load("kit.part", OLD)
    process.look()
    assert not process.renews(sys.modules["kit.part"])
    shutil.rmtree(process.utils / "kit")
    process.look()
    assert not {"kit", "kit.part"} & sys.modules.keys()
