"""Each install route in brief. ``--route`` runs the whole suite over one of them."""

import shutil

import pytest

from tests.lab import SALT_RELEASE, Lab, own_files
from tests.lab.fleet import rollout, runner_files
from tests.lab.routes import Route, needs_git


def works(master, minion):
    master.pillar(value="live")
    master.deploy("run.sls", {"refresh": {"saltutil.refresh_pillar": []}})
    (state,) = minion.call("state.apply", "run").values()
    assert state["changes"] == {"pillar": ["value"]}
    assert minion.matches("I", "value:live")


@needs_git
@pytest.mark.one_line(3007)
@pytest.mark.main
def test_gitfs_serves_the_code_and_nothing_else():
    with Lab() as lab:
        route = Route("gitfs", lab)
        master = route.started(route.master())
        minion = lab.minion(master).start()
        ours = {f"{path.parent.name}/{path.name}" for path in [*own_files(), *runner_files()]}
        assert set(minion.call("cp.list_master")) == {*ours, "_modules/probe.py"}
        master.command("salt_run", "saltutil.sync_runners").value()
        result = rollout(master, "*").result().value
        if SALT_RELEASE >= (3006, 3):
            assert list(result["live"]) == [minion.id]
        else:
            assert "does not fit this Salt" in result["error"]
            minion.call("saltutil.sync_modules")
        works(master, minion)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("wheel", marks=pytest.mark.one_line(3008)),
        pytest.param("git-url", marks=[needs_git, pytest.mark.one_line(3006)]),
    ],
)
def test_pip(name):
    with Lab() as lab:
        route = Route(name, lab)
        assert route.installed.splitlines()[-1].split()[2:] == ["saltutil-wait-3.0.1"]
        assert "Requires: \n" in route.pip("show", "saltutil-wait")
        master = route.started(route.master())
        minion = lab.minion(master).start()
        works(master, minion)
        assert list(rollout(master, "*").value()["live"]) == [minion.id]
        assert list(minion.extmods.rglob("*saltutil*")) == []
        if name == "git-url":
            return

        def loaded_from():
            minion.call("saltutil.refresh_pillar", wait=True)
            return minion.call("saltutil.hook_status")["path"]

        master.serve(own_files())
        minion.call("saltutil.sync_all", wait=True)
        assert loaded_from() == str(minion.extmods / "modules" / "saltutil.py")
        shutil.rmtree(master.path("_modules"))
        master.clear_list_cache()
        minion.call("saltutil.sync_modules", wait=True)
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
    assert minion.call("file.remove", f"{folder}/modules") is True
    minion.deliver()
    works(master, minion)
