"""``salt-call`` does not wait for a daemon that is not there, and never overlooks one that is."""

import pytest

from tests.lab.daemons import write


@pytest.mark.parametrize(
    "local",
    [
        pytest.param([], marks=pytest.mark.one_line(3007)),
        pytest.param(["--local"], marks=pytest.mark.one_line(3008)),
    ],
    ids=["remote", "local"],
)
def test_salt_call_without_a_daemon_succeeds(lab, master, own, local):
    minion = lab.minion(master)
    minion.salt_call("saltutil.sync_all").value()
    # With no limit, sitting the timeout out would never end.
    arguments = "saltutil.refresh_pillar", "wait=True", "timeout=0", "details=True"
    details = minion.salt_call(*local, *arguments).value()
    assert (details["return"], details["masters"]) == (True, {})


@pytest.mark.main(wine=True)
@pytest.mark.one_line(3006)
def test_salt_call_without_a_daemon_reports_a_broken_pillar(lab, master, own):
    minion = lab.minion(master)
    minion.salt_call("saltutil.sync_all").value()
    master.write("app.sls", "a: {{ grains.rack }}", tree="pillar")
    master.deploy("_modules/tool.py", "")
    assert "Rendering SLS 'app'" in minion.salt_call("saltutil.sync_all", "wait=1").error()
    master.deploy("_grains/rack.py", "def rack(): return {'rack': 'r7'}")
    assert minion.salt_call("saltutil.sync_grains", "wait=1").value() == ["grains.rack"]


@pytest.mark.one_line(3007)
def test_no_daemon_needs_proof(master, minion):
    edited = minion.conf / "minion.d" / "edited.conf"
    master.pillar(value="reached")
    try:
        write(edited, {"hash_type": "sha512"})
        assert minion.salt_call("saltutil.refresh_pillar", "wait=True").value() is True
        write(edited, {"sock_dir": "elsewhere"})
        error = minion.salt_call("saltutil.refresh_pillar", "wait=True").error()
        other = "--local", "--id=other", "saltutil.refresh_pillar", "wait=True"
        assert minion.salt_call(*other).value() is True
    finally:
        edited.unlink()
    assert minion.call("probe.pillar", "value") == "reached"
    assert "its event bus is not where the configuration says" in error
