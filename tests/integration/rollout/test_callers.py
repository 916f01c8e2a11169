"""Each way of calling the runner, on one real master."""

import contextlib
import getpass
import json
import os
import shutil
import subprocess

import pytest
import salt.runner
import salt.utils.event
import yaml

from tests.lab import REPO, Lab, own_files, until
from tests.lab.daemons import free_port, listening
from tests.lab.fleet import recipe, runner_dirs
from tests.lab.manual import example
from tests.lab.packaged import USER

OWN_USER = USER or getpass.getuser()
REFUSAL = "in the master option saltutil.rollout_callers"


@pytest.fixture(scope="module")
def minion():
    with Lab(packaged=True) as lab:
        master = lab.master(
            relay=False,
            runner_dirs=runner_dirs(lab),
            timeout=3,  # With the next, how long a minion that is down is awaited.
            gather_job_timeout=3,
            netapi_enable_clients=["runner"],
            rest_cherrypy={"host": "127.0.0.1", "port": free_port(), "disable_ssl": True},
            sharedsecret="lab",
            external_auth={"sharedsecret": {"*": [{"@runner": ["saltutil.*", "state.*"]}]}},
            peer_run={".*": ["saltutil.rollout"]},
            reactor=[{f"lab/{name}": [f"salt://{name}.sls"]} for name in ("direct", "indirect")],
            **yaml.safe_load(example("rollout-callers")),
            **yaml.safe_load(example("rollout-acl")),
        )
        master.serve(own_files())
        master.write("direct.sls", "go: {runner.saltutil.rollout: [{args: [{target: nobody}]}]}")
        master.write("indirect.sls", "go: {runner.state.orchestrate: [{args: [{mods: orch}]}]}")
        master.write("orch.sls", "go: {salt.runner: [{name: saltutil.rollout}, {target: nobody}]}")
        yield lab.minion(master.start()).start().deliver()


@contextlib.contextmanager
def rollouts(master):
    """Give a function that waits for the next rollout, and returns its error and its jobs."""
    with salt.utils.event.get_master_event(master.opts, master.opts["sock_dir"]) as bus:

        def next_one():
            jobs = []
            while event := bus.get_event(120, full=True):
                tag, data = event["tag"], event["data"]
                if tag.startswith("salt/job/") and tag.endswith("/new"):
                    jobs.append(data["fun"])
                elif tag.endswith("/ret") and data.get("fun") == "runner.saltutil.rollout":
                    return data["return"]["error"], jobs
            raise AssertionError("no rollout ended")

        yield next_one


def through_eauth(master, user, function="saltutil.rollout", **arguments):
    login = {"eauth": "sharedsecret", "username": user, "password": "lab"}
    with rollouts(master) as ended:
        salt.runner.RunnerClient(master.opts).cmd_async({"fun": function, **login, **arguments})
        return ended()


@pytest.mark.one_line(3008)
@pytest.mark.parametrize("user", ["ann", "Reactor", OWN_USER])
def test_an_eauth_user_who_is_not_listed_gets_nothing_done(minion, user):
    master = minion.master
    master.write("_modules/unfetched.py", "")
    error, jobs = through_eauth(master, user, target="*", test=True, expect="I@db:password:a*")
    assert f"list '{user}' {REFUSAL}" in error
    assert jobs == []
    assert list(master.root.rglob("modules/unfetched.py")) == []


@pytest.mark.one_line(3008)
def test_nor_through_an_orchestration(minion):
    assert REFUSAL in through_eauth(minion.master, "Reactor", "state.orchestrate", mods="orch")[0]


@pytest.mark.one_line(3008)
def test_a_listed_user_rolls_out_and_then_needs_its_own_option(minion):
    master = minion.master
    assert through_eauth(master, "ci-web", target="*")[0] is None
    assert "then would let" in through_eauth(master, "ci-web", target="*", then="test.ping")[0]
    error, jobs = through_eauth(master, "deploy", target="*", then="test.ping")
    assert (error, jobs[-1]) == (None, "test.ping")


@pytest.mark.one_line(3008)
def test_peer_run_is_not_the_masters_own(minion):
    assert REFUSAL in minion.call("publish.runner", "saltutil.rollout", arg=["*"])["error"]


# On every line, since it leans on how Salt builds its reactor.
@pytest.mark.parametrize("reaction", ["direct", "indirect"])
def test_the_reactor_needs_no_listing_and_a_namesake_does(minion, reaction):
    with rollouts(minion.master) as ended:
        minion.call("event.send", f"lab/{reaction}")
        assert ended()[0] == "no minion matches the target"
    assert REFUSAL in through_eauth(minion.master, "Reactor", target="*")[0]


# On every line, since it leans on how Salt's client names its user.
def test_salt_run_needs_no_listing_and_keeps_to_the_acl_of_its_user(minion, tmp_path):
    master = minion.master
    touch = {"file.touch": [str(tmp_path / "touched")]}

    def as_ann(*arguments):
        return master.command("salt_run", *arguments, SUDO_USER="ann").result().value

    result = as_ann("saltutil.rollout", "*", f"then={json.dumps(touch)}")
    assert "could not be published" in result["failed"][minion.id]
    assert result["then"][minion.id] == [{"function": "file.touch", "passed": None}]

    def step(**more):
        return {"salt.runner": [{"name": "saltutil.rollout"}, {"kwarg": {"target": "*", **more}}]}

    master.deploy("twice.sls", {"plain": step(), "with then": step(then=touch)})
    (states,) = as_ann("state.orchestrate", "twice")["data"].values()
    assert {each["__id__"]: each["result"] for each in states.values()} == {
        "plain": True,
        "with then": False,
    }
    assert not (tmp_path / "touched").exists()


needs_a_shell = pytest.mark.skipif(
    not all(map(shutil.which, ("bash", "curl", "jq"))), reason="the recipes need curl and jq"
)


def passes(script, folder, **environment):
    shell = subprocess.run(
        ["bash", "-c", script], cwd=folder, env={**os.environ, **environment}, timeout=120
    )
    return shell.returncode == 0


@needs_a_shell
@pytest.mark.one_line(3006)
def test_the_manuals_recipe_for_salt_run(minion, tmp_path):
    master = minion.master
    launch = f"{master.lab.python} {REPO}/tests/lab/launch.py salt_run -c {master.conf}"

    def runs(target, runner="saltutil.rollout", **environment):
        script = recipe("ci-salt-run").replace("salt-run", launch).replace("5%", "50%")
        script = script.replace("web*", target).replace("saltutil.rollout", runner)
        return passes(script, tmp_path, **{**master.lab.environment, **environment})

    assert runs(f"L@{minion.id},down")
    assert list(json.loads((tmp_path / "rollout.json").read_text())["no_answer"]) == ["down"]
    assert not runs("nobody")
    assert not runs(minion.id, SUDO_USER="not-in-the-acl")
    assert not runs(minion.id, runner="saltutil.not_installed")
    assert not passes("salt-run() { :; }\n" + recipe("ci-salt-run"), tmp_path)


@needs_a_shell
@pytest.mark.one_line(3008)
def test_the_manuals_recipe_for_salt_api(minion, tmp_path):
    master = minion.master
    port = master.config["rest_cherrypy"]["port"]
    names = {"https://salt.example.com:8000": f"http://127.0.0.1:{port}", '"pam"': '"sharedsecret"'}

    def runs(password="lab", **changes):
        script = recipe("ci-salt-api")
        for shown, real in {**names, "web*": minion.id, **changes}.items():
            assert shown in script
            script = script.replace(shown, real)
        return passes(script, tmp_path, SALT_PASSWORD=password, no_proxy="127.0.0.1")

    api = master.lab.spawn("salt_api", f"-c{master.conf}", output=subprocess.DEVNULL)
    try:
        until(lambda: listening("127.0.0.1", port), "salt-api")
        assert runs()
        assert not runs(password="wrong")
        assert not runs(**{"ci-web": "ann"})
        with rollouts(master) as ended:
            assert not runs(**{"3600": "0.01"})
            assert ended()[0] is None  # The rollout has gone on without its caller.
    finally:
        master.lab.end(api)
    assert not runs()
