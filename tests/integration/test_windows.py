"""What only a Windows minion shows. ``tox -e windows`` runs these and the main behaviours."""

import contextlib

import pytest

from tests.lab.states import by_id, returned, run

pytestmark = pytest.mark.windows

# A reader as Python and most other programs are: it lets others write, but not delete or rename.
HOLD = "import sys, time; file = open(sys.argv[1]); print('open', flush=True); time.sleep(900)"
DISPATCH = """
import win32com.client

def count():
    return win32com.client.Dispatch("Scripting.Dictionary").Count
"""


def says(word):
    return f"def says(): return {word!r}"


def modules(minion):
    """Name the synced modules of the test, spelt as the folder has them."""
    names = (path.name for path in minion.extmods.glob("modules/*.py"))
    return sorted(name for name in names if "saltutil" not in name and name != "probe.py")


@contextlib.contextmanager
def held_open(minion, path):
    holder = minion.python("-c", HOLD, path)
    try:
        assert holder.stdout.readline().strip() == "open"
        yield
    finally:
        minion.lab.end(holder)


def test_it_is_a_windows_minion(minion):
    assert minion.call("probe.grain", "kernel") == "Windows"
    assert minion.call("saltutil.hook_status")["problems"] == []


def test_names_that_differ_only_in_case_stop_nothing_else(resync, master, minion):
    master.write("_modules/Twin.py", says("upper"))
    master.write("_modules/twin.py", says("lower"))
    master.write("_modules/zebra.py", says("zebra"))
    master.deploy("_returners/later.py", "")
    result = minion.call("saltutil.sync_all", refresh=False)
    assert "modules.zebra" in result["modules"]
    assert result["returners"] == ["returners.later"]
    assert [name.lower() for name in modules(minion)] == ["twin.py", "zebra.py"]
    assert "overt" not in minion.log()


@pytest.mark.parametrize("wait", [False, True], ids=["plain", "waiting"])
def test_a_module_that_another_process_holds_open_is_updated(resync, master, minion, wait):
    for name in "az":
        master.deploy(f"_modules/{name}.py", says("old"))
    minion.call("saltutil.sync_modules", refresh=False)
    for name in "az":
        master.deploy(f"_modules/{name}.py", says("new"))
    with held_open(minion, minion.extmods / "modules/a.py"):
        assert minion.call("saltutil.sync_modules", wait=wait) == ["modules.a", "modules.z"]
    assert minion.call(["a.says", "z.says"], [], []) == {"a.says": "new", "z.says": "new"}


def test_a_module_that_is_renamed_in_case_only_is_live(resync, master, minion):
    old = master.deploy("_modules/Renamed.py", says("here"))
    minion.call("saltutil.sync_modules", refresh=False)
    old.rename(old.with_name("renamed.py"))
    master.clear_list_cache()
    minion.call("saltutil.sync_modules", wait=True)
    assert modules(minion) == ["renamed.py"]
    assert minion.call("renamed.says") == "here"


def test_a_virtual_that_uses_com(resync, master, minion):
    master.deploy("_modules/com.py", DISPATCH + "def __virtual__(): return count() == 0")
    assert "not_loaded" not in minion.call("saltutil.sync_modules", wait=True, details=True)
    assert minion.call("com.count") == 0


def test_a_grain_that_uses_com(resync, master, minion):
    grain = DISPATCH.replace("count", "_count") + "def com(): return {'com': _count()}"
    master.write("_grains/com.py", grain)
    states = {"sync": {"saltutil.sync_grains": [{"wait": True}]}, "read": run("probe.grain", "com")}
    master.deploy("run.sls", states)
    assert returned(by_id(minion.call("state.apply", "run"))["read"]) == 0
    assert minion.call("saltutil.pending")["grains"] == []


def test_three_syncs_at_once(resync, master, minion):
    # So many that the syncs overlap, and the plain ones tire of waiting for their turn.
    names = [f"tool{number:02}" for number in range(40)]
    for name in names:
        master.deploy(f"_modules/{name}.py", says(name))
    (minion.extmods / "modules/retired.py").touch()
    before = len(minion.log())
    jobs = [minion.begin("saltutil.sync_all", wait=wait) for wait in (True, False, False)]
    synced = {name for job in jobs for name in job.value()["modules"]}
    assert synced == {f"modules.{name}" for name in names}
    assert modules(minion) == [f"{name}.py" for name in names]
    assert "could not sync" not in minion.log()[before:]
    assert minion.call("tool39.says") == "tool39"
