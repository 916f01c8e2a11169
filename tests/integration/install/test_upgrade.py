"""The last release upgrades in place, and can be rolled back to."""

import pytest

from _modules.saltutil import __version__
from tests.lab import REPO, own_files
from tests.lab.routes import files_of


@pytest.mark.file_roots
@pytest.mark.parametrize(
    "whitelist",
    [
        pytest.param(True, marks=pytest.mark.one_line(3007)),
        pytest.param(False, marks=pytest.mark.one_line(3008)),
    ],
)
def test_upgrade_and_roll_back(master, own, whitelist):
    earlier = "3.0.1"
    old = files_of(earlier)
    current = {str(path.relative_to(REPO)): path.read_text() for path in own_files()}

    def serve(files):
        for path in master.path().glob("_*/*saltutil*.py"):
            path.unlink()
        for name, text in files.items():
            master.deploy(name, text)

    def live(release):
        master.pillar(value=release)
        assert minion.call("saltutil.refresh_pillar", wait=True) is True
        assert minion.call("probe.pillar", "value") == release
        hook = minion.call("saltutil.hook_status")["hook"]
        assert (hook["release"], hook["pid"]) == (release, pid)
        assert minion.call("probe.daemon") == {"wrapped": 4, "stacked": False, "schedule": []}

    serve(old)
    master.deploy("_modules/unlisted.py", "")
    listed = ["probe", *(name.partition("/")[2].removesuffix(".py") for name in old)]
    minion = own.minion(master, extmod_whitelist={"modules": listed} if whitelist else {})
    pid = minion.daemon().pid
    live(earlier)
    for files, release in ((current, __version__), (old, earlier)):
        serve(files)
        minion.call("saltutil.sync_all", wait=True)
        live(release)
        assert not any(minion.call("saltutil.sync_all", wait=True).values())
        synced = {f"_{p.relative_to(minion.extmods)}" for p in minion.extmods.glob("*/*saltutil*")}
        assert synced == set(files)
        assert (minion.extmods / "modules/unlisted.py").exists() != whitelist
    assert "Could not install" not in minion.log()


@pytest.mark.file_roots
@pytest.mark.one_line(3006)
def test_naming_saltutil_is_enough_but_a_blacklist_holds(lab, master, own):
    minion = lab.minion(master, extmod_whitelist={"modules": ["saltutil"]})
    assert minion.salt_call("saltutil.sync_modules").value() == ["modules.saltutil"]
    minion.configure(extmod_blacklist={"modules": ["_saltutil_salt_bus"]})
    error = minion.salt_call("saltutil.refresh_pillar", "wait=True").error()
    assert "_saltutil_salt_bus.py is missing" in error
    minion.configure(extmod_blacklist={})
    assert minion.salt_call("saltutil.refresh_pillar", "wait=True").value() is True
    synced = {path.name for path in minion.extmods.glob("modules/*.py")}
    assert synced == {path.name for path in REPO.glob("_modules/*.py")}
