"""What only a Windows minion shows. ``tox -e windows`` runs these and the main behaviours."""

import contextlib

import pytest

from tests.lab.states import by_id, returned, run

pytestmark = pytest.mark.windows

# A reader as Python and most other programs are: it lets others write, but not delete or rename.
READER = "open(path)"
# This one lets others only read.
JEALOUS_READER = "_winapi.CreateFile(path, _winapi.GENERIC_READ, 1, 0, _winapi.OPEN_EXISTING, 0, 0)"
HOLD = (
    "import _winapi, sys, time; path = sys.argv[1]; file = {}; "
    "print('open', flush=True); time.sleep(900)"
)
DISPATCH = """
import win32com.client

def count():
    return win32com.client.Dispatch("Scripting.Dictionary").Count
"""
SYNC_WITHOUT_DELETING = """
def sync():
    __salt__.loader().opts["clean_dynamic_modules"] = False
    return __salt__["saltutil.sync_modules"]("base", wait=True)
"""


def says(word):
    return f"def says(): return {word!r}"


def modules(minion):
    """Name the synced modules of the test, spelt as the folder has them."""
    names = (path.name for path in minion.extmods.glob("modules/*.py"))
    return sorted(name for name in names if "saltutil" not in name and name != "probe.py")


@contextlib.contextmanager
def held_open(minion, path, reader=READER):
    holder = minion.python("-c", HOLD.format(reader), path)
    try:
        assert holder.stdout.readline().strip() == "open"
        yield
    finally:
        minion.lab.end(holder)


def test_it_is_a_windows_minion(minion):
    result = minion.call(["probe.grain", "saltutil.hook_status"], ["kernel"], [])
    assert result["probe.grain"] == "Windows"
    assert result["saltutil.hook_status"]["problems"] == []


def test_names_that_differ_only_in_case_stop_nothing_else(resync, master, minion):
    master.write("_modules/Twin.py", says("upper"))
    master.write("_modules/twin.py", says("lower"))
    master.write("_modules/Pair/only_here.py", "")
    master.write("_modules/pair/__init__.py", says("lower"))
    master.write("_modules/zebra.py", says("zebra"))
    master.deploy("_returners/later.py", "")
    result = minion.call("saltutil.sync_all", refresh=False)
    assert "modules.zebra" in result["modules"]
    assert result["returners"] == ["returners.later"]
    assert modules(minion) == ["twin.py", "zebra.py"]
    assert "Leaving out _modules/Twin.py" in minion.log()
    assert minion.call("saltutil.sync_modules", "base", expect="modules.twin") == []
    said = minion.call(["twin.says", "pair.says"], [], [])
    assert said == {"twin.says": "lower", "pair.says": "lower"}


def test_a_module_that_another_process_holds_open_is_updated(resync, master, minion):
    for name in "az":
        master.deploy(f"_modules/{name}.py", says("old"))
    minion.call("saltutil.sync_modules", "base", refresh=False)
    with held_open(minion, minion.extmods / "modules/a.py"):
        for word, wait in (("new", False), ("now", True)):
            for name in "az":
                master.deploy(f"_modules/{name}.py", says(word))
            synced = minion.call("saltutil.sync_modules", "base", wait=wait)
            assert synced == ["modules.a", "modules.z"]
            assert minion.call(["a.says", "z.says"], [], []) == {"a.says": word, "z.says": word}


def test_what_is_renamed_in_case_only_is_live(resync, master, minion):
    module = master.write("_modules/Renamed.py", says("module"))
    package = master.deploy("_modules/Pack/__init__.py", says("package")).parent
    minion.call("saltutil.sync_modules", "base", refresh=False)
    module.rename(module.with_name("renamed.py"))
    package.rename(package.with_name("pack"))
    master.clear_list_cache()
    details = minion.call("saltutil.sync_modules", "base", wait=True, details=True)
    assert details["synced"] == ["modules.pack.__init__", "modules.renamed"]
    assert details["removed"] == ["modules.Pack.__init__", "modules.Renamed"]
    assert modules(minion) == ["renamed.py"]
    said = minion.call(["renamed.says", "pack.says"], [], [])
    assert said == {"renamed.says": "module", "pack.says": "package"}


def test_a_module_that_cannot_be_written_undoes_a_rename(resync, master, minion):
    master.write("_modules/careful.py", SYNC_WITHOUT_DELETING)
    master.write("_modules/z.py", says("old"))
    module = master.deploy("_modules/Renamed.py", says("old"))
    minion.call("saltutil.sync_modules", "base", refresh=False)
    module.unlink()
    for name in ("renamed", "z"):
        master.deploy(f"_modules/{name}.py", says("new"))
    with held_open(minion, minion.extmods / "modules/z.py", JEALOUS_READER):
        assert "nothing was installed" in minion.fail("careful.sync")
    assert modules(minion) == ["Renamed.py", "careful.py", "z.py"]
    assert minion.call("Renamed.says") == "old"


def test_a_grain_a_virtual_and_a_top_file_may_use_com(resync, master, minion):
    master.write("_modules/com.py", DISPATCH + "def __virtual__(): return count() == 0")
    grain = DISPATCH.replace("count", "_count") + "def com(): return {'com': _count()}"
    master.write("_grains/com.py", grain)
    states = {
        "sync": {"saltutil.sync_all": [{"wait": True}]},
        "grain": run("probe.grain", "com"),
        "module": run("com.count"),
    }
    master.deploy("run.sls", states)
    result = by_id(minion.call("state.apply", "run"))
    assert (returned(result["grain"]), returned(result["module"])) == (0, 0)

    master.deploy("top.sls", "# {{ salt['com.count']() }}\nbase: {'*': [run]}")
    assert "not_loaded" not in minion.call("saltutil.sync_all", wait=True, details=True)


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


def test_a_bad_push_changes_nothing(resync, master, minion):
    master.pillar(value="good")
    master.deploy("_modules/app.py", says("works"))
    minion.call("saltutil.sync_all", wait=True)
    master.write("_modules/app.py", says("newer"))
    assert minion.call("saltutil.pending")["modules"] == ["modules.app"]
    master.write("app.sls", "a: [b", tree="pillar")
    assert "failed to render" in minion.fail("saltutil.sync_all", wait=True)
    kept = minion.call(["app.says", "probe.pillar"], [], ["value"])
    assert kept == {"app.says": "works", "probe.pillar": "good"}
