"""Syncs that run at the same time neither starve nor undo each other."""

import contextlib
import fcntl
import os

import pytest

from tests.lab import until
from tests.lab.modules import modules, workspaces
from tests.lab.states import only, returned, run


def writer(pipe):
    """Open a named pipe if it has a reader. A plain open would wait for one without a limit."""
    with contextlib.suppress(OSError):
        return os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w")
    return None


@pytest.mark.one_line(3007)
def test_syncs_take_turns(resync, master, minion):
    for number in range(10):
        master.deploy(f"_modules/tool{number}.py", "x = 1\n" * 2000)
    lock = os.open(minion.extmods, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    jobs = [minion.begin("saltutil.sync_modules", wait=True, timeout=90) for _ in range(3)]
    assert "another sync" in minion.fail("saltutil.sync_modules", wait=True, timeout=2)
    assert "tool0.py" not in modules(minion)
    os.close(lock)
    assert sorted(len(job.value()) for job in jobs) == [0, 0, 10]
    assert {path.read_text() for path in minion.extmods.glob("modules/tool*.py")} == {
        "x = 1\n" * 2000
    }


@pytest.mark.one_line(3008)
def test_two_slow_syncs_both_succeed(resync, master, minion):
    state = "def ok(name): return dict(name=name, result=True, changes={}, comment='ran')"
    master.write("top.sls", {"base": {"*": ["run"]}})
    master.write("run.sls", {"use": {"custom.ok": []}})
    master.write("_states/custom.py", state)
    for number in range(300):
        master.write(f"_modules/m{number}.py", f"N = {number}")
    master.clear_list_cache()
    highstate = minion.begin("state.highstate")
    until(lambda: workspaces(minion) or highstate.done())
    sync = minion.begin("saltutil.sync_modules")
    assert only(highstate.value())["comment"] == "ran"
    sync.value()
    assert len(list(minion.extmods.glob("modules/m[0-9]*.py"))) == 300
    assert "saltutil.sync_modules deleted nothing: other syncs" not in minion.log()


@pytest.mark.one_line(3007)
def test_a_stuck_sync_neither_starves_nor_undoes_a_later_one(doomed, master, minion):
    master.write("top.sls", {"base": {"*": ["run"]}})
    master.write("run.sls", {"use": run("added.says")})
    master.write("_modules/zz_gate.py", "")
    master.deploy("_modules/tool.py", "def says(): return 'older'")
    # The sync stops at this pipe, with the older tool.py downloaded.
    gate = minion.extmods / "modules/zz_gate.py"
    os.mkfifo(gate)
    stuck = minion.begin("saltutil.sync_modules", saltenv="base")
    with until(lambda: writer(gate), "the sync to reach the pipe"):
        gate.unlink()
        master.write("_modules/tool.py", "def says(): return 'newer'")
        master.deploy("_modules/added.py", "def says(): return 'added'")
        assert returned(only(minion.call("state.highstate"))) == "added"
        assert not doomed.exists() and not stuck.done()
    stuck.value()
    assert (minion.call("tool.says"), minion.call("added.says")) == ("newer", "added")
    assert minion.call("saltutil.sync_modules", wait=True) == []
    assert not doomed.exists() and not list(minion.extmods.glob(".*"))
