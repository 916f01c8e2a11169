"""With damaged files or an unfamiliar Salt, stock behaviour remains and waiting fails."""

import functools
import os
import pathlib
import py_compile
import shutil

import pytest
import salt.fileclient
import salt.minion
import salt.modules.saltutil
import salt.utils.event
from salt.exceptions import CommandExecutionError

from tests.lab.daemons import write

HELPERS = ["_saltutil_call.py", "_saltutil_hook.py", "_saltutil_sync/master.py"]


@pytest.fixture
def functions(load, code, tmp_path, monkeypatch):
    monkeypatch.setattr(salt.utils.event.SaltEvent, "fire_event", lambda *args, **kwargs: True)
    (tmp_path / "states/_modules").mkdir(parents=True)
    (tmp_path / "states/_modules/fix.py").touch()
    return load(
        module_dirs=[str(code.parent)],
        file_roots={"base": [str(tmp_path / "states")]},
        extension_modules=str(tmp_path / "extmods"),
    )


def check(functions, advice):
    with pytest.raises(CommandExecutionError, match=advice):
        functions["saltutil.sync_modules"]("base", wait=True)
    assert functions["saltutil.refresh_pillar"]() is True
    assert functions["saltutil.sync_modules"]("base") == ["modules.fix"]


@pytest.mark.one_line(3007)
@pytest.mark.parametrize("name", HELPERS)
def test_a_missing_sibling(functions, code, name):
    (code / name).unlink()
    check(functions, "sync_modules wait=False")


def test_a_refresh_needs_nothing_of_the_sync(functions, code):
    shutil.rmtree(code / "_saltutil_sync")
    details = functions["saltutil.refresh_pillar"](wait=True, details=True, expect="G@id:unit")
    assert details["return"] is True
    check(functions, "_saltutil_sync/__init__.py is missing")


@pytest.mark.one_line(3007)
def test_a_sibling_with_damaged_bytecode(functions, code):
    cached = pathlib.Path(py_compile.compile(code / "_saltutil_sync/server.py"))
    cached.write_bytes(cached.read_bytes()[:30])
    assert functions["saltutil.sync_modules"]("base", wait=True, refresh=False) == ["modules.fix"]


@pytest.mark.one_line(3007)
def test_new_bytecode_of_saltutil_py_is_flushed(load, code, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    cached = pathlib.Path(py_compile.compile(code / "saltutil.py"))
    monkeypatch.setattr("time.time", lambda: cached.stat().st_mtime)
    assert "saltutil.pending" in load(module_dirs=[str(code.parent)])
    assert cached.stat().st_ino in flushed


def test_a_salt_without_the_hooked_methods(functions, monkeypatch):
    monkeypatch.delattr(salt.minion.Minion, "pillar_schedule_refresh")
    check(functions, "this Salt has no Minion.pillar_schedule_refresh")


def test_a_file_client_that_has_changed(functions, monkeypatch):
    file_list = salt.fileclient.RemoteClient.file_list
    monkeypatch.setattr(
        salt.fileclient.RemoteClient, "file_list", lambda self, saltenv: file_list(self, saltenv)
    )
    check(functions, "hit an unexpected TypeError.*pass wait=False")


def test_a_refresh_that_fires_nothing_is_no_success(functions, monkeypatch):
    silent = (lambda **kwargs: True).__code__
    monkeypatch.setattr(salt.modules.saltutil.refresh_grains, "__code__", silent)
    with pytest.raises(CommandExecutionError, match="assumes that stock saltutil fires"):
        functions["saltutil.refresh_grains"](wait=True)


def test_the_installed_salt_fits(functions):
    assert functions["saltutil.hook_status"]()["problems"] == []


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        ("salt.state.State.load_modules", "no State.load_modules"),
        ("salt.loader.lazy.LazyLoader._process_virtual", "no LazyLoader._process_virtual"),
        ("salt.utils.templates.render_jinja_tmpl", "no render_jinja_tmpl"),
    ],
)
def test_hook_status_names_what_has_changed(functions, monkeypatch, target, problem):
    status = functions["saltutil.hook_status"]
    monkeypatch.setattr(target, lambda *args: None)
    (found,) = status()["problems"]
    assert problem in found


@pytest.fixture
def synced(load, code, tmp_path, monkeypatch):
    """Builds a loader on a synced copy, which ``base`` serves and ``dev`` does not."""
    monkeypatch.setattr(salt.utils.event.SaltEvent, "fire_event", lambda *args, **kwargs: True)
    write(tmp_path / "dev/_modules/app.py", "")
    shutil.copytree(code, tmp_path / "extmods/modules")
    return functools.partial(
        load,
        module_dirs=[],
        file_roots={"base": [str(code.parent)], "dev": [str(tmp_path / "dev")]},
        cachedir=str(tmp_path / "cache"),
        extension_modules=str(tmp_path / "extmods"),
    )


def ours_in(folder):
    return sorted(
        str(path.relative_to(folder)) for path in folder.rglob("*.py") if path.stem != "app"
    )


def test_stocks_sync_from_another_environment_deletes_us_only_once_we_are_retired(
    synced, code, tmp_path, monkeypatch
):
    monkeypatch.delattr(salt.minion.Minion, "pillar_schedule_refresh")
    sync = synced()["saltutil.sync_modules"]
    assert sync("dev") == ["modules.app"]
    assert ours_in(tmp_path / "extmods/modules") == ours_in(code)
    shutil.rmtree(code)
    sync("dev")
    assert ours_in(tmp_path / "extmods/modules") == []


def test_with_the_option_stock_sync_a_whitelist_that_names_saltutil_upgrades_all(
    synced, code, tmp_path
):
    folder = tmp_path / "extmods/modules"
    config = {"saltutil": {"stock_sync": True}, "extmod_whitelist": {"modules": ["saltutil"]}}
    assert synced(**config)["saltutil.sync_modules"]("base") == []
    assert ours_in(folder) == ours_in(code)

    write(folder / "_saltutil_retired.py", "")
    write(code / "_saltutil_added.py", "")
    main = code / "saltutil.py"
    main.write_text(main.read_text().replace('_HELPERS = """', '_HELPERS = """added'))
    assert synced(**config)["saltutil.sync_modules"]("base") == ["modules.saltutil"]
    assert synced(**config)["saltutil.hook_status"]()["problems"] == []
    assert ours_in(folder) == ours_in(code)


def test_a_guarded_sync_takes_no_part_of_a_push_that_it_cannot_take_whole(synced, code, tmp_path):
    write(code / "app.py", "")
    write(code / "blocked.py", "")
    (tmp_path / "extmods/modules/blocked.py").mkdir()
    functions = synced(saltutil={"keep_last_good": True})
    with pytest.raises(CommandExecutionError, match="nothing was installed"):
        functions["saltutil.sync_modules"]("base")
    assert not (tmp_path / "extmods/modules/app.py").exists()
    assert "blocked.py is a folder" in functions["saltutil.hook_status"]()["refused"]["cause"]


@pytest.mark.parametrize("option", ["wait", "keep_last_good"])
def test_an_error_of_ours_fails_a_call_that_an_option_protects(synced, code, monkeypatch, option):
    write(code / "app.py", "PORT = undefined")
    monkeypatch.setattr(os, "fork", lambda: 1 / 0)
    sync = synced(saltutil={option: True})["saltutil.sync_modules"]
    with pytest.raises(CommandExecutionError, match="unexpected ZeroDivisionError"):
        sync("base")
    assert sync("base", wait=False) == ["modules.app"]


def test_a_sync_that_another_has_overtaken_plans_again(synced, code, monkeypatch):
    write(code / "app.py", "")
    first, second = (synced()["saltutil.sync_modules"] for _ in range(2))
    read_bytes = pathlib.Path.read_bytes

    def overtaken(path):
        if ".sync-" in str(path):
            monkeypatch.setattr(pathlib.Path, "read_bytes", read_bytes)
            assert second("base") == ["modules.app"]
        return read_bytes(path)

    monkeypatch.setattr(pathlib.Path, "read_bytes", overtaken)
    assert first("base", wait=True, refresh=False) == []
