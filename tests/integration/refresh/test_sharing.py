"""Calls that meet in the daemon. None is the worse for another, and none outlasts its own end."""

import pytest

from tests.lab import until
from tests.lab.daemons import write


def behind_a_slow_compile(master, minion):
    """Return the gate at which a plain refresh now holds up the queue."""
    gate = master.relay.hold()
    minion.call("saltutil.refresh_pillar")
    gate.reached()
    return gate


@pytest.mark.main
@pytest.mark.one_line(3008)
def test_the_guard_of_a_call_that_has_timed_out_refuses_nobody_elses_refresh(master, minion):
    master.pillar(key=1)
    timeout = minion.ample_timeout()
    # Its trial passes, and the refresh that it then asks for is never answered.
    trial, daemon = master.relay.hold(), master.relay.hold()
    trial.open()
    job = minion.begin("saltutil.refresh_pillar", expect="I@key:1", timeout=timeout)
    daemon.reached()
    assert job.error().endswith("The refresh may still land")
    master.pillar(other="new")
    minion.call("saltutil.refresh_pillar")
    until(lambda: minion.call("probe.pillar", "other") == "new", seconds=30)


@pytest.mark.one_line(3006)
def test_a_guard_that_still_stands_costs_the_others_nothing(master, minion):
    master.pillar(key=1)
    minion.call("saltutil.refresh_pillar", wait=True)
    trial = master.relay.hold()
    guarded = minion.begin("saltutil.refresh_pillar", expect="I@key:1", timeout=120)
    trial.reached()
    gate = behind_a_slow_compile(master, minion)
    master.pillar(other="new")
    unguarded = minion.begin("saltutil.refresh_pillar", wait=True, timeout=120)
    trial.open()
    until(lambda: unguarded.done() or minion.waiting() == 3)
    gate.open()
    assert unguarded.value() is True
    assert minion.call("probe.pillar", "other") == "new" and not guarded.done()
    master.pillar(key=1)
    assert guarded.value() is True


@pytest.mark.one_line(3007)
def test_a_waiting_call_keeps_its_protection_and_the_plain_one_lands(resync, master, minion):
    master.deploy("_grains/role.py", "def role(): return {'role': 'web'}")
    master.pillar(value="good")
    minion.call("saltutil.sync_all", wait=True)
    master.write("_grains/role.py", "def role(): return {'role': 'database'}")
    trial = master.relay.hold()
    job = minion.begin("saltutil.sync_all", wait=True, timeout=120)
    trial.reached()
    gate = behind_a_slow_compile(master, minion)
    master.write("top.sls", {"base": {"*": ["app", "broken"]}}, tree="pillar")
    master.write("broken.sls", "a: [b", tree="pillar")
    master.pillar(value="plain")
    minion.call("saltutil.refresh_pillar")
    trial.open()
    until(lambda: job.done() or minion.waiting() == 3)
    gate.open()
    assert "So nothing was installed" in job.error()
    until(lambda: minion.waiting() == 0)
    assert minion.call("match.compound", "G@role:web and I@value:plain")
    assert minion.is_found_by("role:web")


@pytest.mark.main
@pytest.mark.one_line(3006)
def test_an_undo_takes_back_the_grains_that_a_plain_reload_has_read(resync, master, minion):
    master.deploy("_grains/role.py", "def role(): return {'role': 'web'}")
    minion.call("saltutil.sync_all", wait=True)
    master.write("_grains/role.py", "def role(): return {'role': 'database'}")
    trial, daemon = master.relay.hold(), master.relay.hold()
    job = minion.begin("saltutil.sync_all", wait=True, timeout=120)
    trial.reached()
    master.write("app.sls", "a: [b", tree="pillar")
    trial.open()
    daemon.reached()
    minion.call("saltutil.refresh_modules")
    until(lambda: minion.call("probe.grain", "role") == "database")
    daemon.open()
    assert "So nothing was installed" in job.error()
    assert minion.call("probe.grain", "role") == "web"


@pytest.mark.file_roots
@pytest.mark.one_line(3008)
def test_a_job_waits_for_a_busy_hook_of_another_build_to_give_way(master, own):
    minion = own.minion(master)
    timeout = minion.ample_timeout()
    gate = behind_a_slow_compile(master, minion)
    synced = minion.extmods / "modules/saltutil.py"
    release = minion.call("saltutil.hook_status")["release"]
    write(synced, synced.read_text().replace(release, "9.0.0"))
    error = minion.fail("saltutil.refresh_pillar", wait=True, timeout=timeout)
    assert error.endswith(f"waiting for the busy hook of release {release} to give way")
    job = minion.begin("saltutil.refresh_pillar", wait=True)
    gate.open()
    assert job.value() is True
    assert minion.call("saltutil.hook_status")["hook"]["release"] == "9.0.0"
