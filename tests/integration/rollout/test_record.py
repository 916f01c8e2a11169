"""The rollout's verdict depends on the push, and not on who has met it first."""

import pytest

from tests.lab import Lab
from tests.lab.fleet import installer, rollout
from tests.lab.histories import Histories


@pytest.mark.one_line(3006)
def test_a_bad_push_fails_every_try_although_a_highstate_has_taken_it():
    with Lab(packaged=True) as lab:
        master = lab.master(relay=False)
        master.write("top.sls", {"base": {"*": ["site"]}})
        master.write("site.sls", "nothing: test.nop")
        minion = lab.minion(master.start()).launch()
        installer(master)
        minion.ready().call("saltutil.sync_all")

        def cause():
            result = rollout(master, "*").result().value
            assert "any minion that lacks saltutil.keep_last_good" in result["summary"]
            return result["failed"][minion.id]

        # It has no custom module but ours, and yet this is not its first sync.
        matcher = master.write("_matchers/rack_match.py", "def match(:")
        assert "_matchers/rack_match.py has a syntax error" in cause()
        matcher.unlink()
        master.write("_grains/rack.py", "def rack(): return {'rack': 'r1'}")
        assert "No record" not in rollout(master, "*").value()["summary"]

        typo = master.write("_modules/typo.py", "def (")
        refused = rollout(master, "*").result().value
        assert refused["not_tried"] == [minion.id]
        assert "any minion that lacks saltutil.keep_last_good" in refused["summary"]
        typo.unlink()

        master.write("_grains/rack.py", "def rack(): return {'rack': 1 / 0}")
        master.deploy("_matchers/rack_match.py", "def match(:")
        minion.call("state.highstate")
        minion.call("saltutil.refresh_pillar")
        minion.begin("saltutil.refresh_pillar", wait=True).result()
        assert minion.call("grains.get", "rack") == ""
        for _ in range(2):
            named = [word for word in cause().split() if word.endswith(".py")]
            assert named == ["_grains/rack.py", "_matchers/rack_match.py"]

        (record,) = minion.root.glob("cache/saltutil-wait-rollout-*.zip")
        record.write_bytes(record.read_bytes()[:1000])
        summary = rollout(master, "*").value()["summary"]
        assert f"so compared with the modules it has now: {minion.id}" in summary
        assert "Already broken before this push: grains.rack, matchers.rack_match" in summary


@pytest.mark.one_line(3008)
def test_random_histories():
    with Lab(packaged=True) as lab:
        site = Histories(lab, minions=2, seed=1)
        for _ in range(4):
            site.push()
    assert site.wrong == []
    assert site.counts["good"] and site.counts["bad"] and site.counts["highstate"]
