"""A push is judged as a whole, by its new data and apart from the minion, before it is live."""

import shutil
import textwrap

import psutil
import pytest

from tests.lab import SALT_LINE, until, written
from tests.lab.pushes import Pusher
from tests.lab.states import by_id, edit, only, returned, run

WAY_OUT = "To install it regardless, use wait=False"


def gated(folder, code):
    """Return a module that, when it is on trial, writes its pid and stops until it is let go."""
    gate = f"""
        import os, pathlib, time
        if "trial" in __name__:
            pathlib.Path({str(folder / "reached")!r}).write_text(str(os.getpid()))
            while not os.path.exists({str(folder / "go")!r}):
                time.sleep(0.02)
        """
    return textwrap.dedent(gate) + code


def workspaces(minion):
    return list(minion.extmods.glob(".*"))


def test_random_pushes_go_live_or_change_nothing(resync, master, minion):
    pusher = Pusher(master, minion, seed=SALT_LINE)
    for _ in range(8):
        pusher.push()
    assert pusher.wrong == []
    assert pusher.counts["good"] and pusher.counts["bad"]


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


@pytest.mark.one_line(3007)
def test_a_refusal_leaves_the_calling_run_its_code(resync, master, minion):
    master.deploy("_modules/app.py", "def main(): return helper()\ndef helper(): return 'old'")
    minion.call("saltutil.sync_modules", wait=True)
    renamed = "def main(): return other()\ndef other(): return 'new'\nPORT = undefined"
    states = {
        "before": run("app.main"),
        "push": edit(master.path("_modules/app.py"), renamed),
        "sync": {"saltutil.sync_modules": [{"wait": True}]},
        "after": run("app.main"),
    }
    master.deploy("run.sls", states)
    result = by_id(minion.begin("state.apply", "run").result().value)
    assert (result["sync"]["result"], returned(result["after"])) == (False, "old")


@pytest.mark.one_line(3008)
def test_what_is_new_among_the_modules_that_do_not_load(resync, master, minion):
    master.write("_modules/never.py", "import no_such_library")
    master.deploy("_modules/app.py", "def v(): return 1")
    details = minion.call("saltutil.sync_modules", wait=True, details=True)
    assert details["newly_not_loaded"] == list(details["not_loaded"]) == ["modules.never"]
    assert "newly_not_loaded" not in minion.call("saltutil.sync_modules", wait=True, details=True)

    master.write("_modules/never.py", "import another_library")
    master.write("_modules/app.py", "import jsno\ndef v(): return 2")
    cause = "_modules/app.py used to load, but would fail to import: No module named 'jsno'"
    assert minion.fail("saltutil.sync_modules", wait=True).startswith(f"ERROR: {cause}. So")
    master.write("_modules/app.py", "def __virtual__(): return False, 'retired'")
    details = minion.call("saltutil.sync_modules", wait=True, details=True)
    assert list(details["not_loaded"]) == ["modules.app", "modules.never"]
    assert details["newly_not_loaded"] == ["modules.app"]


@pytest.mark.one_line(3006)
def test_the_ways_out_install_whatever_is_served(resync, master, minion):
    synced = minion.extmods / "modules/bad.py"
    master.deploy("_modules/bad.py", "first")
    assert minion.call("saltutil.sync_modules", wait=False) == ["modules.bad"]
    master.pillar(saltutil={"keep_last_good": False})
    minion.call("saltutil.refresh_pillar", wait=True)
    master.pillar(value="taken")
    master.write("_modules/bad.py", "second")
    error = minion.fail("saltutil.sync_all", wait=True)
    assert "_modules/bad.py raises NameError" in error and WAY_OUT not in error
    assert (synced.read_text(), minion.call("probe.pillar", "value")) == ("second", "taken")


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


@pytest.mark.one_line(3008)
def test_a_module_that_exits_or_crashes_is_named(resync, master, minion):
    master.deploy("_modules/app.py", "import sys\ndef __virtual__(): sys.exit(3)")
    assert "_modules/app.py raises SystemExit: 3" in minion.fail("saltutil.sync_all", wait=True)
    master.write("_modules/app.py", "import os\nos._exit(1)")
    assert "crashed while the call waited for _modules/app" in minion.fail("saltutil.pending")
    master.write("_modules/app.py", "")
    master.deploy("_grains/rack.py", "import sys\ndef rack(): sys.exit(3)")
    assert "grains/rack.py raised SystemExit" in minion.fail("saltutil.sync_all", wait=True)


@pytest.mark.one_line(3007)
def test_a_file_that_cannot_be_written_keeps_the_others_out(resync, master, minion):
    master.write("_utils/kit.py", "OLD = 'old'")
    master.deploy("_modules/app.py", "from kit import OLD\ndef v(): return OLD")
    minion.call("saltutil.sync_all", wait=True)
    master.write("_utils/kit.py", "NEW = 'new'")
    master.write("_modules/app.py", "from kit import NEW\ndef v(): return NEW")
    assert "use sync_all" in minion.fail("saltutil.sync_utils", wait=True)

    # This makes the obstacle while it is on trial, and so after the plan.
    obstacle = minion.extmods / "utils/late.py"
    master.deploy("_utils/late.py", f"import os\nos.makedirs('{obstacle}/late.py', exist_ok=True)")
    try:
        assert "nothing was installed" in minion.fail("saltutil.sync_all", wait=True)
    finally:
        shutil.rmtree(obstacle)
    assert minion.call("app.v") == "old"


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


@pytest.mark.one_line(3008)
def test_any_grain_that_salt_accepts(resync, master, minion):
    grain = """
        import collections, enum
        class Tier(str, enum.Enum):
            GOLD = "gold"
        Size = enum.IntEnum("Size", "SMALL LARGE")
        def tier():
            return {"tier": Tier.GOLD, "sizes": collections.OrderedDict(disk=(Size.LARGE, 1.5))}
        """
    master.write("_grains/tier.py", grain)
    states = {
        "sync": {"saltutil.sync_grains": [{"wait": True}]},
        "refresh": {"saltutil.refresh_grains": [{"expect": "G@sizes:disk:1.5"}]},
        "read": run("probe.grain", "tier"),
    }
    master.deploy("run.sls", states)
    result = by_id(minion.call("state.apply", "run"))
    assert (result["refresh"]["changes"], returned(result["read"])) == ({}, "gold")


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


class TestGrainsThatReadPillar:
    ZONE = "def zone(): return {'zone': __pillar__.get('zone')}"

    def test_they_agree_after_a_success(self, resync, master, minion):
        master.deploy("_grains/zone.py", self.ZONE)
        minion.call("saltutil.sync_all", wait=True)
        master.write("app.sls", "zone: a\nhost: in-{{ grains.zone }}", tree="pillar")
        minion.call("saltutil.refresh_pillar", wait=True)
        assert minion.matches("G", "zone:a") and minion.matches("I", "host:in-a")
        before = master.compiles()
        minion.call("saltutil.refresh_pillar", wait=True)
        assert master.compiles() - before == 1

        master.write("app.sls", "zone: b\nhost: in-{{ grains.zone }}", tree="pillar")
        seen = minion.call("probe.around", "refresh_pillar", "zone")
        assert (seen["pillar"], seen["grain"]) == ("b", "b")

        master.write("app.sls", "zone: {{ grains.zone }}x", tree="pillar")
        error = minion.fail("saltutil.refresh_pillar", wait=True)
        assert "do not settle" in error and "(grains: zone)" in error
        assert minion.call("match.compound", "G@zone:b and I@host:in-b")

    @pytest.mark.one_line(3006)
    def test_the_grains_cache_does_not_hide_them(self, master, own):
        master.deploy("_grains/zone.py", self.ZONE)
        minion = own.minion(master, grains_cache=True)
        for note in minion.root.glob("cache/saltutil-wait-*"):
            note.unlink()
        master.pillar(zone="a")
        minion.call("saltutil.refresh_pillar", wait=True)
        assert minion.call("probe.grain", "zone") == "a"

    @pytest.mark.one_line(3007)
    def test_one_push_may_need_each_for_the_other(self, resync, master, minion):
        master.deploy("_grains/zone.py", "def zone(): return {'zone': __pillar__['zone']}")
        master.write("top.sls", {"base": {"*": ["app", "host"]}}, tree="pillar")
        master.write("host.sls", "host: in-{{ grains['zone'] }}", tree="pillar")
        master.pillar(zone="a")
        minion.call("saltutil.sync_all", wait=True)
        assert minion.call("match.compound", "G@zone:a and I@host:in-a")
        master.pillar()
        assert "zone.zone raised KeyError" in minion.fail("saltutil.refresh_pillar", wait=True)
        assert minion.call("match.compound", "G@zone:a and I@zone:a")


class TestTheTopFile:
    BY_PILLAR = "{{ pillar.get('env', 'base') }}: {'*': [run]}"

    @pytest.mark.one_line(3006)
    def test_a_move_is_followed(self, resync, master, minion):
        master.write("top.sls", self.BY_PILLAR)
        master.write("_modules/probe.py", master.path("_modules/probe.py").read_text(), env="prod")
        master.deploy("_modules/only_prod.py", "def v(): return 1", env="prod")
        master.pillar(env="prod")
        before = master.compiles()
        synced = minion.call("saltutil.sync_all", expect="modules.only_prod")
        assert (synced["modules"], minion.call("only_prod.v")) == (["modules.only_prod"], 1)
        assert master.compiles() - before == 2

        master.pillar(env="base")
        assert minion.call("saltutil.pending")["modules"] == ["modules.only_prod"]
        minion.call("probe.around", "sync_all", "env")
        assert not (minion.extmods / "modules/only_prod.py").exists()

    @pytest.mark.one_line(3007)
    def test_a_minion_can_leave_a_broken_environment(self, resync, master, minion):
        master.write("top.sls", self.BY_PILLAR)
        master.deploy("_modules/app.py", "def v(): return 'base'")
        master.pillar(env="prod")
        minion.call("saltutil.refresh_pillar", wait=True)
        master.deploy("_modules/app.py", "def v(: return 'broken'", env="prod")
        assert "syntax error" in minion.fail("saltutil.sync_all", wait=True)
        master.pillar(env="base")
        minion.call("saltutil.sync_all", wait=True)
        assert minion.call("app.v") == "base"

    @pytest.mark.one_line(3008)
    def test_it_may_need_this_syncs_grain(self, doomed, master, minion):
        master.write("top.sls", "base: {'G@rack:{{ grains['rack'] }}': [run]}")
        master.deploy("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
        assert minion.call("saltutil.sync_all", wait=True)["grains"] == ["grains.rack"]
        assert minion.call("probe.grain", "rack") == "r7" and not doomed.exists()

    @pytest.mark.one_line(3006)
    def test_its_faults_are_named(self, doomed, master, minion):
        master.deploy("top.sls", "base:\n  '*':\n")
        assert "the top file is malformed" in minion.fail("saltutil.sync_all", wait=True)
        assert doomed.exists()
        master.write("top.sls", "{{ grains.get('next', 'base') }}: {'*': [run]}")
        master.write("_grains/next.py", "def g(): return {'next': 'prod'}")
        master.deploy("_grains/next.py", "def g(): return {'next': 'base'}", env="prod")
        assert "the top file does not settle" in minion.fail("saltutil.sync_all", wait=True)
        assert doomed.exists()


@pytest.mark.one_line(3008)
def test_two_slow_syncs_both_succeed(resync, master, minion):
    state = "def ok(name): return dict(name=name, result=True, changes={}, comment='ran')"
    master.write("top.sls", {"base": {"*": ["run"]}})
    master.write("run.sls", {"use": {"custom.ok": []}})
    master.write("_states/custom.py", state)
    for number in range(300):
        master.write(f"_modules/m{number}.py", f"N = {number}")
    master.clear_list_cache()
    highstate = minion.begin("state.highstate")
    until(lambda: workspaces(minion) or highstate.done())
    sync = minion.begin("saltutil.sync_modules")
    assert only(highstate.value())["comment"] == "ran"
    sync.value()
    assert len(list(minion.extmods.glob("modules/m[0-9]*.py"))) == 300
    assert "saltutil.sync_modules deleted nothing: other syncs" not in minion.log()
