"""On a Salt whose insides have changed, only the calls that rely on the changed part fail."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest
import salt

from tests.lab import REPO, SALT_RELEASE, own_files, until
from tests.lab.fleet import rollout, runner_files
from tests.lab.states import by_id, only, returned, run

pytestmark = pytest.mark.one_line(3008)
needs_3008_7 = pytest.mark.skipif(SALT_RELEASE < (3008, 7), reason="it edits that release's code")

FIRE = 'salt.utils.event.get_event("minion", opts=__opts__, listen=False).fire_event('
PILLAR_REFRESH = r"(def pillar_refresh\(self, force_refresh=False, clean_cache=False)"


def renamed(name):
    return "**/*.py", rf"{name}\b", f"{name}_renamed"


@pytest.fixture
def edit_salt(tmp_path):
    """Return a function that makes substitutions in a copy of Salt, and gives its environment."""

    def edit(*substitutions):
        copy = shutil.copytree(pathlib.Path(salt.__file__).parent, tmp_path / "salt")
        for files, pattern, replacement in substitutions:
            texts = {path: path.read_text(encoding="utf-8") for path in copy.glob(files)}
            paths = [path for path, text in texts.items() if re.search(pattern, text)]
            assert paths, pattern
            for path in paths:
                path.write_text(re.sub(pattern, replacement, texts[path]), encoding="utf-8")
        return {"PYTHONPATH": str(tmp_path)}

    return edit


@pytest.fixture
def edited(lab, master, own, edit_salt):
    """Return a function that starts a minion on such a copy."""

    def start(*substitutions):
        minion = lab.minion(master)
        minion.environment.update(edit_salt(*substitutions))
        return minion.start().deliver()

    return start


def problems(minion):
    return " ".join(minion.call("saltutil.hook_status")["problems"])


def waiting_refresh_works(master, minion):
    master.pillar(value="waited")
    assert minion.call("saltutil.refresh_pillar", expect="I@value:waited") is True
    assert minion.call("probe.pillar", "value") == "waited"


def plain_calls_work(master, minion):
    master.pillar(value="plain")
    master.deploy("_modules/tool.py", "def says(): return 'synced'")
    assert minion.call("saltutil.sync_modules") == ["modules.tool"]
    assert minion.call("saltutil.refresh_pillar") is True
    until(lambda: minion.call("probe.pillar", "value") == "plain")


def a_sync_spares_the_override(master, minion):
    master.deploy("_modules/other.py", "", env="prod")
    assert minion.call("saltutil.sync_all", saltenv="prod")["modules"] == ["modules.other"]
    assert not (minion.extmods / "modules/probe.py").exists()
    assert (minion.extmods / "states/saltutil_refresh.py").exists()
    assert minion.call("saltutil.hook_status")["problems"]


def test_the_core(edited, master):
    minion = edited(renamed("_run_as"))
    assert "no LazyLoader._run_as" in minion.fail("saltutil.refresh_pillar", wait=True)
    assert "_run_as in salt.loader.lazy, so every waiting call fails" in problems(minion)
    plain_calls_work(master, minion)

    # A call that only the option makes wait is stock's, so the pillar can turn the option off too.
    for option in (True, False):
        master.pillar(saltutil={"wait": option})
        assert minion.call("saltutil.refresh_pillar") is True
        until(lambda: minion.call("probe.pillar", "saltutil") == {"wait": option})  # noqa: B023
    assert re.search(r"ERROR.*refresh_pillar cannot wait.*no LazyLoader._run_as", minion.log())

    a_sync_spares_the_override(master, minion)
    minion.call("saltutil.sync_modules", saltenv="prod", extmod_blacklist="saltutil")
    assert not (minion.extmods / "modules/saltutil.py").exists()


def test_the_sync(edited, master):
    minion = edited(renamed("get_tops"))
    waiting_refresh_works(master, minion)
    assert minion.call("probe.around", "refresh_grains", "value")["pillar"] == "waited"
    for function, arguments in (("sync_all", {"wait": True}), ("pending", {})):
        assert "does not use get_tops" in minion.fail(f"saltutil.{function}", **arguments)
    plain_calls_work(master, minion)
    a_sync_spares_the_override(master, minion)


def test_the_trial_and_the_rest_of_the_job(edited, master):
    minion = edited(renamed("_process_virtual"), renamed("_init_kwargs"))
    waiting_refresh_works(master, minion)
    assert "_process_virtual" in minion.fail("saltutil.refresh_pillar", expect="modules.probe")
    master.pillar(value="refused")
    state = only(minion.begin("state.single", "saltutil.refresh_pillar", name="x").result().value)
    assert "does not use _init_kwargs" in state["comment"]
    assert minion.call("probe.pillar", "value") == "waited"


@needs_3008_7
def test_apply_resources_and_git(lab, own, edit_salt):
    names = ("check_pause", "_iter_resource_ids", "get_checkout_target")
    environment = edit_salt(*map(renamed, names))
    master = lab.master(relay=False)
    master.serve([*own_files(), *runner_files()])
    master.write("_modules/probe.py", (REPO / "tests/lab/probe.py").read_text())
    minion = lab.minion(master)
    for daemon in (master, minion):
        daemon.environment.update(environment)
        daemon.start()
    master.command("salt_run", "saltutil.sync_runners").value()
    assert list(rollout(master, "*").value()["live"]) == [minion.id]

    master.pillar(value="new")
    states = {
        "sync": {"saltutil.sync_all": [{"wait": True}]},
        "read": run("probe.pillar", "value"),
        "again": {"saltutil.apply": []},
    }
    master.deploy("run.sls", states)
    result = by_id(minion.begin("state.apply", "run").result().value)
    assert (result["sync"]["result"], returned(result["read"])) == (True, "new")
    assert "does not use check_pause" in result["again"]["comment"]

    master.pillar(value="refused", resources={"dummy": {"resource_ids": ["one"]}})
    assert "_iter_resource_ids" in minion.fail("saltutil.refresh_pillar", wait=True)
    assert minion.call("probe.pillar", "value") == "new"

    master.configure(ext_pillar=[{"git": []}])
    assert "get_checkout_target" in rollout(master, "*").result().value["error"]


def test_the_runner(lab, own, edit_salt):
    master = own.master(relay=False)
    master.serve(runner_files())
    master.command("salt_run", "saltutil.sync_runners").value()
    master.environment.update(edit_salt(renamed("_pki_minions"), renamed("_thread_return")))
    error = rollout(master, "*").result().value["error"]
    assert "no CkMinions._pki_minions" in error and "_thread_return" not in error


def test_an_argument_that_we_do_not_know_is_passed_on(edited, master):
    minion = edited(
        (
            "minion.py",
            PILLAR_REFRESH + r"\):",
            r'\1, reason=None):\n        log.info("Reason: %s", reason)',
        ),
        ("minion.py", r"(_minion.pillar_refresh\(\n)", r'\1reason="an event",'),
    )
    waiting_refresh_works(master, minion)
    assert problems(minion) == ""
    before = minion.log().count("Reason: an event")
    plain_calls_work(master, minion)
    assert minion.log().count("Reason: an event") == before + 1


@needs_3008_7
def test_one_command_says_what_would_stop_working(edit_salt):
    def check(**environment):
        command = [sys.executable, "-m", "saltutil_wait"]
        env = {**os.environ, **environment}
        return subprocess.run(command, cwd=REPO, env=env, capture_output=True, text=True)

    assert check().returncode == 0
    checked = check(
        **edit_salt(
            renamed("ipc_write_token"),
            ("modules/saltutil.py", r'__salt__\["event.fire"\]\(', FIRE),
            ("modules/saltutil.py", "saltutil._top_file_envs", "top_file_envs"),
            ("metaproxy/deltaproxy.py", "def thread_return", "def job"),
            ("transport/frame.py", '">I"', '"<I"'),
            ("state.py", "initial_pillar=None,\n        file_client", "file_client"),
            ("_logging/filters/pillar.py", "def register", "def add"),
        )
    )
    assert checked.returncode == 1
    for line in (
        "ipc_write_token, so every waiting call with ipc_mode: tcp fails",
        "event.fire, so every waiting call fails",
        "saltutil._top_file_envs, so a waiting call fails if its job goes on",
        "deltaproxy, so every waiting call on a proxy minion fails",
        "frames the events on the minion's bus in another way",
        "does not use initial_pillar=",
        "no register in salt._logging.filters.pillar",
    ):
        assert line in checked.stdout
