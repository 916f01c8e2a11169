"""The master's pillar cache neither holds a waiting call back nor keeps a job's override."""

import pytest

from tests.lab import until
from tests.lab.states import by_id, returned, run


@pytest.mark.one_line(3008)
def test_an_override_does_not_outlive_its_job(unusual):
    read = run("probe.pillar", "token")
    unusual.master.deploy("show.sls", {"read": read})
    unusual.master.deploy("job.sls", {"refresh": {"saltutil.refresh_pillar": []}, "read": read})

    def token(sls, **kwargs):
        return returned(by_id(unusual.call("state.apply", sls, pillarenv="dev", **kwargs))["read"])

    assert token("show") is None
    assert token("job", pillar={"token": "one-off"}) == "one-off"
    assert token("show") is None
    assert unusual.call("probe.pillar", "token") is None


@pytest.mark.one_line(3008)
def test_a_waiting_call_goes_past_the_pillar_cache_unless_it_is_told_not_to(unusual):
    master = unusual.master
    master.deploy("sync.sls", {"sync": {"saltutil.refresh_grains": []}})
    master.write("app.sls", "a: [b", tree="pillar")
    unusual.fail("saltutil.refresh_pillar", wait=True)
    master.pillar(value="mended")
    unusual.call("saltutil.sync_all", wait=True)
    assert unusual.call("probe.pillar", "value") == "mended"

    master.pillar(value="newer")
    unusual.call("saltutil.refresh_pillar", wait=True, clean_cache=False)
    assert unusual.call("probe.pillar", "value") == "mended"
    unusual.call("saltutil.refresh_pillar", expect="I@value:newer", clean_cache=False)
    assert unusual.call("probe.pillar", "value") == "newer"
    for function in ("sync_all", "refresh_grains"):
        master.pillar(value=function)
        unusual.call(f"saltutil.{function}", wait=True)
        assert unusual.call("probe.pillar", "value") == function


@pytest.mark.one_line(3006)
def test_the_masters_pillar_cache_holds_no_waiting_call_back(own):
    master = own.master(pillar_cache=True)
    master.pillar(value=1)
    minion = own.minion(master)
    minion.call("saltutil.refresh_pillar", wait=True)
    cases = [
        ("refresh_grains", {}, True),
        ("sync_all", {}, True),
        ("refresh_pillar", {"clean_cache": False}, False),
        ("refresh_pillar", {}, True),
    ]
    for value, (function, kwargs, fresh) in enumerate(cases, 2):
        master.pillar(value=value)
        minion.call(f"saltutil.{function}", wait=True, **kwargs)
        assert (minion.call("probe.pillar", "value") == value) is fresh, (function, kwargs)
    master.pillar(value="for the job")
    assert minion.call("probe.around", "refresh_pillar", "value")["pillar"] == "for the job"

    read = {"module.run": [{"probe.pillar": ["value"]}]}
    master.deploy("run.sls", {"refresh": {"saltutil.refresh_pillar": []}, "read": read})
    assert "'probe.pillar': 'cli'" in str(
        minion.call("state.apply", "run", pillar={"value": "cli"})
    )

    gate = master.relay.hold()
    minion.call("saltutil.refresh_grains")
    gate.reached()
    master.pillar(value="shared")
    functions = ["saltutil.refresh_grains", "saltutil.refresh_pillar", "saltutil.sync_grains"]
    minion.call(functions, [], [], [])
    gate.open()
    until(lambda: minion.call("probe.pillar", "value") == "shared")
