"""A waiting sync makes modules live, then the grains that they give, then the pillar."""

import pytest

from tests.lab.states import by_id, edit, returned, run


@pytest.mark.main(wine=True)
def test_code_then_grains_then_pillar(resync, master, minion):
    master.deploy("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    master.deploy("_modules/fresh.py", "def says(): return __pillar__['place']")
    master.write("app.sls", "place: in-{{ grains.get('rack') }}", tree="pillar")
    result = minion.call("saltutil.sync_all", wait=True)
    assert (result["grains"], result["modules"]) == (["grains.rack"], ["modules.fresh"])
    assert minion.matches("G", "rack:r7")
    assert minion.call("fresh.says") == "in-r7"


@pytest.mark.one_line(3007)
def test_sync_without_refresh_only_copies(resync, master, minion):
    master.deploy("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    before = master.compiles()
    result = minion.call("saltutil.sync_all", saltenv="base", wait=True, refresh=False)
    assert result["grains"] == ["grains.rack"]
    assert master.compiles() == before
    assert minion.call("probe.grain", "rack") is None


@pytest.mark.one_line(3006)
def test_a_masterless_sync_sees_what_the_previous_state_wrote(route, own):
    tree = route.master()  # never started: it only lends its folders
    minion = route.local_minion(tree)
    states = {
        "write": edit(tree.path("_modules/fresh.py"), "def v(): return 'seen'"),
        "sync": {"saltutil.sync_modules": [{"wait": True}]},
        "use": run("fresh.v"),
    }
    tree.write("run.sls", states)
    minion.salt_call("saltutil.sync_all").value()
    assert returned(by_id(minion.salt_call("state.apply", "run").value())["use"]) == "seen"


def test_an_unchanged_sync_lists_once_and_downloads_nothing(master, minion):
    before = master.requests()
    assert not any(minion.call("saltutil.sync_all", saltenv="base", refresh=False).values())
    used = master.requests() - before
    synced = len(list(minion.extmods.rglob("*.py")))
    assert used == {"_file_list": 1, "_file_hash": synced, "_return": 1}


@pytest.mark.one_line(3006)
def test_compiles_of_a_call(resync, master, minion):
    def compiles(*args, **kwargs):
        before = master.compiles()
        minion.call(*args, **kwargs)
        return master.compiles() - before

    master.write("_modules/linux.py", "def __virtual__(): return __grains__['kernel'] == 'Linux'")
    master.write("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    master.deploy("run.sls", {"sync": {"saltutil.sync_all": [{"wait": True}]}})
    assert compiles("saltutil.sync_all", wait=True) == 2
    master.pillar(value="new")
    assert compiles("saltutil.sync_all", wait=True) == 1
    master.write("_grains/rack.py", "def rack(): return {'rack': 'r8'}")
    assert compiles("state.apply", "run") == 1 + 2


@pytest.mark.file_roots
@pytest.mark.one_line(3007)
def test_stock_sync_waits_and_spares_the_override(doomed, master, minion):
    master.pillar(saltutil={"stock_sync": True})
    minion.call("saltutil.refresh_pillar", wait=True)
    master.pillar(saltutil={"stock_sync": True}, value="new")
    master.deploy("_modules/tool.py", "def says(): return __pillar__['value']")
    before = master.requests()["_file_list"]
    details = minion.call("saltutil.sync_all", wait=True, details=True)
    assert master.requests()["_file_list"] - before > 15, "Salt lists once per module type"
    assert (details["synced"], details["removed"]) == (["modules.tool"], ["modules.doomed"])
    assert minion.call("tool.says") == "new"
    minion.call("saltutil.sync_all", saltenv="prod", wait=True)
    assert not (minion.extmods / "modules/tool.py").exists()
    assert (minion.extmods / "states/saltutil_refresh.py").exists()
    assert minion.call("saltutil.hook_status")["problems"] == []
    master.pillar()
    minion.call("saltutil.refresh_pillar", wait=True)
