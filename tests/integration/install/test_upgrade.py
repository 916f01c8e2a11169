"""The last release upgrades in place, and can be gone back to. No daemon is restarted."""

import time

import pytest
import salt.utils.event

from _modules.saltutil import __version__
from tests.lab import REPO, Lab, until
from tests.lab.fleet import clone_in_a_home, installer, rollout, shipped_files
from tests.lab.routes import files_of

CODE = ("_modules/", "_states/", "_runners/")
REACTOR_SECONDS = 10  # For how long a reactor keeps the runners that it has loaded; by default 60.


def our_files(folder, prefix=""):
    """Give the text of the files in a root or in extension_modules, by their served paths."""
    files = {prefix + str(path.relative_to(folder)): path for path in folder.glob("*/**/*.py")}
    ours = [name for name in files if "saltutil" in name or "rollout" in name]
    return {name: files[name].read_text() for name in ours}


@pytest.mark.parametrize(
    ("way", "whitelist"),
    [
        pytest.param("sync", True, marks=pytest.mark.one_line(3007)),
        pytest.param("rollout", False, marks=pytest.mark.one_line(3006)),
    ],
)
def test_upgrade_and_go_back(way, whitelist):
    old = files_of("4.0.0", CODE)
    paths = shipped_files()
    current = {str(path.relative_to(REPO)): path.read_text() for path in paths}
    with Lab(packaged=True) as lab:
        old_clone = clone_in_a_home(lab, files_of("4.0.0", (*CODE, "saltutil_wait/")))
        old_clone.parent.chmod(0o755)  # The installer of that release needs this.
        reactor = {"reactor": [{"lab/push": ["salt://push.sls"]}]}
        master = lab.master(relay=False, reactor_refresh_interval=REACTOR_SECONDS, **reactor)
        master.write("push.sls", "go: {runner.saltutil.rollout: [{args: [{target: '*'}]}]}")
        master.write("_modules/probe.py", (REPO / "tests/lab/probe.py").read_text())
        master.write("_modules/unlisted.py", "")
        listed = {"modules": ["probe", "saltutil"]} if whitelist else {}
        minion = lab.minion(master.start(), extmod_whitelist=listed).launch()
        pid = minion.ready().daemon().pid

        expiry = 0

        def rolls_out_in_the_reactor():
            nonlocal expiry
            until(lambda: time.monotonic() > expiry)
            with salt.utils.event.get_master_event(master.opts, master.opts["sock_dir"]) as bus:
                minion.call("event.send", "lab/push")
                result = bus.get_event(60, "salt/run/*/ret", match_type="fnmatch")["return"]
            expiry = time.monotonic() + REACTOR_SECONDS
            assert list(result["live"]) == [minion.id], result
            assert result["warning"] is None

        def deliver():
            if way == "sync":
                minion.call("saltutil.sync_all")
            else:
                rollout(master, "*").value()

        def runs(release, files):
            master.pillar(value=f"{release} by the reactor")
            rolls_out_in_the_reactor()
            assert minion.call("probe.pillar", "value") == f"{release} by the reactor"
            master.pillar(value=release)
            assert minion.call("saltutil.refresh_pillar", wait=True) is True
            assert minion.call("probe.pillar", "value") == release
            hook = minion.call("saltutil.hook_status")["hook"]
            assert (hook["release"], hook["pid"]) == (release, pid)
            assert minion.call("probe.daemon") == {"wrapped": 4, "stacked": False, "schedule": []}
            assert not any(minion.call("saltutil.sync_all", wait=True).values())
            assert our_files(master.path()) == our_files(master.extmods, "_") == files
            for_minions = {name: files[name] for name in files if name.startswith(CODE[:2])}
            assert our_files(minion.extmods, "_") == for_minions
            assert (minion.extmods / "modules/unlisted.py").exists() != whitelist

        installer(master, folder=old_clone)
        runs("4.0.0", old)

        installer(master)
        deliver()
        runs(__version__, current)

        installer(master, "uninstall")
        installer(master, folder=old_clone)
        deliver()
        runs("4.0.0", old)
        assert "Could not install" not in minion.log()


@pytest.mark.file_roots
@pytest.mark.one_line(3006)
def test_naming_saltutil_is_enough_but_a_blacklist_holds(lab, master, own):
    minion = lab.minion(master, extmod_whitelist={"modules": ["saltutil"]})
    assert minion.salt_call("saltutil.sync_modules").value() == ["modules.saltutil"]
    minion.configure(extmod_blacklist={"modules": ["_saltutil_bus"]})
    error = minion.salt_call("saltutil.refresh_pillar", "wait=True").error()
    assert "_saltutil_bus.py is missing" in error
    minion.configure(extmod_blacklist={})
    assert minion.salt_call("saltutil.refresh_pillar", "wait=True").value() is True
    synced = {path.name for path in minion.extmods.glob("modules/**/*.py")}
    assert synced == {path.name for path in REPO.glob("_modules/**/*.py")}
