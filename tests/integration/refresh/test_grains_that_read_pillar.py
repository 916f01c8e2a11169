"""Grains that read pillar, and pillar that reads those grains, agree after a waiting call."""

import pytest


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


@pytest.mark.one_line(3006)
def test_a_clock_beside_a_token_that_is_always_new(resync, master, minion):
    grain = "import time\ndef g(): return {'site': [__pillar__.get('zone'), time.time()]}"
    master.deploy("_grains/g.py", grain)
    master.write("app.sls", "zone: a\ntoken: {{ range(99999) | random }}", tree="pillar")
    minion.call("saltutil.sync_all", wait=True)
    before = master.compiles()
    minion.call("saltutil.refresh_pillar", wait=True)
    assert (master.compiles() - before, minion.call("probe.grain", "site")[0]) == (1, "a")

    # Here no part of the value shows the pillar's doing, and it still has to be the new one.
    master.write("_grains/g.py", grain.replace("[__", "str([__").replace("]}", "])}"))
    minion.call("saltutil.sync_all", wait=True)
    master.pillar(zone="b")
    minion.call("saltutil.refresh_pillar", wait=True)
    assert minion.call("probe.grain", "site").startswith("['b'")
