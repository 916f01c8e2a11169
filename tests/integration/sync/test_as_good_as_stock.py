"""Damaged bytecode, mount points, odd names and kept times: a sync copes with what is on disk."""

import os
import subprocess
import time

import pytest

from tests.lab import until
from tests.lab.fleet import rollout, runner_files


def says(word):
    return f"def says(): return {word!r}"


def rewrite(path, text):
    """Change a file as ``cp -p`` does."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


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
def test_a_note_spares_reading_the_files_and_decides_nothing(resync, master, minion):
    def sync():
        before = master.requests()
        synced = minion.call("saltutil.sync_modules", saltenv="base", wait=True, refresh=False)
        return synced, (master.requests() - before)["_serve_file"]

    path = master.deploy("_modules/tool.py", says("one"))
    until(lambda: time.time() > path.stat().st_ctime + 2, "the file to be old enough for a note")
    sync()
    assert sync() == ([], 0)
    rewrite(path, says("two"))
    assert sync()[0] == ["modules.tool"]
    rewrite(path, says("six"))
    (note,) = minion.extmods.parent.glob("saltutil-wait-served-*")
    note.write_text("{")
    assert sync()[0] == ["modules.tool"]


@pytest.mark.one_line(3006)
def test_a_rollout_sees_a_change_that_keeps_the_time(own):
    master = own.master(relay=False)
    path = master.write("_modules/tool.py", says("one"))
    master.serve(runner_files())
    master.command("salt_run", "saltutil.sync_runners").value()
    minion = own.minion(master)
    rollout(master, "*").value()
    rewrite(path, says("two"))
    assert rollout(master, "*").value()["master"]["synced"] == ["modules.tool"]
    assert minion.call("tool.says") == "two"
