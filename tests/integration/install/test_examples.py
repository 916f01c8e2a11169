"""The shipped examples, run as they are."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import yaml

from tests.lab import REPO, SALT_LINE, Lab, own_files, until, written
from tests.lab.pushes import RELICS

EXAMPLES = REPO / "examples"


@pytest.fixture
def lab():
    with Lab(packaged=True) as lab:
        yield lab


def master_that_serves_it(lab, **config):
    master = lab.master(relay=False, **config)
    master.write("_modules/probe.py", (REPO / "tests/lab/probe.py").read_text())
    master.serve(own_files())
    return master.start()


@pytest.mark.one_line(3008)  # Its minions announce their start whenever they reconnect.
def test_a_new_minion_is_right_on_its_first_run_and_has_no_second(lab, tmp_path):
    reactor = yaml.safe_load((EXAMPLES / "master.d/reactor.conf").read_text())
    master = master_that_serves_it(lab, **reactor)
    for name in ("reactor/start.sls", "orch/first_run.sls"):
        master.deploy(name, (EXAMPLES / name).read_text())
    for path, code in RELICS.items():
        master.write(path, code)
    master.write("_modules/older.py", "print 'x'", env="prod")
    master.deploy("_grains/role.py", "def role(): return {'role': 'web'}")
    master.deploy("top.sls", "prod: {'G@role:web': [{{ grains['role'] }}]}\nbase: {'*': []}")
    master.write("app.sls", "greeting: hello {{ grains.get('role') }}", tree="pillar")
    managed = [{"name": str(tmp_path / "out")}, {"contents_pillar": "greeting"}]
    master.deploy("web.sls", {"use": {"file.managed": managed}}, env="prod")

    def runs_ended():
        jobs = master.root.glob("cache/jobs/*/*/*/return.p")
        return sum(b"runner.state.orchestrate" in path.read_bytes() for path in jobs)

    minion = lab.minion(master).launch()
    assert written(tmp_path / "out") == "hello web\n"
    until(lambda: runs_ended() == 1, "the first run to end")

    (tmp_path / "out").unlink()
    master.deploy("_modules/not_rolled_out.py", "")
    restarted = master if SALT_LINE >= 3008 else minion
    restarted.kill()
    restarted.start()
    until(lambda: runs_ended() > 1, "the second start event")
    assert not (tmp_path / "out").exists()
    assert not (minion.extmods / "modules/not_rolled_out.py").exists()


@pytest.mark.one_line(3008)
def test_a_first_run_deletes_nothing_and_waits_for_a_state_run(lab, tmp_path):
    master = master_that_serves_it(lab)
    master.write("orch/first_run.sls", (EXAMPLES / "orch/first_run.sls").read_text())
    master.write("_modules/only_prod.py", "def here(): return True", env="prod")
    master.write("web.sls", {str(tmp_path / "out"): "file.touch"}, env="prod")
    gate = tmp_path / "gate"
    master.write("slow.sls", f"{{% do salt['probe.paused']('{gate}', 'test.true') %}}a: test.nop")
    master.write("_modules/probe.py", master.path("_modules/probe.py").read_text(), env="prod")
    master.deploy("top.sls", "prod: {'*': [web]")
    minion = lab.minion(master).start()
    minion.call("saltutil.sync_modules", saltenv="prod")

    def first_run():
        pillar = f"pillar={{minion: {minion.id}}}"
        return master.command("salt_run", "state.orchestrate", "orch.first_run", pillar)

    error = first_run().error()
    assert minion.call("only_prod.here") is True
    assert "the top file" in error

    master.write("top.sls", "prod: {'*': [web]}")
    minion.begin("state.apply", "slow")
    until(gate.exists, "the other state run")
    command = first_run()

    def waits():
        return any(minion.root.glob("cache/queues/*/*/queued_*.p")) or command.process.poll()

    until(waits, "the delivery to be queued")
    minion.begin("state.apply", "slow", queue=True)  # This one gets in ahead of the highstate.
    gate.unlink()
    until(gate.exists, "the second state run")
    until(waits, "the highstate to be queued")
    gate.unlink()
    command.value()
    assert (tmp_path / "out").exists()

    # It looks new again, and yet no broken push is forced on it.
    minion.call("state.clear_cache")
    master.deploy("_modules/only_prod.py", "def here(:", env="prod")
    assert "has a syntax error" in first_run().error()
    assert minion.call("only_prod.here") is True


@pytest.fixture
def demo(lab):
    if SALT_LINE < 3008:
        pytest.skip("the README runs the demo on 3008")
    folder = lab.root / "demo"
    folder.mkdir()
    process = subprocess.Popen(
        [sys.executable, EXAMPLES / "demo.py"],
        env={**os.environ, "TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    yield process
    process.terminate()
    process.communicate()
    assert list(folder.iterdir()) == []
    folder.rmdir()


def test_the_demo(demo):
    out = " ".join(demo.communicate(timeout=400)[0].split())
    assert demo.returncode == 0
    assert "returns: True | returns: ERROR: timed out after 1 s" in out
    assert "returns: True | returns: ERROR: master 127.0.0.1: the pillar" in out
    assert out.count("exit code: 0 | exit code: 1") == 2
    assert "the next state writes: one | the next state writes: two" in out
    assert "next job gets: 'first.says' is | next job gets: hello" in out


def test_ctrl_c_leaves_nothing_of_the_demo(demo):
    parent = psutil.Process(demo.pid)
    until(lambda: len(parent.children(recursive=True)) > 6, every=0.2)
    family = parent.children(recursive=True)
    demo.send_signal(signal.SIGINT)
    assert demo.wait(60) == 1
    assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
