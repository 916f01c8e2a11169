"""Damaged bytecode, mount points, odd names and kept times: a sync copes with what is on disk."""

import os
import subprocess
import time

import pytest

from tests.lab import until
from tests.lab.modules import rewrite, says


@pytest.mark.one_line(3007)
def test_files_are_replaced_whole_even_within_one_second(resync, master, minion):
    master.deploy("_modules/tool.py", "def says(): return 1")
    minion.call("saltutil.sync_modules")
    synced = minion.extmods / "modules" / "tool.py"
    assert minion.call("tool.says") == 1
    synced.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(synced, 65534, 65534)
    before = synced.stat()
    with synced.open() as reader:
        master.write("_modules/tool.py", "def says(): return 2")
        minion.call("saltutil.sync_modules")
        assert reader.read() == "def says(): return 1"
    assert minion.call("tool.says") == 2
    assert (synced.stat().st_uid, synced.stat().st_mode) == (before.st_uid, before.st_mode)


@pytest.mark.one_line(3007)
def test_a_local_error_spoils_only_its_own_module_type(resync, master, minion):
    master.deploy("_modules/blocked.py", "")
    master.deploy("_states/later.py", "")
    (minion.extmods / "modules/blocked.py").mkdir()
    result = minion.call("saltutil.sync_all", extmod_blacklist={"beacons": None, "states": None})
    assert (result["modules"], result["states"]) == ([], ["states.later"])
    assert "could not sync _modules" in minion.fail("saltutil.sync_all", wait=True)
    (minion.extmods / "modules/blocked.py").rmdir()


@pytest.mark.one_line(3007)
def test_editors_droppings_and_a_trailing_comma_do_no_harm(resync, master, minion):
    master.deploy("_modules/._tool.py", "\0\5")
    link = master.path("_modules/.#tool.py")
    link.symlink_to("nowhere")
    master.clear_list_cache()
    try:
        assert minion.call("saltutil.sync_modules", "base,", wait=True) == ["modules.._tool"]
    finally:
        link.unlink()


@pytest.mark.one_line(3007)
def test_damaged_bytecode_is_removed(resync, master, minion):
    master.deploy("_modules/tool.py", says("works"))
    minion.call("saltutil.sync_modules", wait=True)
    assert minion.call("tool.says") == "works"
    (cached,) = minion.extmods.glob("modules/__pycache__/tool.*.pyc")
    for arguments in ({"refresh": False}, {"expect": "modules.tool"}):
        cached.write_bytes(cached.read_bytes()[:30])
        minion.fail("tool.says")
        assert minion.call("saltutil.sync_modules", **arguments) == []
        assert minion.call("tool.says") == "works"


@pytest.mark.one_line(3006)
def test_a_mount_point_among_the_modules(resync, master, minion):
    folder = minion.extmods / "returners"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=False).returncode:
        pytest.skip("this machine does not let us mount a tmpfs")
    try:
        master.write("_returners/kept.py", "V = 1")
        retired = master.deploy("_returners/retired.py", "")
        assert len(minion.call("saltutil.sync_returners", refresh=False)) == 2
        master.write("_returners/kept.py", "V = 2")
        retired.unlink()
        master.clear_list_cache()
        assert minion.call("saltutil.sync_returners", wait=True) == ["returners.kept"]
        assert {each.name: each.read_text() for each in folder.glob("*.*")} == {"kept.py": "V = 2"}
    finally:
        subprocess.run(["umount", folder], check=True)


@pytest.mark.one_line(3008)
def test_a_name_that_the_locale_cannot_encode(resync, master, minion):
    def salt_call(*arguments):
        ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
        return minion.command("salt_call", "--retcode-passthrough", *arguments, **ascii_only)

    master.write("_modules/café.py", "")
    master.write("_states/later.py", "")
    master.deploy("_modules/tool.py", "")
    synced = salt_call("saltutil.sync_all", "refresh=False").value()
    assert (synced["modules"], synced["states"]) == (["modules.tool"], ["states.later"])
    error = salt_call("saltutil.sync_modules", "wait=True").error()
    assert "cannot spell the name '_modules/caf" in error


@pytest.mark.one_line(3007)
def test_a_change_that_keeps_the_time_and_the_size_is_seen(resync, master, minion):
    path = master.deploy("_modules/tool.py", says("one"))
    minion.call("saltutil.sync_modules", wait=True)
    assert minion.call("tool.says") == "one"
    rewrite(path, says("two"))
    assert minion.call("saltutil.pending")["modules"] == ["modules.tool"]
    assert minion.call("saltutil.sync_modules", wait=True) == ["modules.tool"]
    assert minion.call("tool.says") == "two"
    assert minion.call("saltutil.sync_modules", refresh=False) == []


@pytest.mark.one_line(3007)
def test_a_file_is_read_once_for_each_version(resync, master, minion):
    def sync():
        before = master.requests()
        synced = minion.call("saltutil.sync_modules", saltenv="base", wait=True, refresh=False)
        return synced, (master.requests() - before)["_serve_file"]

    path = master.deploy("_modules/tool.py", says("one"))
    until(lambda: time.time() > path.stat().st_ctime + 2, "the file to be old enough for a stamp")
    sync()
    assert sync() == ([], 0)
    rewrite(path, says("two"))
    assert sync()[0] == ["modules.tool"]
    rewrite(path, says("six"))
    (minion.root / "cache/files/base/_modules/tool.py").touch()  # This takes its stamp away.
    assert sync()[0] == ["modules.tool"]
