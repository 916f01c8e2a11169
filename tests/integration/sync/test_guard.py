"""``saltutil.keep_last_good: True`` guards a minion against a bad push, whoever syncs."""

import subprocess

import pytest
import yaml

from tests.lab import REPO, own_files, until
from tests.lab.daemons import write
from tests.lab.manual import example
from tests.lab.states import only

APP = "def v(): return {!r}"
GRAIN = "def rack(): return {{'rack': {}}}"
TYPO = "PORT = undefined_name"
WAY_OUT = "force the push in with 'saltutil.sync_all wait=False'"
WITHOUT_FORK = """
    import errno, os
    from unittest import mock
    def call(function):
        with mock.patch("os.fork", side_effect=OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))):
            return __salt__[function]()
    """


@pytest.fixture
def guarded(master, own):
    """A minion that has just restarted, and so has no hook."""
    master.write("top.sls", {"base": {"*": ["site"]}})
    master.write("site.sls", "{{ salt['app.v']() }} in {{ grains.rack }}: test.nop")
    master.write("_modules/app.py", APP.format("old"))
    master.deploy("_grains/rack.py", GRAIN.format("'r1'"))
    minion = own.minion(master, **yaml.safe_load(example("keep-last-good")))
    minion.kill()
    return minion.start()


def highstate(minion):
    return only(minion.call("state.highstate"))["name"]


def test_a_highstate_runs_no_state_until_the_push_is_fixed(master, guarded, tmp_path):
    ran = tmp_path / "ran"
    site = master.path("site.sls").read_text()
    master.write("site.sls", {str(ran): "file.touch"})
    master.write("_modules/app.py", f"{TYPO}\n{APP.format('new')}")
    master.write("_grains/rack.py", GRAIN.format("1 / 0"))
    master.deploy("_modules/innocent.py", "")
    result = guarded.begin("state.highstate").result()
    (error,) = result.value  # As for an SLS that does not render.
    assert not result.ok and "_modules/app.py raises NameError" in error and WAY_OUT in error
    assert (guarded.call("app.v"), guarded.call("probe.grain", "rack")) == ("old", "r1")
    status = guarded.call("saltutil.hook_status")
    assert status["hook"] is None
    assert "_modules/app.py raises NameError" in status["refused"]["cause"]
    assert "_grains/rack.py is broken" in status["refused"]["cause"]
    assert status["refused"]["modules"] == ["grains.rack", "modules.app", "modules.innocent"]

    assert WAY_OUT in guarded.fail("saltutil.sync_modules")
    assert WAY_OUT in guarded.fail("state.apply", "site", sync_mods="all")
    assert WAY_OUT in guarded.fail("state.single", "saltutil.sync_all", name="sync")
    assert WAY_OUT in guarded.fail(["test.ping", "state.apply"], [], [])
    assert "use wait=False" in guarded.fail("saltutil.sync_all", wait=True)
    assert guarded.call("saltutil.hook_status")["refused"]["since"] == status["refused"]["since"]
    assert not ran.exists()

    master.write("site.sls", site)
    # The helper is new, and the master's cached list lacks it.
    guarded.call("cp.list_master")
    master.write("_utils/kit.py", "V = 'new'")
    master.write("_modules/app.py", "import kit\ndef v(): return kit.V")
    master.write("_grains/rack.py", GRAIN.format("'r2'"))
    assert highstate(guarded) == "new in r2"
    assert "refused" not in guarded.call("saltutil.hook_status")
    until(lambda: guarded.call("probe.grain", "rack") == "r2", "the daemon to reload")
    assert guarded.call("app.v") == "new"


@pytest.mark.one_line(3007)
def test_a_grain_that_would_break_the_pillar_is_refused_until_the_pillar_takes_it(master, guarded):
    master.write("app.sls", "row: {{ {'r1': 1}[grains.rack] }}", tree="pillar")
    master.write("_grains/rack.py", GRAIN.format("'r2'"))
    assert "the pillar failed to render" in guarded.fail("state.highstate")
    assert guarded.is_found_by("rack:r1")
    master.pillar(row=2)
    assert highstate(guarded) == "old in r2"

    # Without its top file, a minion of another environment would get the modules of base.
    master.write("top.sls", "base: [")
    master.write("_modules/app.py", APP.format("of base"))
    assert "the top file failed to render" in guarded.fail("saltutil.sync_all")
    assert guarded.call("app.v") == "old"


@pytest.mark.file_roots
@pytest.mark.one_line(3006)
def test_no_verdict_is_remembered_and_wait_false_is_the_way_out(master, guarded, tmp_path):
    source = tmp_path / "source"
    master.write("_grains/rack.py", GRAIN.format(f"open({str(source)!r}).read()"))
    assert "rack.rack raised FileNotFoundError" in guarded.fail("state.highstate")
    write(source, "r2")
    assert highstate(guarded) == "old in r2"

    # With the hook, the daemon too would keep the last good grains and pillar.
    guarded.call("saltutil.refresh_pillar", wait=True)
    master.write("_grains/rack.py", GRAIN.format("1 / 0"))
    guarded.fail("saltutil.sync_all")
    assert guarded.call("saltutil.sync_all", wait=False)["grains"] == ["grains.rack"]
    until(lambda: guarded.call("probe.grain", "rack") is None, "the daemon to take the push")
    assert "refused" not in guarded.call("saltutil.hook_status")
    master.write("app.sls", "a: [b", tree="pillar")
    guarded.call("saltutil.refresh_pillar", wait=False)
    until(lambda: guarded.call("probe.pillar", "_errors"), "the daemon to take the pillar")
    master.pillar()
    guarded.call("saltutil.refresh_pillar", wait=True)

    master.write("_modules/app.py", TYPO)
    for path in own_files():
        master.path(path.relative_to(REPO)).unlink()
    master.clear_list_cache()
    assert WAY_OUT in guarded.fail("saltutil.sync_all")
    guarded.call("saltutil.sync_all", wait=False)
    assert "not available" in guarded.fail("saltutil.hook_status")


@pytest.mark.file_roots
@pytest.mark.one_line(3007)
def test_an_error_of_the_machine_or_of_ours_takes_no_protection_away(master, guarded, tmp_path):
    master.deploy("_modules/without_fork.py", WITHOUT_FORK)
    guarded.call("saltutil.sync_all")
    master.write("_modules/app.py", TYPO)
    for function in ("saltutil.sync_all", "state.highstate"):
        assert "Resource temporarily unavailable" in guarded.fail("without_fork.call", function)

    (guarded.extmods / "modules/_saltutil_protocol.py").write_text("")
    assert "is incomplete or broken" in guarded.fail("state.highstate")
    assert guarded.call("app.v") == "old"
    master.write("_modules/app.py", APP.format("old"))
    guarded.call("saltutil.sync_all", wait=False)

    # There is room for the push, but not for the copy that is tried.
    master.write("_modules/app.py", TYPO)
    held = guarded.extmods.rename(tmp_path / "held")
    guarded.extmods.mkdir()
    size = int(subprocess.check_output(["du", "-sk", held]).split()[0]) + 300
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}k", "none", guarded.extmods]
    if subprocess.run(mount, check=False).returncode:
        pytest.skip("this machine does not let us mount a tmpfs")
    try:
        subprocess.run(["cp", "-a", f"{held}/.", guarded.extmods], check=True)
        assert "No space left on device" in guarded.fail("state.highstate")
        assert guarded.call("app.v") == "old"
    finally:
        subprocess.run(["umount", "--lazy", guarded.extmods], check=True)


@pytest.mark.one_line(3008)
def test_the_option_is_the_minions_whatever_pillar_a_job_has(resync, master, minion):
    master.write("top.sls", {"base": {"*": ["site"]}})
    master.write("site.sls", "site: test.nop")
    master.write("sync.sls", "sync: saltutil.sync_all")
    master.write("app.sls", example("keep-last-good"), tree="pillar")
    minion.call("saltutil.refresh_pillar", wait=True)
    master.deploy("_modules/app.py", TYPO)
    assert WAY_OUT in minion.fail("state.highstate", pillarenv="prod", test=True)
    assert WAY_OUT in minion.fail("state.apply", "sync", pillar={"saltutil.keep_last_good": False})
    assert WAY_OUT in minion.salt_call("state.highstate", "pillarenv=prod").error()

    # A pillar that does not render has lost the option, as that of a minion which restarts now.
    master.write("app.sls", "a: [b", tree="pillar")
    assert WAY_OUT in minion.salt_call("saltutil.sync_all").error()
    assert not (minion.extmods / "modules/app.py").exists()


@pytest.mark.file_roots
@pytest.mark.one_line(3007)
def test_a_push_that_breaks_saltutil_wait_is_refused(resync, master, minion):
    helper = master.path("_modules/_saltutil_hook.py")
    for damage, cause in (("", "is empty"), (TYPO, "raises NameError"), (None, "which is missing")):
        if damage is None:
            helper.unlink()
        else:
            write(helper, damage)
        master.clear_list_cache()
        error = minion.fail("saltutil.sync_all", wait=True)
        assert helper.name in error and cause in error and "nothing was installed" in error


@pytest.mark.one_line(3008)
def test_a_proxy_starts_although_it_refuses_a_push(lab, master, own):
    master.deploy("_modules/app.py", APP.format("old"))
    config = {"proxy": {"proxytype": "dummy"}, **yaml.safe_load(example("keep-last-good"))}
    proxy = lab.proxy("guarded", master, **config).start()
    proxy.kill()
    master.write("_modules/app.py", TYPO)
    assert proxy.start().call("app.v") == "old"
    assert "Starting with the modules that this minion has: _modules/app.py raises" in proxy.log()
    assert "refused" in proxy.call("saltutil.hook_status")


@pytest.mark.file_roots
@pytest.mark.one_line(3008)
def test_an_unchanged_highstate_asks_for_two_of_our_files_and_repairs_the_rest(master, guarded):
    def cost():
        before = master.requests()
        highstate(guarded)
        return master.requests() - before

    cost()
    # The others are app.py, rack.py, probe.py and the SLS files.
    usual = cost()
    assert usual["_pillar"] == 1
    assert usual["_file_hash"] <= 2 + 3 + 3

    helper = "modules/_saltutil_sync/record.py"
    source = (guarded.extmods / helper).read_text()
    for copy in (guarded.extmods / helper, guarded.root / f"cache/files/base/_{helper}"):
        copy.write_text(f"{source}# damaged")
    assert cost()["_file_hash"] > len(own_files())
    assert (guarded.extmods / helper).read_text() == source

    # An upgrade changes saltutil.py, if only by the digest in it.
    for path in ("_modules/saltutil.py", f"_{helper}"):
        master.write(path, master.path(path).read_text() + "# newer")
    highstate(guarded)
    assert (guarded.extmods / helper).read_text().endswith("# newer")
