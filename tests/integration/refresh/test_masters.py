"""Minions with two masters."""

import signal

import pytest

from tests.lab import until, written

FRESH = {"outcome": "fresh", "cause": None}


@pytest.fixture
def second(own, master):
    return own.master(interface="127.0.0.2", publish_port=master.config["publish_port"])


def set_value(value, *masters):
    for master in masters:
        master.pillar(value=value)


@pytest.mark.one_line(3006)
def test_two_active_masters_one_slow(master, second, own):
    minion = own.minion(master, second)
    timeout = minion.ample_timeout()
    assert minion.call("probe.daemon")["schedule"] == []
    set_value("both", master, second)
    gate = second.relay.hold()
    job = minion.begin("saltutil.refresh_pillar", wait=True, details=True)
    gate.reached()
    until(lambda: minion.call("probe.pillar", "value") == "both")
    assert minion.call("test.sleep", 1) and not job.done()
    gate.open()
    assert job.value()["masters"] == {master.host: FRESH, second.host: FRESH}
    assert minion.via(second).call("probe.pillar", "value") == "both"

    second.relay.hold()
    error = minion.fail("saltutil.refresh_pillar", wait=True, timeout=timeout)
    assert f"refresh from master {second.host}, which is slow" in error


@pytest.mark.one_line(3008)
def test_two_active_masters_one_dead(master, second, own, tmp_path):
    minion = own.minion(second, master)
    timeout = minion.ample_timeout()
    live = minion.via(master)

    def cause(**kwargs):
        details = live.call("saltutil.refresh_pillar", wait=True, details=True, **kwargs)
        assert details["masters"][master.host] == FRESH
        return details["masters"][second.host]["cause"]

    second.signal(signal.SIGSTOP)
    assert cause(timeout=timeout) == "it was silent until the timeout"
    assert cause(timeout=0) == "it has been silent since an earlier call"
    second.kill()
    set_value("survivor", master)
    (minion.conf / "grains").write_text("role: web")
    assert "it is down" in cause(timeout=0)
    assert live.call("probe.pillar", "value") == "survivor"
    assert f"Master {second.host} was left out" in minion.log()
    assert minion.salt_call("--local", "saltutil.refresh_pillar", "wait=True").value() is True

    kwargs = {"wait": True, "timeout": 0}
    job = {"function": "saltutil.refresh_pillar", "kwargs": kwargs, "days": 9, "run_on_start": True}
    job.update(returner="rawfile_json", return_kwargs={"filename": str(tmp_path / "out")})
    live.call("event.fire", {"func": "reload", "schedule": {"refresh": job}}, "manage_schedule")
    assert '"return": true' in written(tmp_path / "out")

    set_value("back", master, second)
    second.start()
    minion.answers()
    assert minion.call("match.grain", "role:web")
    assert cause() is None
    assert minion.call("probe.pillar", "value") == "back"


@pytest.mark.one_line(3007)
def test_a_master_that_never_answered_is_named(lab, master, own):
    absent = lab.master(interface="127.0.0.2")
    minion = lab.minion(master, absent).launch().ready([master])
    minion.deliver()
    masters = minion.call("saltutil.refresh_pillar", wait=True, details=True)["masters"]
    assert masters[master.host] == FRESH
    assert masters[absent.name]["outcome"] == "unreachable"


@pytest.mark.one_line(3007)
def test_failover(lab, own):
    master = own.master(relay=False)
    ports = {key: master.config[key] for key in ("publish_port", "ret_port")}
    second = own.master(relay=False, interface="127.0.0.2", **ports)
    minion = lab.minion(
        second,
        master,
        master=[second.host, master.host],
        master_type="failover",
        master_alive_interval=2,
        auth_timeout=2,
        auth_tries=1,
        retry_dns=0,
    )
    minion.launch().ready([second])
    minion.deliver()
    set_value("before", second)
    minion.call("saltutil.refresh_pillar", wait=True)
    assert minion.call("probe.pillar", "value") == "before"
    second.kill()
    survivor = minion.via(master)
    survivor.answers()
    set_value("after", master)
    details = survivor.call("saltutil.refresh_pillar", wait=True, details=True)
    assert details["masters"] == {master.host: FRESH}
    assert survivor.call("probe.pillar", "value") == "after"
