"""The shipped examples, run as they are."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import yaml

from tests.lab import REPO, SALT_LINE, until, written
from tests.lab.fleet import Fleet
from tests.lab.pushes import RELICS
from tests.lab.routes import needs_git

EXAMPLES = REPO / "examples"


@needs_git
@pytest.mark.one_line(3006)
def test_push_to_live(lab, own):
    fleet = Fleet(lab, "fleet")
    fleet.grow(3, pillarenv="base")
    fleet.grow(1, pillarenv="base", pillarenv_from_saltenv=True)
    commit = fleet.release("one")
    fleet.roll_out(f"{{batch: 3, commit: {commit}}}").value()
    jobs = [minion.begin("one.says") for minion in fleet.minions]
    assert [job.value() for job in jobs] == [["one", "tower-one"]] * 4

    # A branch: the daemon gets its code but keeps its own pillarenv; a job on it gets both.
    *others, tester = fleet.minions
    states = {"sync": {"module.run": [{"saltutil.sync_all": [{"saltenv": "dev"}, {"wait": True}]}]}}
    states["read"] = {"module.run": [{"branch.says": []}]}
    (fleet.work / "salt/try.sls").write_text(yaml.safe_dump(states, sort_keys=False))
    tester.call("cp.list_master", saltenv="dev")  # which the master then caches
    fleet.release("branch", "dev")
    fleet.roll_out(f"{{saltenv: dev, target: {tester.id}}}").value()
    assert tester.call("branch.says") == ["one", "tower-one"]
    *_, read = sorted(
        tester.call("state.apply", "try", saltenv="dev").values(), key=lambda s: s["__run_num__"]
    )
    assert read["changes"] == {"branch.says": ["branch", "tower-branch"]}
    assert tester.call("branch.says") == ["one", "tower-one"]

    assert "batch must be" in fleet.roll_out("{batch: 0}").error()

    down, broken, healthy = others
    down.kill()
    (broken.extmods / "modules" / "two.py").mkdir()
    fleet.release("two")
    result = fleet.roll_out("{batch: 25%}").result()
    (states,) = result.value["data"].values()
    failed = sorted(state["comment"] for state in states.values() if not state["result"])
    assert not result.ok
    assert [comment.split()[6] for comment in failed] == sorted([down.id, broken.id])
    assert healthy.call("two.says") == ["two", "tower-two"]

    fleet.bare.rename(fleet.bare.with_suffix(".gone"))
    result = fleet.roll_out(f"{{target: {healthy.id}, commit: {'a1' * 20}, timeout: 1}}").result()
    (states,) = result.value["data"].values()
    comments = {state["__id__"]: state["comment"] for state in states.values()}
    assert not result.ok
    assert comments["gitfs has the commit"].startswith("Timed out")
    assert comments["update git_pillar"].startswith("Timed out")
    assert "requisite failed" in comments["sync batch 1"]


@pytest.mark.one_line(3007)
def test_a_new_minion_is_right_on_its_first_run(lab, own, tmp_path):
    master = own.master(**yaml.safe_load((EXAMPLES / "master.d/reactor.conf").read_text()))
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
    lab.minion(master).launch()
    assert written(tmp_path / "out") == "hello web\n"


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
