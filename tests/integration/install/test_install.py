"""Each install route in brief. ``--route`` runs the whole suite over one of them."""

import getpass
import pathlib
import re
import shutil

import pytest

from _modules.saltutil import __version__
from tests.lab import REPO, SALT_RELEASE, Lab, own_files
from tests.lab.daemons import write
from tests.lab.fleet import installer, rollout, shipped_files
from tests.lab.pushes import RELICS
from tests.lab.routes import Route, needs_git, repository_url, run
from tests.lab.states import by_id


def works(master, minion):
    master.pillar(value="live")
    master.deploy("run.sls", {"refresh": {"saltutil.refresh_pillar": []}})
    (state,) = minion.call("state.apply", "run").values()
    assert state["changes"] == {"pillar": ["value"]}
    assert minion.matches("I", "value:live")


def leave_bytecode_of_roots(master):
    """``salt-run -d`` loads every runner before it changes its user."""
    for cache in list(master.extmods.rglob("__pycache__")):
        shutil.rmtree(cache)
    master.command("salt_run", "-d", "saltutil.rollout").value()
    assert (master.extmods / "runners/__pycache__").owner() == getpass.getuser()


@pytest.mark.one_line(3006)
@pytest.mark.main
def test_from_stock_to_a_rollout_and_back():
    with Lab(packaged=True) as lab:
        master = lab.master(relay=False, extmod_whitelist={"runners": ["listed"]})
        by_hand = master.put_by_hand("runners/by_hand.py", "def here(): return True")
        for path, code in RELICS.items():
            master.write(path, code)
        minion = lab.minion(master.start()).start()
        minion.call("cp.list_master")  # Now the master has a list without our files.
        installer(master)
        leave_bytecode_of_roots(master)
        master.pillar(value="new")
        assert list(rollout(master, "*").value()["live"]) == [minion.id]
        assert minion.matches("I", "value:new")
        assert (master.extmods / "fileserver/saltutil_lists.py").exists()
        # The runner has outlived the master's own sync, although the whitelist leaves it out.
        master.pillar(value="newer")
        pending = rollout(master, "*", "test=True").value()["pending"]
        assert pending[minion.id]["pillar"] == ["value"]

        # The advice has to work on a guarded minion too.
        write(minion.conf / "grains", {"saltutil.keep_last_good": True})
        minion.call("saltutil.refresh_grains", wait=True)
        master.write("_modules/typo.py", "def (")
        leave_bytecode_of_roots(master)
        advice = re.search(r"run: salt '\*' (.*)", installer(master, "uninstall"))
        minion.call(*advice[1].split())
        assert "not available" in minion.fail("saltutil.hook_status")
        code = [str(path) for path in master.root.rglob("*") if path.suffix in (".py", ".pyc")]
        assert [path for path in code if "saltutil" in path or "rollout" in path] == []
        assert by_hand.exists()


def test_after_install_a_new_file_is_live_and_a_batch_stops_on_a_failure():
    with Lab(packaged=True) as lab:
        master = lab.master(relay=False, fileserver_list_cache_time=300)
        minion = lab.minion(master.start()).start()
        for _ in range(2 * master.config["worker_threads"]):
            minion.call("pillar.items")  # After this, a worker looks for no more modules by itself.
        installer(master)
        minion.deliver()
        master.write("_modules/fresh.py", "def v(): return 'fresh'")
        assert minion.call("saltutil.sync_all", wait=True)["modules"] == ["modules.fresh"]
        assert minion.call("fresh.v") == "fresh"

        def in_a_batch(function, **kwarg):
            call = {"name": function, "tgt": "*", "batch": 1, "failhard": True, "kwarg": kwarg}
            return {"salt.function": [{key: value} for key, value in call.items()]}

        steps = {
            "good": in_a_batch("saltutil.refresh_pillar", wait=True),
            "not ours": in_a_batch("test.exception"),
            "refused": in_a_batch("saltutil.sync_all", wait=True),
            "after": {"test.nop": []},
        }
        master.write("batches.sls", steps)
        master.write("_modules/fresh.py", "def (")
        result = master.command("salt_run", "state.orchestrate", "batches").result()
        (states,) = result.value["data"].values()
        results = {name: state["result"] for name, state in by_id(states).items()}
        assert (result.ok, results) == (False, {"good": True, "not ours": True, "refused": False})
        assert "So nothing was installed" in str(by_id(states)["refused"]["changes"])

        master.write("_modules/fresh.py", "")
        master.command("salt_run", "saltutil.sync_all").value()
        assert (master.extmods / "fileserver/saltutil_lists.py").exists()
        assert "saltutil_lists" not in master.log()


@pytest.mark.one_line(3008)
def test_files_of_roots_on_the_master_do_not_stop_a_rollout():
    with Lab(packaged=True) as lab:
        master = lab.master(relay=False)
        retired = master.write("_runners/retired.py", "def here(): return True")
        master.write("_modules/kept.py", "")
        minion = lab.minion(master.start()).launch()
        installer(master)
        minion.ready()
        rollout(master, "*").value()

        leave_bytecode_of_roots(master)  # It has the mode of its source, so only root can read it.
        write(master.extmods / "utils/only_for_root.py", "").chmod(0o600)
        write(master.extmods / "pillar/by_hand.py", "")
        retired.unlink()
        master.write("_modules/new.py", "")
        changes = rollout(master, "*").value()["master"]
        assert changes == {"synced": ["modules.new"], "removed": ["runners.retired"]}
        assert "is not available" in master.command("salt_run", "retired.here").result().value


@needs_git
@pytest.mark.one_line(3006)
def test_only_gitfs_with_an_old_tag_and_a_new_file():
    with Lab(packaged=True) as lab:
        site = lab.root / "site"
        retired = "_modules/_saltutil_retired.py"
        for path in own_files():
            write(site / path.relative_to(REPO), path.read_text())
        write(site / retired, "")
        url = repository_url(site, lab.user)
        run("git", "tag", "old", cwd=site)
        git = {"gitfs_remotes": [url], "gitfs_base": "main", "gitfs_provider": "gitpython"}
        master = lab.master(relay=False, fileserver_backend=["gitfs"], **git).start()

        def push():
            repository_url(site, lab.user)
            master.command("salt_run", "fileserver.update").value()
            master.clear_list_cache()

        master.command("salt_run", "fileserver.update").value()
        minion = lab.minion(master).start().deliver()
        assert (minion.extmods / retired[1:]).exists()
        (site / retired).unlink()
        push()
        before = master.requests()["_file_list"]
        minion.call("saltutil.sync_all", saltenv="base", refresh=False)
        assert not (minion.extmods / retired[1:]).exists()
        assert master.requests()["_file_list"] - before == 1

        assert "Left to do: serve _fileserver through gitfs too" in installer(master)
        master.kill()
        master.start()
        minion.answers()
        minion.call("cp.list_master")
        write(site / "_modules/fresh.py", "")
        repository_url(site, lab.user)
        master.command("salt_run", "fileserver.update").value()
        assert minion.call("saltutil.sync_all", wait=True)["modules"] == ["modules.fresh"]

        for folder in ("_modules", "_states"):
            shutil.rmtree(site / folder)
        write(site / "top.sls", "")
        push()
        left = "Left to do: take saltutil-wait out of gitfs, which still serves it in saltenv old."
        assert left in installer(master, "uninstall")
        run("git", "tag", "--delete", "old", cwd=site)
        write(site / "top.sls", "base: {}")
        push()
        assert "Left to do" not in installer(master, "uninstall")
        minion.call("saltutil.sync_all", wait=False)
        assert "not available" in minion.fail("saltutil.hook_status")


@needs_git
@pytest.mark.one_line(3007)
def test_with_only_gitfs_it_places_the_runner_and_says_what_is_left():
    with Lab(packaged=True) as lab:
        site = lab.root / "site"
        write(site / "top.sls", "")
        git = {"gitfs_remotes": [repository_url(site, lab.user)], "gitfs_base": "main"}
        master = lab.master(relay=False, fileserver_backend=["gitfs"], **git)
        printed = installer(master)
        assert "Left to do: serve _modules, _states, _runners and _fileserver" in printed
        assert "Left to do: restart salt-master" in printed
        runners = pathlib.Path(master.opts["extension_modules"], "runners")
        assert (runners / "saltutil_rollout.py").exists()
        assert list(master.path().rglob("*saltutil*")) == []

        write(site / "_modules/saltutil.py", "def mine(): pass")
        repository_url(site, lab.user)
        (master.root / "cache/proc").mkdir(exist_ok=True)  # as a master that has run leaves it
        master.command("salt_run", "fileserver.update").value()
        with pytest.raises(AssertionError, match=r"salt://_modules/saltutil\.py in gitfs"):
            installer(master)


@needs_git
@pytest.mark.one_line(3007)
@pytest.mark.main
def test_gitfs_serves_the_code_and_nothing_else():
    with Lab(packaged=True) as lab:
        route = Route("gitfs", lab)
        master = route.started(route.master())
        minion = lab.minion(master).start()
        ours = {str(path.relative_to(REPO)) for path in shipped_files()}
        assert set(minion.call("cp.list_master")) == {*ours, "_modules/probe.py"}
        needs_restart = "Left to do: restart salt-master" in installer(master)
        assert needs_restart == (SALT_RELEASE < (3006, 8))
        assert list(master.path().rglob("*saltutil*")) == []  # That would hide the copy in git.
        result = rollout(master, "*").result().value
        if SALT_RELEASE >= (3006, 3):
            assert list(result["live"]) == [minion.id]
        else:
            assert "does not support this Salt" in result["error"]
            minion.deliver()
        works(master, minion)
        lists = minion.call("saltutil.hook_status")["file_lists"]
        assert lists.startswith("cached" if needs_restart else "fresh")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("wheel", marks=pytest.mark.one_line(3008)),
        pytest.param("git-url", marks=[needs_git, pytest.mark.one_line(3006)]),
    ],
)
def test_pip(name):
    with Lab(packaged=True) as lab:
        route = Route(name, lab)
        assert route.installed.splitlines()[-1].split()[2:] == [f"saltutil-wait-{__version__}"]
        assert "Requires: \n" in route.pip("show", "saltutil-wait")
        master = route.started(route.master())
        minion = lab.minion(master).start()
        works(master, minion)
        assert list(rollout(master, "*").value()["live"]) == [minion.id]
        assert list(minion.extmods.rglob("*saltutil*")) == []
        assert minion.call("saltutil.hook_status")["file_lists"] == "fresh"
        if name == "git-url":
            return

        def loaded_from():
            minion.call("saltutil.refresh_pillar", wait=True)
            return minion.call("saltutil.hook_status")["path"]

        installer(master, folder=lab.root)
        minion.call("saltutil.sync_all", wait=True)
        assert loaded_from() == str(minion.extmods / "modules" / "saltutil.py")
        # With none served, the installer's copy of the runner works with pip's modules.
        shutil.rmtree(master.path("_modules"))
        assert rollout(master, "nobody").result().value["error"] == "no minion matches the target"
        installer(master, "uninstall", folder=lab.root)
        minion.call("saltutil.sync_all", wait=True)
        assert "site-packages" in loaded_from()
        route.pip("uninstall", "--yes", "saltutil-wait")
        assert "not available" in minion.fail("saltutil.hook_status")
        assert minion.call("saltutil.refresh_pillar") is True


@pytest.mark.file_roots
@pytest.mark.one_line(3007)
def test_recovery_from_a_broken_saltutil_py(master, own):
    minion = own.minion(master)
    (minion.extmods / "modules" / "saltutil.py").write_text("raise RuntimeError")
    assert "saltutil" in minion.fail("saltutil.sync_all")
    folder = minion.call("config.get", "extension_modules")
    assert minion.call("file.remove", f"{folder}/modules/saltutil.py") is True
    minion.deliver()
    works(master, minion)
