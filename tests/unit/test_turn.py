"""Syncs take turns, and the file system refuses the changes of one that was overtaken."""

import os

import pytest

from _modules import _saltutil_sync_files as files
from _modules._saltutil_sync_turn import Overtaken, Turn


def begun(folder):
    turn = Turn(str(folder), patience=0)
    turn.begin()
    return turn


def test_an_overtaken_sync_can_neither_write_nor_delete(tmp_path):
    folder, source = tmp_path / "extmods", tmp_path / "source"
    source.write_text("older")
    copy = files.Copy(str(source), "sha256", files.digest(str(source), "sha256"))
    older, newer = begun(folder), begun(folder)
    assert (older.exclusive, newer.exclusive) == (True, False)
    (folder / "tool.py").write_text("newer")
    with pytest.raises(Overtaken):
        files.Journal(older, False).install(copy, str(folder / "tool.py"))
    with pytest.raises(Overtaken):
        files.Journal(older, False).remove(str(folder), ["tool.py"])
    older.close()
    newer.close()
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"tool.py": "newer"}


def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    turn = begun(tmp_path)
    (forked, tell), (gate, release) = os.pipe(), os.pipe()
    pid = os.fork()
    if pid == 0:
        os.write(tell, b".")
        os.read(gate, 1)
        os._exit(0)
    os.read(forked, 1)
    turn.close()
    following = begun(tmp_path)
    following.close()
    os.write(release, b".")
    os.waitpid(pid, 0)
    assert following.exclusive
