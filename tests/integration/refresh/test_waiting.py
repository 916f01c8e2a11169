"""A waiting call returns once the change is live, and otherwise fails with the cause."""

import re

import pytest

from tests.lab import until
from tests.lab.states import only

NOISE = """
def make():
    for _ in range(300):
        __salt__["event.fire"]({"padding": "x" * 4000}, "noise")
"""


@pytest.mark.main(wine=True)
def test_new_pillar_is_live_and_matches_after_one_compile(master, minion):
    master.pillar(role="web")
    before = master.compiles()
    assert minion.call("saltutil.refresh_pillar", wait=True) is True
    assert master.compiles() - before == 1
    assert minion.matches("I", "role:web")
    assert minion.call("probe.pillar", "role") == "web"


@pytest.mark.one_line(3006)
def test_refresh_grains_with_and_without_pillar(resync, master, minion):
    master.write("app.sls", "place: in-{{ grains.get('rack') }}", tree="pillar")
    (minion.conf / "grains").write_text("rack: r1")
    assert minion.call("saltutil.refresh_grains", wait=True, timeout=60) is True
    assert minion.matches("I", "place:in-r1")
    (minion.conf / "grains").write_text("rack: r2")
    assert minion.call("saltutil.refresh_grains", wait=True, refresh_pillar=False) is True
    assert minion.call("probe.grain", "rack") == "r2"
    assert minion.call("probe.pillar", "place") == "in-r1"


@pytest.mark.one_line(3008)
def test_without_wait_the_call_returns_first(master, minion):
    master.pillar(value="async")
    gate = master.relay.hold()
    assert minion.call("saltutil.refresh_pillar", wait="False") is True
    gate.reached()
    assert minion.call("probe.pillar", "value") != "async"
    gate.open()
    until(lambda: minion.call("probe.pillar", "value") == "async")


@pytest.mark.one_line(3007)
def test_render_error_fails_the_cli_module_run_and_salt_function(master, minion):
    call = {"saltutil.refresh_pillar": [{"wait": True}]}
    function = [{"name": "saltutil.refresh_pillar"}, {"tgt": minion.id}, {"kwarg": {"wait": True}}]
    pillar = str(master.path("app.sls", tree="pillar"))
    master.deploy("orchestrate.sls", {"refresh": {"salt.function": function}})
    master.deploy(
        "run.sls",
        {
            "break": {"file.managed": [{"name": pillar}, {"contents": "a: [b"}]},
            "refresh": {"module.run": [call]},
        },
    )
    cause = "the pillar failed to render: Rendering SLS"
    assert cause in minion.fail("state.apply", "run")
    cli = master.command("salt_main", minion.id, "saltutil.refresh_pillar", "wait=True")
    assert cause in cli.error()
    master.write("top.sls", {"base": {minion.id: ["app"]}}, tree="pillar")
    assert cause in master.command("salt_run", "state.orchestrate", "orchestrate").error()
    master.pillar()
    assert minion.call("saltutil.refresh_pillar", wait=True) is True


@pytest.mark.one_line(3008)
def test_bad_arguments_stop_before_anything_happens(master, minion):
    before = master.requests()
    assert "wait must be" in minion.fail("saltutil.sync_all", wait="maybe")
    assert "timeout must be" in minion.fail("saltutil.refresh_pillar", wait=True, timeout=-1)
    assert set(master.requests() - before) == {"_return"}


def test_good_calls_log_no_warning(master, minion):
    master.deploy("run.sls", {"refresh": {"saltutil.refresh_pillar": []}})
    log = minion.root / "logs" / "minion.log"
    before = len(log.read_text())
    for _ in range(6):
        minion.call("saltutil.refresh_pillar", wait=True)
    minion.call("saltutil.sync_all", wait=True)
    minion.call("state.apply", "run")
    warnings = re.findall(r".*\[(?:WARNING|ERROR|CRITICAL).*", log.read_text()[before:])
    # Stock 3007 logs this one for every job, half a minute after the job has returned.
    unexpected = [line for line in warnings if "failed to return the job information" not in line]
    if unexpected != warnings:
        # Such a job then closes Salt's own listener, and an event may be on its way to that.
        unexpected = [line for line in unexpected if "(stream closed)" not in line]
    assert unexpected == []


@pytest.mark.one_line(3008)
def test_a_busy_bus_does_not_cost_the_subscription(master, own):
    minion = own.minion(master, ipc_write_buffer=200_000)
    master.write("_modules/noise.py", NOISE)
    master.deploy("run.sls", {"refresh": {"saltutil.refresh_pillar": [{"timeout": 90}]}})
    minion.call("saltutil.sync_modules", wait=True)
    start, *gates = (master.relay.hold() for _ in range(3))
    start.open()
    job = minion.begin("state.apply", "run")
    for gate in gates:
        gate.reached()
    minion.call("noise.make")
    master.relay.open_gates()
    assert only(job.value())["result"] is True
