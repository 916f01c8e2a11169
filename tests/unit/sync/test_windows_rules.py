"""Rules of Windows that Wine does not keep, played by mocks."""

import contextlib
import importlib.util
import os
import shutil
import stat
import sys
from unittest import mock

import pytest

from _modules import _saltutil_bus as bus
from _modules import _saltutil_wait as link
from _modules._saltutil_child import Deadline
from _modules._saltutil_grains import drop_grains_cache
from _modules._saltutil_sync import workspace as install
from _modules._saltutil_sync.engine import twins
from _modules._saltutil_sync.files import file_hash
from tests.lab.daemons import write


@pytest.fixture
def live(tmp_path):
    return write(tmp_path / "extmods/modules/tool.py", "live")


@pytest.fixture
def plan(tmp_path):
    """Return a function that begins a sync, and stages one text for each given path."""
    with contextlib.ExitStack() as cleanup:

        def plan(files, module=install):
            workspace = module.Workspace(str(tmp_path / "extmods"), deadline=None)
            cleanup.callback(workspace.close)
            workspace.open()
            workspace.begin("modules")
            writes = {}
            for path, text in files.items():
                writes[path] = workspace.stage(write(tmp_path / "served", text))
            return workspace, writes

        yield plan


@pytest.fixture
def open_files(monkeypatch):
    """A list of paths. Neither these nor a folder above one can be renamed or removed."""
    paths = []

    def guarded(function):
        def call(*arguments):
            for argument in arguments:
                if any(f"{path}/".startswith(f"{argument}/") for path in paths):
                    raise PermissionError(13, "Access is denied", argument)
            return function(*arguments)

        return call

    def rmtree(folder, **_):
        for parent, _, names in os.walk(folder, topdown=False):
            for name in names:
                with contextlib.suppress(PermissionError):
                    os.remove(os.path.join(parent, name))
            with contextlib.suppress(PermissionError):
                os.rmdir(parent)

    for name in ("rename", "replace", "remove", "rmdir"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    monkeypatch.setattr(shutil, "rmtree", rmtree)
    return paths


def test_a_folder_with_an_open_file_stops_no_newer_sync_and_saves_no_older(live, plan, open_files):
    older, writes = plan({"modules/tool.py": "older"})
    open_files.extend(writes.values())
    newer, _ = plan({})
    assert newer.install(["modules"], {}, []) == {}
    open_files.clear()
    with pytest.raises(install.Overtaken):
        older.install(["modules"], writes, [])
    assert live.read_text() == "live"


def test_a_workspace_that_could_not_be_removed_is_swept_later(live, plan, open_files):
    first, writes = plan({"modules/tool.py": "new"})
    open_files.extend(writes.values())
    first.close()
    assert list(live.parent.parent.glob(".*"))
    open_files.clear()
    second, _ = plan({})
    second.close()
    assert not list(live.parent.parent.glob(".*"))


def test_an_open_file_is_overwritten_and_its_bytecode_outdated(live, plan, open_files):
    before = live.stat()
    open_files.append(live)
    workspace, writes = plan({"modules/tool.py": "next"})
    assert workspace.install(["modules"], writes, []) == {}
    assert live.read_text() == "next"
    assert int(live.stat().st_mtime) > int(before.st_mtime)


def test_no_folder_gets_an_acl_of_its_own(plan):
    """Python gives one to a folder of mode 0o700, as ``mkdtemp`` makes. A renamed file keeps it."""
    on_windows = importlib.util.module_from_spec(install.__spec__)
    with mock.patch.object(sys, "platform", "win32"):
        install.__spec__.loader.exec_module(on_windows)
    with mock.patch("os.mkdir", wraps=os.mkdir) as mkdir:
        workspace, writes = plan({"modules/pack/tool.py": "new"}, on_windows)
        assert workspace.install(["modules"], writes, []) == {}
    modes = {os.path.basename(call.args[0]): call.args[1:] for call in mkdir.call_args_list}
    assert {"extmods", "modules", "pack"} <= modes.keys()
    assert (0o700,) not in modes.values()


def test_without_a_daemon_only_one_connection_is_refused(tmp_path):
    """Each takes 2 s."""
    opts = {"ipc_mode": "tcp", "hash_type": "sha256", "pidfile": str(tmp_path / "absent")}
    with (
        mock.patch.object(bus, "_address", return_value=("127.0.0.1", 4510)),
        mock.patch("socket.create_connection", side_effect=ConnectionRefusedError) as connect,
        pytest.raises(bus.NoDaemon),
    ):
        bus.Listener(opts, Deadline(0))
    assert connect.call_count == 1


def test_a_master_that_takes_2_s_to_refuse_is_seen_to_be_down():
    def connect(address, seconds):
        raise ConnectionRefusedError if seconds > 2 else TimeoutError

    with (
        mock.patch.object(sys, "platform", "win32"),
        mock.patch("socket.create_connection", connect),
        pytest.raises(ConnectionRefusedError),
    ):
        link._greets("tcp://127.0.0.1:4506", "zeromq", Deadline(30))


def test_a_file_that_another_sync_is_replacing_is_read_once_it_is_free(live):
    with (
        mock.patch.object(sys, "platform", "win32"),
        mock.patch("salt.utils.hashutils.get_hash", side_effect=[PermissionError, "digest"]),
    ):
        assert file_hash(str(live), "sha256") == "digest"


def test_a_grains_cache_that_is_open_stops_no_sync(tmp_path, caplog):
    with mock.patch("pathlib.Path.unlink", side_effect=PermissionError(13, "Access is denied")):
        drop_grains_cache({"grains_cache": True, "cachedir": str(tmp_path)})
    assert "Could not remove the grains cache" in caplog.text


@pytest.mark.parametrize(
    ("paths", "losers"),
    [
        ("Twin.py twin.py other.py", {"Twin.py": "twin.py"}),
        ("same.py same.py", {}),
        ("Pack/a.py pack/b.py", {"Pack/a.py": "pack"}),
        ("pack/a.py Pack/a.py pack/b.py", {"Pack/a.py": "pack"}),
        ("pack/Deep/a.py pack/deep/b.py", {"pack/Deep/a.py": "pack/deep"}),
    ],
)
def test_of_files_or_folders_that_differ_only_in_case_the_last_wins(paths, losers):
    assert twins(paths.split(), str.lower) == losers
    assert twins(paths.split(), str) == {}


def test_a_read_only_copy_does_not_keep_the_workspace(live, plan, monkeypatch):
    def is_writable(path, mode=os.W_OK, dir_fd=None):
        return bool(os.stat(path, dir_fd=dir_fd).st_mode & stat.S_IWUSR)

    def unlink(path, dir_fd=None, real=os.unlink):
        if not is_writable(path, dir_fd=dir_fd):
            raise PermissionError(13, "Access is denied", path)
        real(path, dir_fd=dir_fd)

    live.chmod(0o400)
    workspace, _ = plan({})
    workspace.build_tree({}, [])
    monkeypatch.setattr(os, "unlink", unlink)
    monkeypatch.setattr(os, "access", is_writable)
    monkeypatch.setattr("salt.utils.platform.is_windows", lambda: True)
    workspace.close()
    assert not list(live.parent.parent.glob(".*"))
