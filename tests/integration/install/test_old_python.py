"""On a Python that is too old for the helpers, a minion stays a working stock minion."""

import shutil
import subprocess

import pytest

from tests.lab import REPO, Lab, own_files, until
from tests.lab.fleet import rollout, runner_files
from tests.lab.states import by_id, returned, run

NEEDS = "saltutil-wait needs Python 3.10 or later, and this minion has 3.6."


@pytest.fixture
def old_python():
    python = shutil.which("python3.6")
    if not python or subprocess.run([python, "-c", "import salt"], capture_output=True).returncode:
        pytest.skip("needs a python3.6 that has Salt on PATH; .ci/run shows how to get one")
    return python


@pytest.fixture
def lab():
    with Lab(packaged=True) as lab:
        yield lab


@pytest.mark.one_line(3006)
def test_python_3_6(lab, old_python):
    master = lab.master(relay=False, minimum_auth_version=0)  # Salt 3006.0 knows no newer one.
    master.serve([*own_files(), *runner_files()])
    master.start()
    master.command("salt_run", "saltutil.sync_runners").value()
    minion = lab.minion(master, saltutil={"wait": True}, acceptance_wait_time=1)
    minion.interpreter = old_python
    minion.environment["LAB_LEAN"] = ""
    minion.start().deliver()
    assert NEEDS in minion.call("saltutil.hook_status")["problems"][0]

    master.write("_modules/app.py", "def v(): return __pillar__.get('value')")
    master.write("top.sls", {"base": {"*": ["run"]}})
    master.deploy("run.sls", {"role": {"grains.present": [{"value": "web"}]}, "use": run("app.v")})
    master.pillar(value="new")
    assert minion.call("saltutil.sync_all")["modules"] == ["modules.app"]
    until(lambda: minion.call("app.v") == "new")
    assert returned(by_id(minion.call("state.apply"))["use"]) == "new"
    assert minion.call("saltutil.refresh_pillar") is True
    assert NEEDS in minion.log() and "Traceback" not in minion.log()

    subprocess.run([old_python, REPO / "_fileserver/saltutil_lists.py"], check=True)
    assert NEEDS in minion.fail("saltutil.refresh_pillar", wait=True)
    master.deploy("refresh.sls", {"now": {"saltutil.refresh_pillar": []}})
    assert NEEDS in minion.fail("state.apply", "refresh")
    assert NEEDS in rollout(master, minion.id).result().value["failed"][minion.id]
