"""A refresh that fails leaves the minion with its last good pillar and grains."""

import pytest

from tests.lab import until
from tests.lab.daemons import write
from tests.lab.states import by_id, edit, returned, run

GOOD = {
    "value": "good",
    "schedule": {"job": {"function": "test.ping", "days": 9}},
    "beacons": {"status": [{"interval": 9999}]},
}


def kept(minion):
    (master,) = minion.call("saltutil.hook_status")["masters"].values()
    return master["kept"]


def break_pillar(master):
    master.write("app.sls", "a: [b", tree="pillar")


@pytest.mark.main
def test_a_broken_pillar_changes_nothing(resync, master, minion):
    master.pillar(**GOOD, saltutil={"wait": True})
    minion.call("saltutil.refresh_pillar", wait=True)
    break_pillar(master)
    (minion.conf / "grains").write_text("rack: r1")
    assert "failed to render" in minion.fail("saltutil.refresh_grains")
    since = kept(minion)["pillar"]["since"]
    assert "failed to render" in minion.fail("saltutil.refresh_pillar")
    assert kept(minion)["pillar"]["since"] == since
    assert "Rendering SLS 'app' failed" in kept(minion)["pillar"]["cause"]
    assert "Keeping the last good pillar" in minion.log()
    assert minion.call("match.pillar", "value:good")
    assert minion.call("probe.grain", "rack") is None
    assert "job" in minion.call("schedule.list", return_yaml=False)
    assert "status" in minion.call("beacons.list", return_yaml=False)

    master.pillar(value="good")
    states = {
        "break": edit(master.path("app.sls", tree="pillar"), "a: [b"),
        "refresh": {"saltutil.refresh_pillar": []},
        "read": run("probe.pillar", "value"),
    }
    master.deploy("run.sls", states)
    result = by_id(minion.begin("state.apply", "run").result().value)
    assert (result["refresh"]["result"], returned(result["read"])) == (False, "good")

    master.pillar(value="mended")
    minion.call("saltutil.refresh_pillar")
    assert (kept(minion), minion.call("probe.grain", "rack")) == ({}, "r1")


@pytest.mark.one_line(3007)
def test_broken_grains_change_nothing_even_at_the_first_waiting_call(master, own):
    minion = own.minion(master)
    static = write(minion.conf / "grains", "colour: teal")
    minion.call("saltutil.refresh_modules")
    until(lambda: minion.call("probe.grain", "colour") == "teal")
    static.write_text("colour: [teal")
    before = master.compiles()
    for function in ("refresh_grains", "refresh_pillar", "refresh_modules", "sync_all"):
        assert "is not valid YAML" in minion.fail(f"saltutil.{function}", wait=True)
    assert master.compiles() == before
    assert minion.call("match.grain", "colour:teal")

    static.write_text("colour: blue")
    minion.call("saltutil.refresh_grains", wait=True)
    included = write(minion.conf / "minion.d/grains.conf", "grains: {rack: r1")
    assert f"{included} is not a valid" in minion.fail("saltutil.refresh_grains", wait=True)
    assert list(kept(minion)) == ["grains"]
    included.unlink()
    minion.call("saltutil.refresh_modules", wait=True)
    assert kept(minion) == {}


@pytest.mark.one_line(3008)
def test_a_grains_file_that_breaks_while_the_grains_are_read(master, own, tmp_path):
    minion = own.minion(master)
    static = write(minion.conf / "grains", "colour: teal")
    broken = tmp_path / "broken"
    # Salt imports this after our check of the file, and before its own read.
    swap = f"""
        import os
        if os.path.exists({str(broken)!r}):
            os.replace({str(broken)!r}, {str(static)!r})
        """
    master.deploy("_grains/swap.py", swap)
    minion.call("saltutil.sync_grains", wait=True)
    write(broken, "colour: [teal")
    assert "is not valid YAML" in minion.fail("saltutil.refresh_grains", wait=True)
    assert minion.call("probe.grain", "colour") == "teal"


@pytest.mark.one_line(3006)
def test_a_grains_module_that_stops_importing_has_lost_its_grains(resync, master, minion):
    master.write("_grains/elsewhere.py", "import only_on_other_machines")
    master.deploy("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    minion.call("saltutil.sync_all", wait=True)
    master.write("_grains/rack.py", "import x\ndef rack(): return {'rack': 'r7'}")
    cause = "the grains could not be read: _grains/rack.py fails to import: No module named 'x'"
    assert minion.fail("saltutil.sync_all", wait=True).endswith(cause)
    assert minion.call("probe.grain", "rack") == "r7"
    minion.call("saltutil.sync_grains")
    until(lambda: minion.call("probe.grain", "rack") is None)
    assert minion.fail("saltutil.refresh_pillar", wait=True).endswith(cause)
    master.path("_grains/rack.py").unlink()
    minion.call("saltutil.sync_all", wait=True)


@pytest.mark.one_line(3008)
def test_the_option_extends_keeping_or_turns_it_off(resync, master, minion):
    static = write(minion.conf / "grains", "colour: teal")
    master.pillar(value="good", saltutil={"keep_last_good": True})
    minion.call("saltutil.refresh_pillar", wait=True)
    break_pillar(master)
    minion.call("saltutil.refresh_pillar")
    until(lambda: "pillar" in kept(minion))
    static.write_text("colour: [teal")
    minion.call("saltutil.refresh_modules")
    until(lambda: "grains" in kept(minion))
    assert minion.call("match.compound", "I@value:good and G@colour:teal")

    static.unlink()
    master.pillar(value="good", saltutil={"keep_last_good": False})
    minion.call("saltutil.refresh_pillar", wait=True)
    break_pillar(master)
    minion.fail("saltutil.refresh_pillar", wait=True)
    assert (minion.call("probe.pillar", "value"), kept(minion)) == (None, {})

    # It has no good pillar now, so it takes what it gets.
    master.write("top.sls", {"base": {"*": ["app", "other"]}}, tree="pillar")
    master.write("other.sls", "other: taken", tree="pillar")
    minion.fail("saltutil.refresh_pillar", wait=True)
    assert minion.call("probe.pillar", "other") == "taken"


@pytest.mark.one_line(3006)
def test_a_shared_refresh_keeps_if_one_caller_waits(resync, master, minion):
    master.pillar(value="good")
    minion.call("saltutil.refresh_pillar", wait=True)
    gate = master.relay.hold()
    minion.call("saltutil.refresh_pillar")
    gate.reached()
    break_pillar(master)
    # One job, so that the waiting call is sure to follow the plain one at once.
    wait = [{"wait": True, "__kwarg__": True}]
    job = minion.begin(["saltutil.pillar_refresh", "saltutil.refresh_pillar"], [], wait)
    until(lambda: job.done() or minion.waiting() == 3)
    gate.open()
    assert "failed to render" in job.result().value["saltutil.refresh_pillar"]
    until(lambda: minion.waiting() == 0)
    assert minion.call("probe.pillar", "value") == "good"


@pytest.mark.one_line(3006)
def test_a_call_that_waits_by_the_option_fails_only_on_a_loss(master, own, tmp_path):
    master.write("_grains/old.py", "def old(): raise OSError('it always has')")
    master.write(
        "_grains/rack.py", f"def rack(): return {{'rack': open({str(tmp_path)!r} + '/r').read()}}"
    )
    master.write("_modules/old.py", "PORT = undefined")
    master.deploy("run.sls", {"role": {"grains.present": [{"value": "web"}]}})
    rack = write(tmp_path / "r", "r7")
    minion = own.minion(master, saltutil={"wait": True})
    minion.call("state.apply", "run")
    assert minion.call("match.compound", "G@role:web and G@rack:r7")
    assert "no grain is lost by it: the custom grain old.old raised OSError" in minion.log()
    minion.call("grains.delkey", "role")
    assert minion.call("probe.grain", "role") is None
    assert list(minion.call("saltutil.sync_all", details=True)["not_loaded"]) == ["modules.old"]
    assert "old.old raised" in minion.fail("saltutil.refresh_grains", wait=True)
    rack.unlink()
    assert "rack.rack raised" in minion.fail("saltutil.refresh_grains")
    assert minion.call("probe.grain", "rack") == "r7"


@pytest.mark.one_line(3007)
def test_grains_that_each_job_rereads_are_not_said_to_be_kept(master, own):
    minion = own.minion(master, grains_refresh_pre_exec=True)
    minion.call("saltutil.refresh_grains", wait=True)
    write(minion.conf / "grains", "colour: [teal")
    assert "is not valid YAML" in minion.fail("saltutil.refresh_grains", wait=True)
    assert kept(minion) == {}
