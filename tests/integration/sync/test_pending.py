"""A look at what would change changes nothing."""

import pytest

from tests.lab import SALT_RELEASE, until
from tests.lab.states import by_id

NOTHING = {"pillar": [], "grains": [], "modules": []}
DICE = "import os\ndef dice(): return {'dice': os.urandom(8).hex()}"


def on_disk(minion):
    paths = (path for path in minion.extmods.rglob("*") if "__pycache__" not in path.parts)
    return {path: path.is_file() and path.read_bytes() for path in paths}


@pytest.mark.main
@pytest.mark.one_line(3008)
def test_pending_names_what_a_sync_then_changes(doomed, master, minion):
    schedule = {"job": {"function": "test.ping", "days": 9}}
    master.pillar(db="old", schedule=schedule)
    master.write("_modules/doomed.py", "")
    master.write("_grains/rack.py", "import racks\ndef rack(): return {'rack': racks.NAME}")
    master.write("_utils/racks.py", "NAME = 'r1'")
    master.deploy("_grains/dice.py", DICE)
    minion.call("saltutil.sync_all", wait=True)
    until(lambda: "job" in minion.call("schedule.list", return_yaml=False))
    assert minion.call("saltutil.pending") == NOTHING

    master.path("_modules/doomed.py").unlink()
    master.write("_utils/racks.py", "NAME = 'r2'")
    master.deploy("_modules/fresh.py", "")
    pillar = f"{{db: 's3cret-{{{{ grains.rack }}}}', schedule: {schedule}}}"
    master.write("app.sls", pillar, tree="pillar")
    files, status = on_disk(minion), minion.call("saltutil.hook_status")
    modules = ["modules.doomed", "modules.fresh", "utils.racks"]
    expected = {"pillar": ["db"], "grains": ["rack"], "modules": modules}
    with minion.tap() as bus:
        assert minion.call("saltutil.pending") == expected
        from_a_shell = minion.command("salt_call", "saltutil.pending", "base", PATH="/usr/bin:/bin")
        assert from_a_shell.value() == expected
    assert b"s3cret" not in bus and b"pillar_refresh\n" not in bus
    assert (on_disk(minion), minion.call("saltutil.hook_status")) == (files, status)
    assert (minion.call("probe.pillar", "db"), minion.call("probe.grain", "rack")) == ("old", "r1")

    details = minion.call("saltutil.sync_all", wait=True, details=True)
    done = {**details["changed"], "modules": sorted(details["synced"] + details["removed"])}
    assert done == expected


@pytest.mark.one_line(3006)
def test_pending_needs_no_hook_and_fails_as_a_refresh_would(master, own):
    minion = own.minion(master)
    master.pillar(value="new")
    assert minion.call("saltutil.pending") == {**NOTHING, "pillar": ["value"]}
    assert minion.call("saltutil.hook_status")["hook"] is None
    assert "does not serve saltenv 'bsae'" in minion.fail("saltutil.pending", saltenv="bsae")
    master.relay.hold()
    assert "timed out after 5 s waiting for" in minion.fail("saltutil.pending", timeout=5)
    master.relay.open_gates()
    master.write("app.sls", "a: [b", tree="pillar")
    assert "the pillar failed to render" in minion.fail("saltutil.pending")
    master.deploy("_modules/bad.py", "PORT = undefined_name")
    assert "_modules/bad.py raises NameError" in minion.fail("saltutil.pending")


@pytest.mark.one_line(3007)
@pytest.mark.main
def test_a_dry_run_predicts_the_real_one(resync, master, minion):
    states = {what: {f"saltutil.refresh_{what}": []} for what in ("pillar", "grains", "modules")}
    states["follower"] = {"test.succeed_with_changes": [{"onchanges": ["grains"]}]}
    master.deploy("run.sls", states)

    def dry_run():
        result = by_id(minion.begin("state.apply", "run", test=True).result().value)
        return {name: (state["result"], state["changes"]) for name, state in result.items()}

    minion.call("saltutil.refresh_pillar", wait=True)
    assert dry_run() == dict.fromkeys(states, (True, {}))
    (minion.conf / "grains").write_text("rack: r1")
    predicted = dry_run()
    assert predicted["grains"] == (None, {"grains": ["rack"]}) and predicted["follower"][1]
    assert minion.call("probe.grain", "rack") is None
    (minion.conf / "grains").write_text("rack: [r1")
    assert dry_run()["grains"] == (False, {})


@pytest.mark.main
def test_a_dry_run_and_a_refusal_leave_the_master_with_the_live_grains(resync, master, minion):
    def compiles_of(call, *args, **kwargs):
        before = master.compiles()
        call(*args, **kwargs)
        assert minion.is_found_by("role:web") and not minion.is_found_by("role:database")
        return master.compiles() - before

    master.deploy("_grains/role.py", "def role(): return {'role': 'web'}")
    minion.call("saltutil.sync_all", wait=True)
    master.deploy("_modules/fresh.py", "")
    assert compiles_of(minion.call, "saltutil.pending") == 1

    master.write("_grains/role.py", "def role(): return {'role': 'database'}")
    master.pillar(value="not live")
    assert compiles_of(minion.call, "saltutil.pending") == 2
    # Before 3008.7 every compile changes what "salt -I" goes by, and no minion can undo that.
    assert minion.is_found_by("value:not live", "pillar") == (SALT_RELEASE < (3008, 7))
    master.write("app.sls", "a: [b", tree="pillar")
    compiles_of(minion.fail, "saltutil.sync_all", wait=True)

    # With no file to try, it is the daemon that sends the new grains, or the job beside it.
    (minion.conf / "grains").write_text("rack: r1")
    minion.fail("saltutil.refresh_grains", wait=True)
    assert not minion.is_found_by("rack:r1")
    job = minion.begin(
        ["saltutil.refresh_pillar", "test.ping"], [{"wait": True, "__kwarg__": True}], []
    )
    assert "failed to render" in job.error()
    assert not minion.is_found_by("rack:r1")


@pytest.mark.one_line(3006)
def test_the_master_gets_the_live_grains_after_a_timeout_and_without_a_daemon(master, own):
    master.deploy("_grains/role.py", "def role(): return {'role': 'web'}")
    minion = own.minion(master)
    timeout = minion.ample_timeout()
    master.write("_grains/role.py", "def role(): return {'role': 'database'}")
    gate = master.relay.hold()
    job = minion.begin("saltutil.pending", timeout=2 * timeout)
    gate.reached()
    assert minion.is_found_by("role:database")
    assert "timed out" in job.error()
    until(lambda: minion.is_found_by("role:web"))

    minion.kill()
    assert minion.salt_call("saltutil.pending").value()["grains"] == ["role"]
    assert minion.is_found_by("role:web")
