"""A call ends at its timeout, and says what it was waiting for."""

import pytest

from tests.lab import until
from tests.lab.states import by_id, edit


@pytest.mark.one_line(3006)
def test_timeout_fails_and_the_refresh_still_lands(master, minion):
    timeout = minion.ample_timeout()
    master.pillar(value="late")
    gate = master.relay.hold()
    error = minion.fail("saltutil.refresh_pillar", wait=True, timeout=timeout)
    assert f"timed out after {timeout} s waiting for" in error
    assert "may still land" in error
    gate.open()
    until(lambda: minion.call("probe.pillar", "value") == "late")
    assert minion.waiting() == 0


@pytest.mark.one_line(3006)
def test_a_grain_cannot_outlive_the_timeout(resync, master, minion, tmp_path):
    slow = tmp_path / "slow"
    grain = f"""
        import os, time
        def stubborn():
            while os.path.exists({str(slow)!r}):
                try:
                    time.sleep(0.05)
                except:
                    pass
            return {{"rack": "r7"}}
        """
    master.write("_grains/stubborn.py", grain)
    timeout = minion.ample_timeout()
    refresh = {"saltutil.refresh_grains": [{"timeout": timeout}]}
    states = {"slow": edit(slow, ""), "refresh": refresh}
    master.deploy("run.sls", states)
    minion.call("saltutil.sync_grains", wait=True)
    try:
        state = by_id(minion.begin("state.apply", "run").result().value)["refresh"]
    finally:
        slow.unlink()
    assert f"timed out after {timeout} s waiting for this job's grains" in state["comment"]


@pytest.mark.one_line(3007)
def test_a_lone_call_blames_slow_grains_and_not_the_master(resync, master, minion, tmp_path):
    slow = tmp_path / "slow"
    grain = f"""
        import os, time
        def slow():
            while os.path.exists({str(slow)!r}) and os.getpid() == {minion.daemon().pid}:
                time.sleep(0.05)
        """
    master.deploy("_grains/slow.py", grain)
    minion.call("saltutil.sync_grains", wait=True)
    limit = f"timeout={minion.ample_timeout()}"
    slow.touch()
    try:
        error = minion.salt_call("saltutil.refresh_grains", "wait=True", limit).error()
    finally:
        slow.unlink()
    assert "while the daemon was busy, most likely reading slow grains" in error


@pytest.mark.one_line(3006)
def test_after_a_timeout_the_error_says_that_the_files_are_installed(resync, master, minion):
    timeout = 2 * minion.ample_timeout()
    master.deploy("_modules/app.py", "def v(): return 1")
    trial, daemon = master.relay.hold(), master.relay.hold()
    trial.open()
    job = minion.begin("saltutil.sync_all", wait=True, timeout=timeout)
    daemon.reached()
    assert job.error().endswith("may still land. The new files are installed")
