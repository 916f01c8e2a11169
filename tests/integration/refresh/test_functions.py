"""Every function waits; options, details, states and events for the master."""

import pytest
import yaml

from tests.lab import SALT_LINE, until
from tests.lab.daemons import write
from tests.lab.manual import example
from tests.lab.states import only

MASTERLESS_ONLY = {"sync_pillar", "sync_tops", "sync_wrapper"}


@pytest.mark.main
def test_every_refresh_and_sync_function_waits(master, minion):
    names = {name.partition(".")[2] for name in minion.call("sys.list_functions", "saltutil")}
    names = {name for name in names if "refresh" in name or name.startswith("sync_")}
    assert len(names) >= 24
    for name in sorted(names - MASTERLESS_ONLY):
        details = minion.call(f"saltutil.{name}", wait="yes", timeout="60", details=True)
        assert details["masters"] == {master.host: {"outcome": "fresh", "cause": None}}, name
    assert "masterless" in minion.fail("saltutil.sync_pillar", wait=True)


def test_mmodule_works_as_in_stock(minion):
    assert minion.call("saltutil.mmodule", "base", "test.arg_clean", "x")["args"] == ["x"]


@pytest.mark.one_line(3007)
def test_a_synced_matcher_is_live(resync, master, minion):
    master.deploy("_matchers/pcre_match.py", "def match(tgt, **kwargs): return tgt == '.*|magic'")
    assert minion.call("saltutil.sync_matchers", wait=True) == ["matchers.pcre_match"]
    assert minion.call("match.pcre", ".*") is False
    assert minion.matches("E", ".*|magic")


@pytest.mark.one_line(3006)
def test_refresh_modules_async_false_still_blocks(resync, minion):
    (minion.conf / "grains").write_text("rack: r3")
    assert minion.call("saltutil.refresh_modules", **{"async": False}) is True
    assert minion.call("probe.grain", "rack") == "r3"


@pytest.mark.one_line(3008)
def test_the_option_makes_existing_trees_wait(master, own, tmp_path):
    minion = own.minion(master, **yaml.safe_load(example("options")))
    master.write("app.sls", "place: in-{{ grains.get('rack') }}", tree="pillar")
    gate = master.relay.hold()
    job = minion.begin("grains.setval", "rack", "r9")
    gate.reached()
    assert minion.call("test.ping") and not job.done()
    gate.open()
    job.value()
    assert minion.matches("G", "rack:r9") and minion.matches("I", "place:in-r9")

    master.deploy("tree/file.txt", "content")
    master.deploy("top.sls", {"base": {"*": ["run"]}})
    recurse = {"file.recurse": [{"name": str(tmp_path)}, {"source": "salt://tree"}]}
    master.deploy("run.sls", {"reloads modules": recurse})
    with minion.tap() as bus:
        minion.call("state.apply")
        assert minion.call("saltutil.refresh_pillar", wait=False) is True
        until(lambda: b"pillar_refresh" in bus)
    assert b"module_refresh" in bus
    assert b"saltutil_wait/request" not in bus

    # The user has asked for this sync, so the run gets the pillar of the new grain.
    master.write("app.sls", "place: in-{{ grains.get('row') }}", tree="pillar")
    master.write("run.sls", "{{ pillar.place }} {{ grains.row }}: test.nop")
    for row, apply in enumerate((minion.begin, minion.salt_call)):
        master.deploy("_grains/row.py", f"def row(): return {{'row': {row}}}")
        result = apply("state.apply", "run", "sync_mods=all").value()
        assert only(result)["name"] == f"in-{row} {row}"


@pytest.mark.one_line(3006)
@pytest.mark.parametrize("function", ["refresh_grains", "refresh_modules"])
def test_old_style_module_run_passes_our_arguments_in_kwargs(master, minion, function):
    arguments = [{"name": f"saltutil.{function}"}, {"kwargs": {"wait": True, "details": True}}]
    master.deploy("run.sls", {"refresh": {"module.run": arguments}})
    assert only(minion.call("state.apply", "run"))["changes"]["ret"]["return"] is True


@pytest.mark.one_line(3008)
def test_the_manuals_last_state_leaves_the_daemon_current(master, minion):
    master.write("top.sls", {"base": {"*": ["last"]}})
    master.deploy("last.sls", example("last"))
    master.pillar(release="two")
    minion.call("state.apply")
    assert minion.call("pillar.get", "release") == "two" and minion.matches("I", "release:two")


@pytest.mark.one_line(3007)
def test_options_from_pillar_reach_a_plain_module_run(master, minion, tmp_path):
    master.pillar(value="one", saltutil={"wait": True})
    master.edit_refresh_use(tmp_path / "out", {"module.run": [{"name": "saltutil.refresh_pillar"}]})
    minion.call("state.apply", "run")
    assert (tmp_path / "out").read_text() == "edited\n"


@pytest.mark.main
@pytest.mark.one_line(3008)
def test_details(resync, master, minion):
    master.pillar(kept=1, edited=1, dropped=1)
    master.deploy("_modules/old.py", "")
    minion.call("saltutil.sync_all", wait=True)
    master.pillar(kept=1, edited=2, added=1)
    master.path("_modules/old.py").unlink()
    master.deploy("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    details = minion.call("saltutil.sync_all", wait=True, details=True)
    assert details.pop("return")["grains"] == ["grains.rack"]
    assert details.pop("seconds") > 0
    assert details == {
        "changed": {"pillar": ["added", "dropped", "edited"], "grains": ["rack"]},
        "synced": ["grains.rack"],
        "removed": ["modules.old"],
        "masters": {master.host: {"outcome": "fresh", "cause": None}},
    }


@pytest.mark.one_line(3007)
def test_pillar_state(master, minion):
    master.deploy("run.sls", {"refresh": {"saltutil.refresh_pillar": [{"timeout": 60}]}})
    master.pillar(key="secret-value", schedule={"job": {"function": "test.ping", "days": 9}})
    state = only(minion.call("state.apply", "run", test=True))
    assert state["result"] is None and {"key", "schedule"} <= set(state["changes"]["pillar"])
    assert minion.call("probe.pillar", "key") != "secret-value"
    state = only(minion.call("state.apply", "run"))
    assert {"key", "schedule"} <= set(state["changes"]["pillar"])
    assert "secret-value" not in str(state)
    assert only(minion.call("state.apply", "run"))["changes"] == {}
    state = only(minion.call("state.apply", "run", test=True))
    assert (state["result"], state["changes"]) == (True, {})
    master.pillar()
    minion.call("saltutil.refresh_pillar", wait=True)


@pytest.mark.one_line(3006)
def test_grains_state_with_requisites_and_volatile_grains(resync, master, minion):
    master.deploy(
        "_grains/clock.py",
        "import os, time\ndef clock(): return dict(now=int(time.time()), dice=os.urandom(8).hex())",
    )
    minion.call("saltutil.sync_all", wait=True)
    text = example("grains-state", {"/etc/salt/grains": minion.conf / "grains"})
    watchers = """
watching:
  saltutil.refresh_modules:
    - watch:
      - file: role
watcher:
  test.succeed_without_changes:
    - watch:
      - saltutil: reload grains
always:
  saltutil.refresh_grains: []
"""
    master.deploy("run.sls", text + watchers)
    first, second = (
        {state["__id__"]: state for state in minion.call("state.apply", "run").values()}
        for _ in range(2)
    )
    assert first["reload grains"]["changes"] == {"grains": ["role"]}
    assert first["watcher"]["changes"] and first["announce"]["changes"]
    assert first["watching"]["comment"] == "Refreshed the modules"
    assert "warnings" not in first["watching"]
    assert [name for name, state in second.items() if state["changes"]] == []


@pytest.mark.one_line(3006)
def test_a_failing_state_gives_the_cause(master, minion):
    pillar = str(master.path("app.sls", tree="pillar"))
    states = {
        "break": {"file.managed": [{"name": pillar}, {"contents": "a: [b"}]},
        "pillar": {"saltutil.refresh_pillar": []},
        "typo": {"saltutil.refresh_modules": [{"timeout": "soon"}]},
        "sync": {"saltutil.sync_modules": [{"wait": True}]},
    }
    master.deploy("run.sls", states)
    master.deploy("_modules/bad.py", "def (")
    result = minion.begin("state.sls", "run").result().value
    failed = {s["__id__"]: s["comment"] for s in result.values() if s["result"] is False}
    assert "Rendering SLS 'app' failed" in failed["pillar"]
    assert "timeout must be" in failed["typo"]
    assert "bad.py has a syntax" in failed["sync"]
    master.pillar()
    minion.call("saltutil.refresh_pillar", wait=True)


@pytest.mark.one_line(3006)
def test_an_orchestration_waits_for_the_event(master, minion):
    master.pillar(value="announced")
    master.deploy("orchestrate.sls", example("wait-for-event", {"web1": minion.id}))
    master.command("salt_run", "state.orchestrate", "orchestrate").value()
    assert minion.call("probe.pillar", "value") == "announced"


@pytest.mark.one_line(3007)
def test_a_reactor_hears_both_outcomes(lab, own, tmp_path):
    reactor = tmp_path / "react.sls"
    reactor.write_text(example("reactor", {"/var/log/refreshes": tmp_path / "heard"}))
    master = own.master(reactor=[{"salt/minion/*/refresh/*": [str(reactor)]}])
    minion = own.minion(master)
    heard = tmp_path / "heard"
    heard.touch()

    def after(count):
        until(lambda: len(heard.read_text().splitlines()) == count, "the reactor")
        return heard.read_text().splitlines()[-1]

    minion.call("saltutil.refresh_pillar", wait=True)
    gate = master.relay.hold()
    minion.call("saltutil.refresh_grains", notify_master=True)
    gate.reached()
    assert heard.read_text() == ""
    gate.open()
    assert after(1) == "saltutil.refresh_grains True None"
    minion.salt_call("saltutil.sync_all", "wait=True", "notify_master=True").value()
    assert after(2) == "saltutil.sync_all True None"
    minion.call("saltutil.sync_modules", saltenv="bsae", notify_master=True)
    assert after(3).startswith("saltutil.sync_modules False master 127.0.0.1 does not serve")
    master.write("app.sls", "a: [b", tree="pillar")
    minion.call("saltutil.refresh_pillar", notify_master=True)
    assert after(4).startswith("saltutil.refresh_pillar False the pillar failed to render")
    minion.fail("saltutil.refresh_pillar", wait=True, notify_master=True)
    assert "Rendering SLS 'app' failed" in after(5)


@pytest.mark.skipif(SALT_LINE < 3008, reason="resources came with 3008")
def test_refresh_resources_registers_with_the_master(master, minion):
    before = master.requests()["_register_resources"]
    assert minion.call("saltutil.refresh_resources", wait=True) is True
    assert master.requests()["_register_resources"] == before + 1


@pytest.mark.one_line(3006)
def test_the_manuals_details(doomed, master, minion):
    master.write("_modules/fresh.py", "")
    master.deploy("_modules/oracle_db.py", "import oracledb")
    (minion.conf / "grains").write_text("rack: r1")
    details = minion.call("saltutil.sync_modules", wait=True, details=True)
    shown = yaml.safe_load(example("details", {"salt.example.com": master.host}))
    assert details == {**shown, "seconds": details["seconds"]}


@pytest.mark.one_line(3008)
def test_the_manuals_way_to_catch_up(master, own):
    minion = own.minion(master)
    minion.kill()
    master.write("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    master.write("app.sls", "value: in-{{ grains['rack'] }}", tree="pillar")
    master.deploy("_modules/missed.py", "def v(): return 'arrived'")
    write(minion.conf / "minion.d/catch_up.conf", example("catch-up-config"))
    minion.start()
    until(lambda: minion.call("probe.pillar", "value") == "in-r7")
    assert minion.call("missed.v") == "arrived"


@pytest.mark.main
@pytest.mark.one_line(3006)
def test_a_field_that_is_removed_from_a_scheduled_job_is_gone(master, minion):
    def refresh(**fields):
        steady = {"function": "test.ping", "days": 9}
        master.pillar(schedule={"steady": steady, "job": {**steady, **fields}})
        changed = minion.call("saltutil.refresh_pillar", wait=True, details=True)["changed"]
        until(lambda: "_next_fire_time" in jobs()["job"], "the scheduler to take the job up")
        return changed["pillar"]

    def jobs():
        return minion.call("probe.schedule")

    refresh(splay=30, kwargs={"a": 1, "b": 2})
    timer = jobs()["steady"]["_next_fire_time"]
    assert refresh(splay=30, kwargs={"a": 1, "b": 2}) == []
    assert refresh(kwargs={"a": 1, "b": 2}) == ["schedule"] and jobs()["job"]["splay"] is None
    assert refresh(kwargs={"a": 1}) == ["schedule"] and jobs()["job"]["kwargs"] == {"a": 1}
    assert jobs()["steady"]["_next_fire_time"] == timer
    master.pillar()
    minion.call("saltutil.refresh_pillar", wait=True)
