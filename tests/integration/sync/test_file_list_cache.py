"""The master's cached file list never makes a waiting sync take half of a push."""

import json

import pytest

from tests.lab import REPO
from tests.lab.daemons import write, written
from tests.lab.routes import commit, needs_git, repository_url
from tests.lab.states import by_id, returned, run

FRESH = "def v(): return 'fresh'"


@pytest.fixture(scope="module")
def minion(lab, route):
    """Its master lacks our file server module, and lists its files once for all of these tests."""
    master = route.master(fileserver_list_cache_time=300)
    master.write("_modules/app.py", "def v(): return 'old'")
    master.write("_grains/where.py", "def site(): return {'site': 'old'}")
    master.write("_utils/kit/__init__.py", "")
    master.write("run.sls", "")
    minion = lab.minion(route.started(master)).start().deliver()
    yield minion
    minion.kill()
    master.kill()


def write_unlisted(minion, path, text):
    minion.master.write(path, text)
    assert path not in minion.call("cp.list_master", prefix="_")


@pytest.mark.main
def test_what_changed_code_calls_and_imports_comes_with_it_and_stays(minion):
    master = minion.master
    write_unlisted(minion, "_modules/called.py", "from kit import part\ndef v(): return part.V")
    master.write("_utils/kit/part.py", "from .deep import V")
    master.write("_utils/kit/deep.py", "V = 'new'")
    master.write("_modules/app.py", "def v(): return __salt__['called.v']()")
    master.write("_grains/_place.py", "NAME = 'new'")
    master.write("_grains/where.py", "import _place\ndef site(): return {'site': _place.NAME}")
    assert "modules.called" in minion.call("saltutil.pending")["modules"]
    minion.call("saltutil.sync_all", wait=True)
    assert (minion.call("app.v"), minion.call("probe.grain", "site")) == ("new", "new")

    # The list still lacks them. The next sync must not take them for retired, or leave them old.
    master.write("_utils/kit/deep.py", "V = 'newer'")
    assert minion.call("saltutil.sync_all", refresh=False)["utils"] == ["utils.kit.deep"]
    assert minion.call("saltutil.sync_all", wait=True, details=True)["removed"] == []
    assert minion.call("app.v") == "newer"


@pytest.mark.one_line(3006)
def test_what_expect_names_comes_in_the_first_attempt(minion):
    write_unlisted(minion, "_modules/expected.py", FRESH)
    before = minion.master.compiles()
    assert minion.call("saltutil.sync_all", expect="modules.expected")["modules"] == [
        "modules.expected"
    ]
    assert minion.master.compiles() - before == 2
    minion.master.path("_modules/expected.py").unlink()
    details = minion.call("saltutil.sync_all", wait=True, details=True)
    assert details["removed"] == ["modules.expected"]


@pytest.mark.main
def test_what_the_rest_of_the_job_uses_comes_too(minion):
    master = minion.master
    for name in ("used", "slotted", "asked", "compound"):
        master.write(f"_modules/{name}.py", FRESH)
    done = "def done(name): return {'name': name, 'result': True, 'changes': {}, 'comment': ''}"
    write_unlisted(minion, "_states/task.py", done)
    states = {
        "sync": {"saltutil.sync_all": [{"wait": True}]},
        "use": run("used.v"),
        "task": {"task.done": [{"name": "__slot__:salt:slotted.v()"}]},
        "unless": {"test.fail_without_changes": [{"unless": [{"fun": "asked.v"}]}]},
    }
    master.write("run.sls", states)
    result = by_id(minion.call("state.apply", "run"))
    assert returned(result["use"]) == result["task"]["name"] == "fresh"
    wait = [{"wait": True, "__kwarg__": True}]
    assert minion.call(["saltutil.sync_all", "compound.v"], wait, [])["compound.v"] == "fresh"


@pytest.mark.one_line(3007)
def test_a_name_that_the_minion_has_costs_no_request(minion):
    def requests(states):
        minion.master.write("run.sls", {"sync": {"saltutil.sync_all": [{"wait": True}]}, **states})
        before = minion.master.requests()
        minion.call("state.apply", "run")
        return (minion.master.requests() - before)["_file_hash_and_stat"]

    alone = requests({})
    virtual = {"cmd": run("cmd.which", "sh"), "user": run("user.info", "root")}
    assert requests({**virtual, "own": run("app.v"), "nop": {"test.nop": []}}) == alone


STATUS_LATER = """
    import json, os, pathlib, time

    def status(folder):
        pathlib.Path(folder, "begun").write_text("yes")
        while not os.path.exists(f"{folder}/go"):
            time.sleep(0.02)
        pathlib.Path(folder, "status").write_text(json.dumps(__salt__["saltutil.hook_status"]()))
"""


@needs_git
@pytest.mark.file_roots
def test_a_running_master_takes_the_module_and_lists_every_new_file(lab, route, own, tmp_path):
    remote = lab.root / "lists-remote"
    write(remote / "top.sls", "")
    master = route.master(
        fileserver_backend=["git", "roots"],
        gitfs_remotes=[{repository_url(remote): [{"base": "main"}]}],
        fileserver_list_cache_time=300,
        file_ignore_glob=["_modules/hidden.py"],
        fileserver_ignoresymlinks=True,
    )
    master.write("_modules/later.py", STATUS_LATER)
    master.start().command("salt_run", "fileserver.update").value()
    minion = own.minion(master)
    for _ in range(2 * master.config["worker_threads"]):
        minion.call("pillar.items")  # After this, a worker looks for no more modules by itself.
    assert minion.call("saltutil.hook_status")["file_lists"].startswith("cached")
    module = (REPO / "_fileserver/saltutil_lists.py").read_text()
    master.deploy("_fileserver/saltutil_lists.py", module)
    master.put_by_hand("fileserver/saltutil_lists.py", module)
    minion.call("pillar.items")  # Now one worker has it.
    for _ in range(3):
        assert minion.call("saltutil.hook_status")["file_lists"] == "fresh"
    minion.call("saltutil.sync_all", saltenv="base,prod", wait=True)

    master.write("_modules/fresh.py", "def v(): return 'fresh'\ndef w(): __salt__['hidden.v']()")
    master.write("_modules/calls.py", "def v(): __salt__['linked.v']()")
    master.write("_modules/hidden.py", FRESH)
    master.path("_modules/linked.py").symlink_to("fresh.py")
    master.write("_grains/rack.py", "def rack(): return {'rack': 'r7'}", env="prod")
    write(remote / "_modules/fetched.py", FRESH)
    commit(remote)
    master.command("salt_run", "fileserver.update").value()
    assert not any(minion.call("saltutil.sync_all", saltenv="base,prod", refresh=False).values())
    new = ["grains.rack", "modules.calls", "modules.fetched", "modules.fresh"]
    assert minion.call("saltutil.pending", saltenv="base,prod")["modules"] == new

    master.write("_modules/last.py", FRESH)
    before = master.requests()
    details = minion.call("saltutil.sync_all", saltenv="base,prod", wait=True, details=True)
    used = master.requests() - before
    assert sorted(details["synced"]) == [*new, "modules.last"]
    assert (used["_file_envs"], used["_file_list"]) == (1, 2)
    assert (minion.call("fetched.v"), minion.call("probe.grain", "rack")) == ("fresh", "r7")

    master.write("_modules/stocks.py", FRESH)
    minion.call("grains.setval", "saltutil", {"stock_sync": True}, refresh_pillar=False)
    minion.call("saltutil.refresh_grains", wait=True)
    assert minion.call("saltutil.sync_modules", saltenv="base", wait=True) == ["modules.stocks"]
    assert "ERROR" not in master.log()

    minion.begin("later.status", str(tmp_path))
    written(tmp_path / "begun")
    master.kill()
    (tmp_path / "go").touch()
    status = json.loads(written(tmp_path / "status"))
    assert (status["file_lists"].partition(":")[0], status["problems"]) == ("unknown", [])


@pytest.mark.file_roots
@pytest.mark.one_line(3006)
def test_hook_status_says_that_the_master_lacks_the_module(minion):
    status = minion.call("saltutil.hook_status")
    assert status["file_lists"].startswith("cached: the master has not loaded")
    assert status["problems"] == []
    assert "ERROR" not in minion.master.log()
