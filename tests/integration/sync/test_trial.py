"""New modules are tried apart from the minion, and load there just as they will for real."""

import psutil
import pytest

from tests.lab import REPO, until, written
from tests.lab.daemons import write
from tests.lab.modules import WAY_OUT, gated, workspaces

FORMS = (
    *("beacons", "engines", "executors", "grains", "log_handlers", "matchers", "modules"),
    *("output", "proxy", "renderers", "returners", "sdb", "serializers", "states"),
)
DUNDERS = ("context", "grains", "pillar", "proxy", "ret", "runners", "salt", "serializers")
DUNDERS += ("states", "utils")
SHAPES = {
    **{name: f"def __virtual__(): return __{name}__ is not None" for name in DUNDERS},
    "plain": "",
    "helper": "import sitelib",
    "linked": "from linked import part",
    "calls": "def __virtual__(): return __salt__['test.true']()",
    "util": "def __virtual__(): return __utils__['sitelib.yes']()",
    "elsewhere": "__all__ = ['works', 'on_windows']\ndef __virtual__(): return False",
    "future": "from __future__ import annotations\nimport dataclasses\n"
    "@dataclasses.dataclass\nclass Point:\n    x: int",
    "syntax": "print 'x'",
}


@pytest.mark.main
def test_our_verdict_is_what_the_minion_then_loads(lab, master, own, tmp_path):
    # It starts without _utils, as every new minion does, and takes the tree as its first sync.
    minion = lab.minion(master).start()
    master.deploy("_modules/loads.py", (REPO / "tests/lab/loads.py").read_text())
    for name, code in SHAPES.items():
        master.write(f"_modules/is_{name}.py", f"{code}\ndef works(): pass")
    master.clear_list_cache()
    minion.call("saltutil.sync_modules")
    write(tmp_path / "linked/part.py", "")
    (minion.extmods / "utils").mkdir()
    (minion.extmods / "utils/linked").symlink_to(tmp_path / "linked")
    master.write("_utils/sitelib.py", "def yes(): return True")
    for form in set(FORMS) - {"modules"}:
        for name, code in SHAPES.items():
            master.write(f"_{form}/is_{name}.py", f"{code}\ndef works(): pass")
    master.clear_list_cache()

    details = minion.call(
        "saltutil.sync_all", expect="returners.is_helper", details=True, timeout=300
    )
    names = [f"{form}.is_{name}" for form in FORMS for name in SHAPES]
    passed = [name for name in names if name not in details["not_loaded"]]
    disputed = set(passed) ^ set(minion.call("loads.really", names))
    assert {name: details["not_loaded"].get(name) for name in disputed} == {}
    assert {"returners.is_linked", "states.is_util"} <= set(passed)
    assert details["not_loaded"]["modules.is_elsewhere"] == "its __virtual__ declines"
    assert details["not_loaded"]["returners.is_utils"].startswith("raises NameError")


@pytest.mark.one_line(3008)
def test_a_trial_is_as_the_real_load(resync, master, minion):
    master.pillar(library="s3cret_library")
    at_import = "from salt.loader.dunder import __pillar__\n__import__(__pillar__['library'])"
    master.write("_modules/early.py", at_import)
    master.deploy("_grains/where.py", "def where(): return {'where': __file__}")
    seen = minion.call("probe.around", "sync_all", "where")
    assert seen["grain"] == str(minion.extmods / "grains/where.py")
    details = minion.call("saltutil.sync_all", wait=True, details=True)
    assert details["not_loaded"] == {
        "modules.early": "an import fails on line 2; see the minion log"
    }

    master.deploy("_modules/app.py", "def __virtual__(): return 'file.managed' in __states__")
    assert "_modules/app.py raises NameError" in minion.fail("saltutil.sync_modules", wait=True)


@pytest.mark.one_line(3007)
def test_a_module_is_judged_by_the_new_grains_and_pillar(resync, master, minion):
    master.pillar(licence="yes")
    master.write("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    virtual = "def __virtual__(): return 'rack' in __grains__ and 'licence' in __pillar__"
    master.deploy("_modules/racked.py", f"{virtual}\ndef v(): return 1")
    details = minion.call("saltutil.sync_all", expect="modules.racked", details=True)
    assert "not_loaded" not in details
    assert minion.call("racked.v") == 1


@pytest.mark.one_line(3006)
def test_nobody_runs_code_that_is_on_trial(resync, master, minion, tmp_path):
    master.deploy("_modules/app.py", "def v(): return 'works'")
    minion.call("saltutil.sync_modules", wait=True)
    master.write("_modules/app.py", "def v(): return 'refused'")
    master.deploy("_modules/bad.py", gated(tmp_path, "PORT = undefined"))
    job = minion.begin("saltutil.sync_modules", wait=True, timeout=120)
    written(tmp_path / "reached")
    assert minion.call("app.v") == "works"
    (tmp_path / "go").touch()
    error = job.error()
    assert "_modules/bad.py raises NameError" in error and WAY_OUT in error
    assert (minion.call("app.v"), workspaces(minion)) == ("works", [])


@pytest.mark.one_line(3008)
def test_without_a_fork_the_trial_stays_out_of_the_daemon(master, own, tmp_path):
    loads = tmp_path / "loads"
    threaded = f"""
        import os, threading, time
        if "trial" in __name__:
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
            print(os.getpid(), file=open({str(loads)!r}, "a"), flush=True)
        def __virtual__(): return False
        """
    main_thread_only = """
        import enum, signal, threading
        class Tier(str, enum.Enum):
            GOLD = "gold"
        def tier():
            assert threading.current_thread() is threading.main_thread()
            return {"tier": Tier.GOLD}
        """
    minion = own.minion(master, multiprocessing=False, saltutil={"timeout": 120})
    master.write("_modules/threaded.py", threaded)
    master.deploy("_grains/tier.py", main_thread_only)
    predicted = minion.call("saltutil.pending")
    assert (predicted["grains"], predicted["newly_not_loaded"]) == (["tier"], ["modules.threaded"])
    assert minion.call("probe.around", "sync_all", "tier")["grain"] == "gold"
    master.deploy("_modules/bad.py", "PORT = undefined")
    assert "_modules/bad.py raises NameError" in minion.fail("saltutil.sync_all", wait=True)
    assert not (minion.extmods / "modules/bad.py").exists()
    assert "Failed to import module bad" in minion.log()
    pids = set(map(int, loads.read_text().split()))
    assert minion.daemon().pid not in pids and not any(map(psutil.pid_exists, pids))


@pytest.mark.one_line(3007)
def test_a_killed_job_leaves_no_child_and_its_copy_is_swept(resync, master, minion, tmp_path):
    master.deploy("_modules/stuck.py", gated(tmp_path, ""))
    minion.begin("saltutil.sync_modules", wait=True, timeout=0)
    child = psutil.Process(int(written(tmp_path / "reached")))
    child.parent().kill()
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert workspaces(minion)
    master.path("_modules/stuck.py").unlink()
    minion.call("saltutil.sync_states")
    assert workspaces(minion) == []


@pytest.mark.one_line(3007)
def test_what_was_seen_to_load_is_remembered_and_the_note_may_be_damaged(
    resync, master, minion, tmp_path
):
    loads = tmp_path / "loads"
    master.deploy("_returners/counted.py", f"open({str(loads)!r}, 'a').write(__name__ + ' ')")

    def trials():
        minion.call("saltutil.sync_returners", wait=True)
        return loads.read_text().count("trial")

    assert (trials(), trials()) == (1, 1)
    for note in (minion.root / "cache").glob("saltutil-wait-*.json"):
        note.write_text('{"damaged": 1')
    assert (trials(), trials()) == (2, 2)
