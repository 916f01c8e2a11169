"""A refresh that fails leaves the minion with its last good pillar and grains."""

import pytest

from tests.lab import SALT_LINE, until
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


@pytest.mark.one_line(3008)
def test_grains_that_cannot_be_read_fail_the_call(resync, master, minion):
    static = minion.conf / "grains"
    static.write_text("role: db\nrack: r1: r2\n")
    error = minion.fail("saltutil.refresh_grains", wait=True)
    assert f"the grains could not be read: {static} is not valid YAML near line 2" in error
    static.write_text("role:db")
    assert "does not hold 'name: value' pairs" in minion.fail("probe.around", "refresh_grains", "a")
    static.write_text("role: db\nrole: web")  # which only 3008 accepts
    master.deploy("_grains/role.py", "def helper(key): return key")
    accepted = minion.begin("saltutil.sync_grains", wait=True).result().ok
    assert accepted == (minion.call("probe.grain", "role") == "web") == (SALT_LINE >= 3008)
    static.write_text("# none")
    master.write("_grains/role.py", "def role(): raise OSError('offline')")
    cause = "the custom grain role.role raised"
    assert cause in minion.fail("saltutil.sync_grains", wait=True)
    minion.call("saltutil.sync_grains", refresh=False)
    assert minion.call("saltutil.refresh_grains", wait=True) is True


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
    write(minion.conf / "minion.d/mine.conf", "mine_interval: [")
    minion.call("saltutil.refresh_grains", wait=True)
    (minion.conf / "minion.d/mine.conf").unlink()
    included = write(minion.conf / "minion.d/grains.conf", "grains: {rack: r1")
    assert f"{included} is not a valid" in minion.fail("saltutil.refresh_grains", wait=True)
    assert list(kept(minion)) == ["grains"]
    write(included, "grains: {rack: r1}")
    minion.call("saltutil.refresh_grains", wait=True)
    write(included, "grains:\n  - rack: r1")
    assert f"{included} does not hold" in minion.fail("saltutil.refresh_pillar", wait=True)
    assert minion.call("probe.grain", "rack") == "r1"
    minion.call("saltutil.refresh_modules")
    until(lambda: minion.call("probe.grain", "rack") is None)
    minion.call("saltutil.refresh_grains", wait=True)  # What it has lost, it cannot lose again.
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

    # It has no good pillar now. A waiting call that fails still changes nothing.
    master.write("top.sls", {"base": {"*": ["app", "other"]}}, tree="pillar")
    master.write("other.sls", "other: taken", tree="pillar")
    minion.fail("saltutil.refresh_pillar", wait=True)
    assert minion.call("probe.pillar", "other") is None
    minion.call("saltutil.refresh_pillar")
    until(lambda: minion.call("probe.pillar", "other") == "taken")


@pytest.mark.one_line(3006)
def test_a_call_fails_only_on_a_loss_however_it_came_to_wait(master, own, tmp_path):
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
    assert "no grain is lost by it: _grains/old.py is broken: the custom grain old." in minion.log()
    minion.call("grains.delkey", "role")
    assert minion.call("probe.grain", "role") is None
    for how in ({}, {"wait": True}):
        not_loaded = minion.call("saltutil.sync_all", details=True, **how)["not_loaded"]
        assert sorted(not_loaded) == ["grains.old", "modules.old"]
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


@pytest.mark.one_line(3007)
def test_an_unmet_expect_keeps_the_data_although_no_file_changes(resync, master, minion):
    master.pillar(password="p")
    timeout = minion.ample_timeout()
    master.pillar(other="new")
    write(minion.conf / "grains", "rack: r1")
    error = minion.fail("saltutil.refresh_pillar", expect="I@password:*", timeout=timeout)
    assert error.endswith("still unmet: I@password:*")
    assert minion.call("match.compound", "I@password:p and not I@other:* and not G@rack:*")


@pytest.mark.main
@pytest.mark.one_line(3007)
def test_the_option_fails_no_grain_whose_pillar_needs_the_next_one(resync, master, minion):
    pillar = """
        saltutil.wait: True
        value: good
        {% if grains.get('site') %}
        place: {{ grains['site'] }}-{{ grains['rack'] }}
        {% endif %}
        """
    master.write("app.sls", pillar, tree="pillar")
    minion.call("saltutil.refresh_pillar", wait=True)
    states = {
        "site": {"grains.present": [{"value": "s1"}]},
        "between": run("probe.pillar", "value"),
        "rack": {"grains.present": [{"value": "r1"}]},
        "after": run("probe.pillar", "place"),
    }
    master.deploy("run.sls", states)
    result = by_id(minion.call("state.apply", "run"))
    assert (returned(result["between"]), returned(result["after"])) == ("good", "s1-r1")
    assert "Going on, although saltutil.refresh_grains has failed: master" in minion.log()

    # The grain goes live as on stock Salt, on the master too, and the pillar is the last good one.
    minion.call("grains.delkey", "rack")
    assert minion.call("match.compound", "I@place:s1-r1 and G@site:s1 and not G@rack:r1")
    assert not minion.is_found_by("rack:r1") and "pillar" in kept(minion)
    # What the user calls by name is not on the side.
    assert "failed to render" in minion.fail("saltutil.refresh_grains")
