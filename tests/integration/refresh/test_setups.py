"""The same promise on every kind of minion."""

import getpass
import os
import subprocess

import pytest

from tests.lab import SALT_LINE, SALT_RELEASE, until, written
from tests.lab.daemons import free_port, listening, write
from tests.lab.proxies import started_proxy
from tests.lab.routes import run

WAIT = {"wait": True, "__kwarg__": True}


def keeps_the_promise(master, target, tmp_path):
    master.write("app.sls", "value: {{ grains.get('rack') }}", tree="pillar")
    for rack in ("r1", "r2"):
        master.deploy(
            "_grains/rack.py", f"__proxyenabled__ = ['*']\nrack = lambda: dict(rack={rack!r})"
        )
        assert target.call("saltutil.sync_all", wait=True)["grains"] == ["grains.rack"]
        assert target.matches("I", f"value:{rack}")
        assert target.call("probe.seen", "value")["opts"] == rack
    master.pillar(value="compound")
    result = target.call(["saltutil.refresh_pillar", "probe.pillar"], [WAIT], ["value"])
    assert result["probe.pillar"] == "compound"
    master.edit_refresh_use(tmp_path / "out")
    target.call("state.apply", "run")
    assert (tmp_path / "out").read_text() == "edited\n"
    assert target.call("probe.pillar", "value") == "edited"


@pytest.mark.main
@pytest.mark.one_line(3007)
def test_threads(master, own, tmp_path):
    master.deploy("_modules/tool.py", "def says(): return 1\ndef dropped(): return 1")
    # Before 3008, "resources" is an option like any other that a site may make up.
    minion = own.minion(master, multiprocessing=False, resources={"cpus": 2})
    assert minion.call("tool.dropped") == 1
    master.write("_modules/tool.py", "def says(): return 2")
    keeps_the_promise(master, minion, tmp_path)
    assert "not available" in minion.fail("tool.dropped")

    # A refresh by another job must not keep a prereq's dry run from a state that is loaded.
    act = """
        def act(name):
            with open(name, "a") as log:
                log.write("dry " if __opts__["test"] else "real ")
            return dict(name=name, result=True, changes={"acted": True}, comment="")
        """
    master.deploy("_states/mine.py", act)
    minion.call("saltutil.sync_states", wait=True)
    go, log = tmp_path / "go", tmp_path / "log"
    states = {
        "load": {"mine.act": [{"name": str(tmp_path / "first")}, {"order": 1}]},
        "pause": {"module.run": [{"probe.paused": [str(go), "test.ping"]}, {"order": 2}]},
        "before": {"test.nop": [{"prereq": [{"mine": "after"}]}]},
        "after": {"mine.act": [{"name": str(log)}]},
    }
    master.deploy("run.sls", states)
    job = minion.begin("state.apply", "run")
    until(go.exists)
    minion.call("saltutil.refresh_modules", wait=True)
    go.unlink()
    job.value()
    assert log.read_text() == "dry real "


@pytest.mark.one_line(3006)
def test_tcp_ipc_grains_cache_providers_and_no_scheduler(master, own, tmp_path):
    master.deploy("_modules/mine.py", "def says(): return 1")
    config = {"ipc_mode": "tcp", "grains_cache": True, "schedule": {"enabled": False}}
    minion = own.minion(master, providers={"tool": "mine"}, **config)
    keeps_the_promise(master, minion, tmp_path)
    master.write("_modules/mine.py", "def says(): return 2")
    assert minion.call("probe.around", "sync_modules", "a", then="tool.says")["then"] == 2
    with master.tap() as bus:
        assert minion.call("saltutil.refresh_pillar", notify_master=True) is True
        until(lambda: f"salt/minion/{minion.id}/refresh/complete".encode() in bus)


@pytest.mark.skipif(SALT_RELEASE < (3008, 6), reason="no earlier Salt has that token")
def test_a_request_without_the_ipc_token_is_ignored(master, own):
    forger = """
        import salt.utils.event
        def fire(tag, data):
            opts = {**__opts__, "ipc_write_token": "guessed"}
            with salt.utils.event.get_event("minion", opts=opts, listen=False) as bus:
                return bus.fire_event(data, tag)
        """
    master.deploy("_modules/forger.py", forger)
    minion = own.minion(master, ipc_mode="tcp")
    minion.call("saltutil.refresh_pillar", wait=True)
    before = master.compiles()
    request = {"id": "forged", "protocol": 1, "steps": ["pillar_refresh"]}
    assert minion.call("forger.fire", "saltutil_wait/request", request)
    until(lambda: "request event that lacks the minion's IPC token" in minion.log())
    assert (minion.waiting(), master.compiles()) == (0, before)


@pytest.mark.one_line(3008)
def test_spawned_jobs(lab, master, own, tmp_path):
    minion = lab.minion(master)
    minion.environment["LAB_SPAWN"] = "1"
    minion.start().deliver()
    keeps_the_promise(master, minion, tmp_path)
    assert minion.call("probe.daemon")["wrapped"] == 0, "the job was forked, not spawned"


@pytest.mark.one_line(3007)
def test_tcp_transport(own, tmp_path):
    master = own.master(transport="tcp")
    keeps_the_promise(master, own.minion(master), tmp_path)


@pytest.mark.one_line(3008)
def test_whitelist_modules(master, own):
    minion = own.minion(master, whitelist_modules=["saltutil", "test", "probe", "config"])
    master.pillar(value="allowed")
    master.deploy("_modules/unlisted.py", "def v(): return 1")
    details = minion.call("saltutil.sync_all", wait=True, details=True)
    assert details["not_loaded"] == {"modules.unlisted": "whitelist_modules leaves it out"}
    assert minion.call("probe.pillar", "value") == "allowed"


@pytest.mark.skipif(SALT_RELEASE < (3008, 7), reason="both settings came with 3008.7")
def test_whitelisted_functions_and_a_redacted_log(master, own):
    # Without a fork the trial is a fresh process, which has no log filter to begin with.
    allowed = ["saltutil", "test", "probe", "config", "tool.tell"]
    minion = own.minion(
        master, whitelist_modules=allowed, pillar_mask_output=True, multiprocessing=False
    )
    tool = """
        import logging
        def tell():
            __salt__["saltutil.sync_all"](wait=True)
            logging.getLogger(__name__).error("It is %s.", __pillar__["value"])
        """
    master.deploy("_modules/tool.py", tool)
    minion.call("saltutil.sync_all", expect="modules.tool")
    master.pillar(value="s3cr3t-value")
    # With new code to try, the job's pillar is compiled in another process.
    master.write("_returners/loud.py", "def __virtual__(): raise OSError(__pillar__['value'])")
    master.deploy("_modules/picky.py", "def __virtual__(): return __salt__['file.is_link']('/')")
    assert "picky" not in minion.fail("saltutil.sync_all", wait=True, timeout=120)
    assert "Exception raised when processing __virtual__" in minion.log()
    master.path("_returners/loud.py").unlink()
    master.clear_list_cache()
    minion.call("tool.tell")
    until(lambda: "It is " in minion.log())
    assert "s3cr3t-value" not in minion.log()


@pytest.mark.one_line(3007)
def test_non_root_minion(lab, master, own):
    minion = lab.minion(master)
    if os.geteuid() == 0:
        minion.configure(user="nobody")
        minion.launcher = [
            *("setpriv", "--reuid=nobody", "--clear-groups", "--regid=65534"),
            # Only so that it can read a Python that is installed under root's home.
            *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
        ]
        run("chown", "-R", "nobody", minion.root)
    minion.start().deliver()
    assert minion.daemon().uids().effective != 0
    master.pillar(value="unprivileged")
    minion.call("saltutil.sync_all", wait=True)
    assert minion.call("probe.pillar", "value") == "unprivileged"


@pytest.mark.one_line(3006)
def test_blackout(master, own):
    minion = own.minion(master)
    master.pillar(minion_blackout=True)
    minion.kill()
    minion.start()
    assert "blackout" in minion.fail("test.ping")
    master.pillar()
    assert minion.call("saltutil.refresh_pillar", wait=True) is True
    assert minion.call("test.ping")


@pytest.mark.one_line(3007)
def test_startup_states(master, own, tmp_path):
    minion = own.minion(master)
    master.pillar(value="one")
    master.edit_refresh_use(tmp_path / "out")
    minion.kill()
    minion.configure(startup_states="sls", sls_list=["run"])
    minion.start()
    assert written(tmp_path / "out") == "edited\n"
    assert minion.call("probe.pillar", "value") == "edited"


@pytest.mark.one_line(3008)
def test_a_call_waits_for_a_minion_that_is_not_ready(master, own):
    minion = own.minion(master)
    minion.kill()
    gate = master.relay.hold()
    minion.launch()
    gate.reached()
    master.pillar(value="after the start")
    with minion.tap() as bus:
        call = minion.salt_call("--local", "saltutil.refresh_pillar", "wait=True", "timeout=60")
        until(lambda: b"saltutil_wait/probe" in bus)
    gate.open()
    assert call.value() is True
    minion.answers()
    assert minion.call("probe.pillar", "value") == "after the start"


@pytest.mark.one_line(3006)
def test_masterless_daemon_never_reports_a_false_success(master, own):
    minion = own.minion(master)
    minion.kill()
    minion.configure(master_type="disable")
    minion.launch()
    until(
        lambda: minion.salt_call("--local", "saltutil.hook_status").value()["daemon"] == "running"
    )
    error = minion.salt_call("--local", "saltutil.refresh_pillar", "wait=True").error()
    assert "masterless (master_type: disable)" in error
    assert minion.salt_call("--local", "saltutil.refresh_modules", "wait=True").value() is True


@pytest.mark.skipif(SALT_LINE >= 3008, reason="on stock 3008.4 such a daemon never becomes ready")
@pytest.mark.one_line(3006)
def test_a_daemon_with_local_pillar_drops_old_keys_and_errors(route, master, own):
    master.pillar(dropped="yes")
    minion = route.local_minion(master).start().deliver()
    master.write("app.sls", "a: [b", tree="pillar")
    assert "failed to render" in minion.fail("saltutil.refresh_pillar", wait=True)
    master.pillar(value="repaired")
    assert minion.call("saltutil.refresh_pillar", wait=True) is True
    assert minion.call("pillar.raw") == {"value": "repaired", "schedule": {}}


@pytest.mark.one_line(3008)
def test_a_call_from_an_engine(lab, master, own, tmp_path):
    engine = f"""
        import pathlib, time
        def start():
            folder = pathlib.Path({str(tmp_path)!r})
            while not (folder / "go").exists():
                time.sleep(0.05)
            synced = __salt__["saltutil.sync_all"](wait=True)["modules"]
            (folder / "out").write_text(f"{{synced}} {{__salt__['tool.says']()}}")
            time.sleep(600)
        """
    master.deploy("_engines/caller.py", engine)
    minion = lab.minion(master, engines=[{"caller": {}}])
    minion.salt_call("saltutil.sync_all").value()
    minion.start()
    master.deploy("_modules/tool.py", "def says(): return __pillar__['value']")
    master.pillar(value="new")
    (tmp_path / "go").touch()
    assert written(tmp_path / "out") == "['modules.tool'] new"
    assert minion.call("tool.says") == "new"


@pytest.mark.one_line(3008)
def test_the_daemons_own_loop_never_blocks(master, own, tmp_path):
    beacon = f"""
        import pathlib
        from salt.exceptions import CommandExecutionError
        def validate(config): return True, ""
        def beacon(config):
            out = pathlib.Path({str(tmp_path / "beacon")!r})
            if not out.exists() and "saltutil.hook_status" in __salt__:
                default = __salt__["saltutil.refresh_modules"](notify_master=True)
                try:
                    __salt__["saltutil.refresh_pillar"](wait=True, timeout=0)
                except CommandExecutionError as exc:
                    out.write_text(f"{{default}} {{exc}}")
            return []
        """
    master.deploy("_beacons/caller.py", beacon)
    config = {"saltutil.wait": True, "run_schedule_jobs_in_background": False}
    with master.tap() as bus:
        minion = own.minion(master, beacons={"caller": [{"interval": 1}]}, **config)
        report = written(tmp_path / "beacon")
        until(lambda: f"salt/minion/{minion.id}/refresh/complete".encode() in bus)
    assert report.startswith("True saltutil.refresh_pillar cannot wait here")
    job = {"function": "saltutil.sync_all", "kwargs": {"wait": True, "timeout": 0}, "seconds": 1}
    minion.call("event.fire", {"func": "reload", "schedule": {"sync": job}}, "manage_schedule")
    until(lambda: "saltutil.sync_all cannot wait here" in minion.log())
    assert minion.call("saltutil.refresh_pillar") is True


@pytest.mark.one_line(3008)
def test_proxy_minion(lab, route, master, own, tmp_path):
    proxy = started_proxy(lab, route, "device", master, proxy={"proxytype": "dummy"})
    keeps_the_promise(master, proxy, tmp_path)

    # Its jobs run on the daemon's own modules. A highstate's sync must not wait there either.
    master.write("top.sls", {"base": {"*": ["run"]}})
    master.deploy("run.sls", {"nothing": {"test.nop": []}})
    with proxy.tap() as bus:
        proxy.call("state.apply")
        until(lambda: b"module_refresh" in bus)
    assert b"saltutil_wait/request" not in bus


@pytest.mark.one_line(3007)
def test_a_proxy_whose_own_grains_break_keeps_them(lab, route, master, own, tmp_path):
    module = f"""
        __proxyenabled__ = ["flaky"]
        def init(opts): return True
        def initialized(): return True
        def shutdown(opts): pass
        def grains(): return {{"model": open({str(tmp_path / "model")!r}).read()}}
        """
    write(tmp_path / "proxy/flaky.py", module)
    model = write(tmp_path / "model", "x1")
    config = {"proxy": {"proxytype": "flaky"}, "module_dirs": [str(tmp_path)]}
    proxy = started_proxy(lab, route, "flaky", master, **config)
    proxy.call("saltutil.refresh_grains")
    model.unlink()
    assert "the proxy's grains function raised" in proxy.fail("saltutil.refresh_grains")
    assert proxy.call("probe.grain", "model") == "x1"


@pytest.mark.parametrize(
    "jobs",
    [
        pytest.param("threads", marks=pytest.mark.one_line(3007)),
        pytest.param("forks", marks=pytest.mark.one_line(3008)),
    ],
)
def test_deltaproxy_refreshes_the_sub_proxy_that_was_asked(lab, route, master, own, jobs):
    ids = [f"sub1-{jobs}", f"sub2-{jobs}"]

    def pillar(value):
        proxy = {"proxytype": "deltaproxy", "ids": ids, "parallel_startup": jobs == "threads"}
        master.write("control.sls", {"proxy": proxy, "value": value}, tree="pillar")
        master.pillar(proxy={"proxytype": "dummy"}, value=value)

    master.write("top.sls", {"base": {jobs: ["control"], "sub*": ["app"]}}, tree="pillar")
    pillar("old")
    # On 3006.29 and 3007.16, stock Salt blocks for a minute here, waiting on its own loop.
    control = started_proxy(
        lab, route, jobs, master, metaproxy="deltaproxy", multiprocessing=jobs == "forks"
    )
    asked, other = (master.target(name) for name in ids)
    # In threads they share one saltutil module, and its __opts__ are those of the last to load it.
    for target in (asked, other):
        target.answers()
        target.call("saltutil.find_job", "0")
    pillar("new")
    assert asked.call("saltutil.refresh_pillar", wait=True) is True
    assert asked.matches("I", "value:new")
    values = [target.call("probe.pillar", "value") for target in (asked, other, control)]
    assert values == ["new", "old", "old"]
    assert control.call("saltutil.refresh_pillar") is True
    assert control.call("probe.pillar", "value") == "new"

    # From a thread, the proxy's connection cannot go into the trial.
    master.deploy("_modules/app.py", "def v(): return 'good'")
    assert asked.call("saltutil.sync_all", wait=True, timeout=120)["modules"] == ["modules.app"]
    master.write("_modules/app.py", "PORT = undefined")
    assert "nothing was installed" in asked.fail("saltutil.sync_all", wait=True, timeout=120)
    assert asked.call("app.v") == "good"


@pytest.mark.file_roots
@pytest.mark.skipif(not os.path.exists("/usr/sbin/sshd"), reason="needs an OpenSSH server")
@pytest.mark.one_line(3007)
def test_salt_ssh(lab, master, tmp_path):
    port, key = free_port(), tmp_path / "key"
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    options = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": key,
        "AuthorizedKeysFile": f"{key}.pub",
        "PidFile": "none",
        "StrictModes": "no",
        "PasswordAuthentication": "no",
        "Subsystem": "sftp internal-sftp",
        "SetEnv": f"PATH={os.path.dirname(lab.python)}:{os.defpath}",
    }
    config = write(tmp_path / "sshd_config", "".join(f"{k} {v}\n" for k, v in options.items()))
    host = {"host": "127.0.0.1", "port": port, "user": getpass.getuser(), "priv": str(key)}
    host.update(thin_dir=str(tmp_path / "thin"), grains={"roster": "kept"})
    host.update(set_path=f"{os.path.dirname(lab.python)}:$PATH")
    host.update(ssh_options=["StrictHostKeyChecking=no", f"UserKnownHostsFile={tmp_path}/known"])
    roster = write(tmp_path / "roster", {"target": host})
    master.pillar(value="shipped")
    master.deploy("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    master.deploy(
        "run.sls",
        {
            "before": {"module.run": [{"probe.grain": ["roster"]}]},
            "refresh": {"module.run": [{"saltutil.sync_all": [{"wait": True}, {"timeout": 0}]}]},
            "state": {"saltutil.refresh_grains": []},
            "custom": {"module.run": [{"probe.grain": ["rack"]}]},
            "read": {"module.run": [{"probe.pillar": ["value"]}, {"probe.grain": ["roster"]}]},
        },
    )
    sshd = subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", config])
    try:
        until(lambda: listening("127.0.0.1", port))
        ssh = "salt_ssh", f"--roster-file={roster}", f"--priv={key}", "target"
        call = "saltutil.refresh_pillar", "wait=True", "timeout=0", "details=True"
        assert master.command(*ssh, *call).value()["target"]["return"] is True
        master.command(*ssh, "saltutil.sync_all", "wait=True").value()
        result = master.command(*ssh, "state.apply", "run").value()["target"]
    finally:
        sshd.terminate()
        sshd.wait()
    changes = {state["__id__"]: state["changes"] for state in result.values()}
    assert changes["custom"] == {"probe.grain": "r7"}
    assert list((tmp_path / "thin").glob("**/extmods/grains/rack.py"))
    assert changes["before"] == {"probe.grain": "kept"}
    assert changes["read"] == {"probe.pillar": "shipped", "probe.grain": "kept"}
