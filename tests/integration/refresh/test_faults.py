"""Masters, daemons and callers that die or freeze."""

import signal

import pytest

from tests.lab import until, written

ENDLESS = "saltutil.refresh_pillar", "wait=True", "timeout=0"


def paused(minion, tmp_path, function, **kwargs):
    """Start a salt-call that has connected, and calls *function* once the test lets it go."""
    go = tmp_path / f"go-{function}"
    arguments = [f"{key}={value}" for key, value in kwargs.items()]
    command = minion.salt_call("probe.paused", go, f"saltutil.{function}", *arguments)
    until(go.exists)
    return command, go.unlink


@pytest.mark.one_line(3008)
def test_master_down_then_back(own, tmp_path):
    master = own.master()
    master.pillar(value="old")
    minion = own.minion(master)
    limit = f"timeout={minion.ample_timeout()}"
    sync, let_sync_go = paused(minion, tmp_path, "sync_all", wait=True, timeout=2)
    gate = master.relay.hold()
    # Without the master, salt-call could not hand its return in, so it runs as --local.
    refresh = minion.salt_call("--local", "saltutil.refresh_pillar", "wait=True", limit)
    gate.reached()
    master.kill()
    let_sync_go()
    assert "master 127.0.0.1" in refresh.error()
    report = written(tmp_path / "go-sync_all.result")
    assert "timed out after 2 s waiting for the sync from master 127.0.0.1" in report
    minion.lab.end(sync.process)
    assert (minion.extmods / "modules" / "probe.py").exists()

    master.pillar(value="new")
    master.start()
    minion.answers()
    # The lost request holds on for 60 s at a time, past this call's limit.
    assert minion.call("saltutil.refresh_pillar", wait=True, timeout=45) is True
    assert minion.call("probe.pillar", "value") == "new"
    assert minion.waiting() == 0


@pytest.mark.one_line(3006)
def test_without_wait_a_sync_stops_at_the_first_failure(own, tmp_path):
    master = own.master()
    minion = own.minion(master)
    minion.configure(
        request_channel_timeout=2, request_channel_tries=1, auth_tries=1, auth_timeout=2
    )
    _, let_go = paused(minion, tmp_path, "sync_all", saltenv="base")
    master.kill()
    let_go()
    report = written(tmp_path / "go-sync_all.result")
    assert "'modules': []" in report
    assert minion.log().count("could not sync") == 1
    assert (minion.extmods / "modules" / "probe.py").exists()


@pytest.mark.one_line(3006)
def test_daemon_killed_mid_wait(master, own):
    minion = own.minion(master)
    gate = master.relay.hold()
    call = minion.salt_call("--local", *ENDLESS)
    gate.reached()
    # A job that was forked after the caller subscribed keeps the daemon's sockets open.
    jid = minion.begin("test.sleep", 120).jid
    until((minion.root / "cache" / "proc" / jid).exists)
    minion.daemon().kill()
    assert "the minion daemon stopped or restarted" in call.error()
    assert minion.salt_call("--local", *ENDLESS).value() is True


@pytest.mark.one_line(3006)
def test_daemon_frozen(master, own):
    minion = own.minion(master)
    minion.daemon().send_signal(signal.SIGSTOP)
    error = minion.salt_call("saltutil.refresh_pillar", "wait=True", "timeout=2").error()
    assert "timed out after 2 s waiting for the minion daemon" in error
    minion.daemon().send_signal(signal.SIGCONT)
    assert minion.call("saltutil.refresh_pillar", wait=True) is True
    assert minion.call("probe.daemon")["schedule"] == []


@pytest.mark.one_line(3006)
def test_caller_killed_mid_wait(lab, master, minion):
    gate = master.relay.hold()
    call = minion.salt_call("--local", *ENDLESS)
    gate.reached()
    lab.end(call.process)
    gate.open()
    until(lambda: minion.waiting() == 0)
    assert minion.call("saltutil.refresh_pillar", wait=True) is True
