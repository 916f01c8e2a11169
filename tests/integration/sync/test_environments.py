"""A sync takes modules from the environments that the top file or the caller names."""

import os

import pytest

from tests.lab import SALT_RELEASE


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
def test_an_environment_never_gets_anothers_code(unusual):
    for env in ("blue", "green"):
        path = unusual.master.deploy("_modules/app.py", f"def says(): return {env!r}", env=env)
        os.utime(path, (1e9, 1e9))
    for env in ("blue", "green", "blue"):
        assert unusual.call("saltutil.sync_modules", saltenv=env, wait=True) == ["modules.app"]
        assert unusual.call("app.says") == env
    unusual.call("saltutil.sync_modules", wait=True)


@pytest.mark.skipif(SALT_RELEASE < (3008, 7), reason="no earlier Salt warns of it")
def test_a_module_in_two_environments_is_warned_of(resync, master, minion):
    for env in ("base", "prod"):
        master.deploy("_modules/twice.py", f"ENV = {env!r}", env=env)
    minion.call("saltutil.sync_modules", saltenv="base,prod")
    assert "_modules/twice.py is in more than one of the saltenvs" in minion.log()
