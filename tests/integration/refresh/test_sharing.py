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
    # Of another length: within the second of its sync, Python would trust the old bytecode.
    write(synced, synced.read_text().replace(release, "99.0.0"))
    error = minion.fail("saltutil.refresh_pillar", wait=True, timeout=timeout)
    assert error.endswith(f"waiting for the busy hook of release {release} to give way")
    job = minion.begin("saltutil.refresh_pillar", wait=True)
    gate.open()
    assert job.value() is True
    assert minion.call("saltutil.hook_status")["hook"]["release"] == "99.0.0"


@pytest.mark.main
def test_an_earlier_refresh_does_not_answer_for_ours(master, minion):
    minion.call("saltutil.refresh_pillar", wait=True)
    master.pillar(value="old")
    earlier, ours = master.relay.hold(), master.relay.hold()
    minion.call("saltutil.refresh_pillar")
    earlier.reached()
    master.pillar(value="new")
    job = minion.begin("saltutil.refresh_pillar", wait=True)
    ours.reached()  # the hook gives up on the earlier one after its patience
    earlier.open()
    until(lambda: minion.call("probe.pillar", "value") == "old")
    assert minion.call("test.ping") and not job.done()
    ours.open()
    assert job.value() is True
    assert minion.call("probe.pillar", "value") == "new"


@pytest.mark.parametrize(
    "hooked",
    [pytest.param(True, marks=pytest.mark.one_line(3007)), False],
    ids=["queued", "before-the-hook"],
)
def test_an_older_slower_refresh_cannot_undo_ours(master, own, hooked):
    minion = own.minion(master)
    if hooked:
        minion.call("saltutil.refresh_pillar", wait=True)
    master.pillar(value="old")
    older = master.relay.hold()
    minion.call("saltutil.refresh_pillar")
    older.reached()
    master.pillar(value="new")
    assert minion.call("saltutil.refresh_pillar", wait=True) is True
    before = master.compiles()
    older.open()

    def settled():
        return (
            "dropped a late pillar" in minion.log() or minion.call("probe.pillar", "value") != "new"
        )

    until(settled)
    assert minion.call("probe.pillar", "value") == "new"
    until(lambda: master.compiles() > before, "the compile that repairs the master's caches")


@pytest.mark.file_roots
@pytest.mark.one_line(3008)
def test_callers_share_the_next_compile(master, own):
    minion = own.minion(master)
    # On a busy machine, the queue would give up on the first refresh before all have asked.
    with open(minion.extmods / "modules/_saltutil_refresh.py", "a") as queue:
        queue.write("PATIENCE = 600")
    minion.call("saltutil.refresh_pillar", wait=True)
    gate, before = master.relay.hold(), master.compiles()
    minion.call("saltutil.refresh_pillar")
    gate.reached()
    master.pillar(value="shared")
    minion.call(["saltutil.refresh_pillar"] * 8, *[[]] * 8)
    job = minion.begin("saltutil.refresh_pillar", wait=True)
    until(lambda: job.done() or minion.waiting() == 10)
    gate.open()
    assert job.value() is True
    assert minion.call("probe.pillar", "value") == "shared"
    assert master.compiles() - before == 2  # Stock Salt: ten.
