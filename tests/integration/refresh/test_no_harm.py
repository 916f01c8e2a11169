"""With the override installed, nothing is worse than with stock Salt."""

import contextlib
import os
import re

import pytest

from tests.lab import until
from tests.lab.states import by_id, edit, only, returned, run

FROM_OVERRIDE = "def ext_pillar(minion_id, pillar, *args): return {'derived': pillar.get('token')}"
NOISE = """
def make():
    for _ in range(300):
        __salt__["event.fire"]({"padding": "x" * 4000}, "noise")
"""


@pytest.fixture(scope="module")
def unusual(lab, route):
    """A minion of a master with a pillar cache, dynamic environments and ignored files."""
    master = route.master(pillar_cache=True, file_ignore_glob=["*/_modules/test_*.py"])
    master.configure(
        file_roots={"base": [str(master.path())], "__env__": [str(master.path(env="__env__"))]},
        pillar_roots={env: [str(master.path(env=env, tree="pillar"))] for env in ("base", "dev")},
    )
    master.write("top.sls", {"dev": {"*": ["app"]}}, tree="pillar", env="dev")
    master.write("app.sls", {"where": "dev"}, tree="pillar", env="dev")
    minion = lab.minion(route.started(master), pillarenv="base").start().deliver()
    yield minion
    minion.kill()
    master.kill()


@pytest.mark.one_line(3008)
def test_an_override_does_not_outlive_its_job(unusual):
    read = run("probe.pillar", "token")
    unusual.master.deploy("show.sls", {"read": read})
    unusual.master.deploy("job.sls", {"refresh": {"saltutil.refresh_pillar": []}, "read": read})

    def token(sls, **kwargs):
        return returned(by_id(unusual.call("state.apply", sls, pillarenv="dev", **kwargs))["read"])

    assert token("show") is None
    assert token("job", pillar={"token": "one-off"}) == "one-off"
    assert token("show") is None
    assert unusual.call("probe.pillar", "token") is None


@pytest.mark.one_line(3008)
def test_an_environment_never_gets_anothers_code(unusual):
    for env in ("blue", "green"):
        path = unusual.master.deploy("_modules/app.py", f"def says(): return {env!r}", env=env)
        os.utime(path, (1e9, 1e9))
    for env in ("blue", "green", "blue"):
        assert unusual.call("saltutil.sync_modules", saltenv=env, wait=True) == ["modules.app"]
        assert unusual.call("app.says") == env
    unusual.call("saltutil.sync_modules", wait=True)


@pytest.mark.one_line(3008)
def test_bystanders_fail_no_sync_and_stop_no_deleting(unusual):
    master = unusual.master
    master.write("_modules/test_tool.py", "")
    master.write("_modules/pack/__init__.py", "def says(): return 'works'")
    master.write("_modules/pack/templates/conf.py", "{% if x %}PORT = {{ port }}{% endif %}")
    master.path("_modules/dangling.py").symlink_to("nowhere")
    retired = master.deploy("_modules/retired.py", "")
    assert "modules.retired" in unusual.call("saltutil.sync_all", wait=True)["modules"]
    retired.unlink()
    assert "_modules/retired.py" in unusual.call("cp.list_master")
    assert unusual.call("saltutil.sync_all", wait=True, details=True)["removed"] == [
        "modules.retired"
    ]
    assert unusual.call("pack.says") == "works"


@pytest.mark.one_line(3008)
def test_a_waiting_call_goes_past_the_pillar_cache_unless_it_is_told_not_to(unusual):
    master = unusual.master
    master.deploy("sync.sls", {"sync": {"saltutil.refresh_grains": []}})
    master.write("app.sls", "a: [b", tree="pillar")
    unusual.fail("saltutil.refresh_pillar", wait=True)
    master.pillar(value="mended")
    unusual.call("saltutil.sync_all", wait=True)
    assert unusual.call("probe.pillar", "value") == "mended"

    master.pillar(value="newer")
    unusual.call("saltutil.refresh_pillar", wait=True, clean_cache=False)
    assert unusual.call("probe.pillar", "value") == "mended"
    unusual.call("saltutil.refresh_pillar", expect="I@value:newer", clean_cache=False)
    assert unusual.call("probe.pillar", "value") == "newer"
    for function in ("sync_all", "refresh_grains"):
        master.pillar(value=function)
        unusual.call(f"saltutil.{function}", wait=True)
        assert unusual.call("probe.pillar", "value") == function


@pytest.mark.one_line(3008)
def test_echoed_grains_are_no_change_and_ext_pillar_sees_the_override(lab, route, own):
    master = route.master(pillar_opts=True, ext_pillar=[{"derive": []}])
    master.write("pillar/derive.py", FROM_OVERRIDE, tree="code")
    master.configure(module_dirs=[str(master.path(tree="code"))])
    states = {"refresh": {"saltutil.refresh_pillar": []}, "read": run("probe.pillar", "derived")}
    master.write("run.sls", states)
    minion = own.minion(route.started(master))
    minion.call("saltutil.refresh_pillar", wait=True)
    result = by_id(minion.call("state.apply", "run", pillar={"token": "one-off"}))
    assert (result["refresh"]["changes"], returned(result["read"])) == ({}, "one-off")
    assert by_id(minion.call("state.apply", "run"))["refresh"]["changes"] == {}
    assert not any(minion.salt_call("saltutil.pending").value().values())


def writer(pipe):
    """Open a named pipe if it has a reader. A plain open would wait for one without a limit."""
    with contextlib.suppress(OSError):
        return os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w")
    return None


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


@pytest.mark.file_roots
@pytest.mark.one_line(3007)
def test_stock_sync_waits_and_spares_the_override(doomed, master, minion):
    master.pillar(saltutil={"stock_sync": True})
    minion.call("saltutil.refresh_pillar", wait=True)
    master.pillar(saltutil={"stock_sync": True}, value="new")
    master.deploy("_modules/tool.py", "def says(): return __pillar__['value']")
    before = master.requests()["_file_list"]
    details = minion.call("saltutil.sync_all", wait=True, details=True)
    assert master.requests()["_file_list"] - before > 15, "Salt lists once per module type"
    assert (details["synced"], details["removed"]) == (["modules.tool"], ["modules.doomed"])
    assert minion.call("tool.says") == "new"
    minion.call("saltutil.sync_all", saltenv="prod", wait=True)
    assert not (minion.extmods / "modules/tool.py").exists()
    assert (minion.extmods / "states/saltutil_refresh.py").exists()
    assert minion.call("saltutil.hook_status")["problems"] == []
    master.pillar()
    minion.call("saltutil.refresh_pillar", wait=True)
