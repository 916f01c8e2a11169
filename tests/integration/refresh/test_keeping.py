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


@pytest.mark.one_line(3006)
def test_a_grains_module_that_stops_importing_has_lost_its_grains(resync, master, minion):
    master.write("_grains/elsewhere.py", "import only_on_other_machines")
    master.deploy("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    minion.call("saltutil.sync_all", wait=True)
    master.write("_grains/rack.py", "import x\ndef rack(): return {'rack': 'r7'}")
    cause = "the grains could not be read: _grains/rack.py fails to import: No module named 'x'"
    assert cause in minion.fail("saltutil.sync_all", wait=True)
    assert minion.call("probe.grain", "rack") == "r7"
    minion.call("saltutil.sync_grains")
    until(lambda: minion.call("probe.grain", "rack") is None)
    # The loss was accepted, and the note that rack.py once gave that grain is no reason to refuse.
    details = minion.call("saltutil.sync_all", wait=True, details=True)
    assert details["not_loaded"]["grains.rack"] == "No module named 'x'"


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


@pytest.mark.one_line(3008)
def test_a_grain_that_cannot_be_sent_is_named(resync, master, minion):
    master.deploy("_grains/odd.py", "def odd(): return {'handle': object()}")
    assert "the grain handle holds a value" in minion.fail("saltutil.sync_all", wait=True)


def flaky(countdown):
    """Return an expression that is true at first, and false once the file *countdown* runs out."""
    path = f"__import__('pathlib').Path({str(countdown)!r})"
    return f"(lambda p: not p.exists() or p.write_text(p.read_text()[1:]))({path})"


@pytest.mark.one_line(3006)
def test_the_old_files_come_back_if_the_daemon_keeps_its_data(resync, master, minion, tmp_path):
    answers = tmp_path / "answers"
    flaky_grain = tmp_path / "grain"

    def push(version):
        master.write("_utils/kit.py", f"V = {version}")
        master.write("_modules/app.py", f"import kit\ndef v(): return [kit.V, {version}]")
        grain = f"import kit\ndef g(): return {flaky(flaky_grain)} and {{'g': kit.V}} or 1 / 0"
        master.deploy("_grains/g.py", grain)

    def live():
        seen = minion.call(["app.v", "probe.grain", "probe.pillar"], [], ["g"], ["password"])
        return list(map(seen.get, ["app.v", "probe.grain", "probe.pillar"]))

    def source(on_failure):
        code = f"#!py\ndef run(): return {flaky(answers)} and {{'password': 'p'}} or {on_failure}"
        master.write("app.sls", code, tree="pillar")

    source("1 / 0")
    push(1)
    minion.call("saltutil.sync_all", wait=True)
    push(2)
    master.write("_states/added.py", "")
    for countdown, function in ((answers, "sync_all"), (flaky_grain, "sync_utils")):
        countdown.write_text("..")  # It answers the trial, and nobody after that.
        assert "nothing was installed" in minion.fail(f"saltutil.{function}", wait=True)
        countdown.unlink()
        assert live() == [[1, 1], 1, "p"]
        assert not (minion.extmods / "states/added.py").exists()

    # This source fails without an error, first for the daemon alone and then for the trial too.
    source("{}")
    arguments = {"expect": "I@password:*", "timeout": 2 * minion.ample_timeout()}
    answers.write_text("..")
    assert "still unmet: I@password:*" in minion.fail("saltutil.sync_all", **arguments)
    assert live() == [[1, 1], 1, "p"]


@pytest.mark.one_line(3007)
def test_an_unmet_expect_keeps_the_data_although_no_file_changes(resync, master, minion):
    master.pillar(password="p")
    timeout = minion.ample_timeout()
    master.pillar(other="new")
    write(minion.conf / "grains", "rack: r1")
    error = minion.fail("saltutil.refresh_pillar", expect="I@password:*", timeout=timeout)
    assert error.endswith("still unmet: I@password:*")
    assert minion.call("match.compound", "I@password:p and not I@other:* and not G@rack:*")


@pytest.mark.one_line(3006)
def test_after_a_timeout_the_error_says_that_the_files_are_installed(resync, master, minion):
    timeout = 2 * minion.ample_timeout()
    master.deploy("_modules/app.py", "def v(): return 1")
    trial, daemon = master.relay.hold(), master.relay.hold()
    trial.open()
    job = minion.begin("saltutil.sync_all", wait=True, timeout=timeout)
    daemon.reached()
    assert job.error().endswith("may still land. The new files are installed")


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
