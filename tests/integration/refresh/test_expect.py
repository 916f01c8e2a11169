"""With ``expect``, a call succeeds only once the change that it names has arrived."""

import pytest

from tests.lab import until
from tests.lab.manual import example
from tests.lab.states import by_id, returned, run


@pytest.mark.main(wine=True)
@pytest.mark.one_line(3007)
def test_a_match_is_repeated_until_it_holds(resync, master, minion):
    (minion.conf / "grains").write_text("role: web")
    master.pillar(tier="prod")
    conditions = ["G@role:web and I@tier:prod", "modules.probe"]
    before = master.compiles()
    assert minion.call("saltutil.refresh_grains", expect=conditions) is True
    assert master.compiles() - before == 2

    before = master.compiles()
    gate = master.relay.hold()
    job = minion.begin("saltutil.refresh_pillar", expect="I@db:host:*", details=True)
    gate.reached()
    master.pillar(tier="prod", db={"host": "db1"})
    gate.open()
    assert job.value()["changed"]["pillar"] == ["db"]
    assert master.compiles() - before == 3


@pytest.mark.one_line(3006)
def test_unmet_conditions_are_named_and_malformed_ones_refused(master, minion):
    master.pillar(db={"host": "s3cret"})
    conditions = ["I@db:host:*", "I@db:port:*", "modules.absent"]
    error = minion.fail(
        "saltutil.refresh_pillar", expect=conditions, timeout=minion.ample_timeout()
    )
    assert error.endswith("still unmet: modules.absent (not on the minion); I@db:port:*")
    before = master.requests()
    assert "needs wait=True" in minion.fail("saltutil.sync_all", expect="modules.a", wait=False)
    assert "is incomplete" in minion.fail("saltutil.sync_all", expect="I@a:b and")
    assert set(master.requests() - before) == {"_return"}


@pytest.mark.one_line(3008)
def test_expect_in_a_state_run_and_without_a_daemon(lab, master, minion, own):
    master.pillar()
    states = {
        "refresh": {"saltutil.refresh_pillar": [{"expect": "I@late:*"}]},
        "sync": {"saltutil.sync_modules": [{"expect": ["modules.probe", "I@cli:*"]}]},
        "read": run("probe.pillar", "late"),
    }
    master.deploy("run.sls", states)
    before = master.compiles()
    job = minion.begin("state.apply", "run", pillar={"cli": "given"})
    until(lambda: master.compiles() - before >= 3 and minion.waiting() == 0)
    master.pillar(late="here")
    assert returned(by_id(job.value())["read"]) == "here"

    alone = lab.minion(master)
    alone.salt_call("saltutil.sync_modules").value()
    gate = master.relay.hold()
    call = alone.salt_call("saltutil.refresh_pillar", "expect=I@later:*")
    gate.reached()
    master.pillar(later="here")
    gate.open()
    assert call.value() is True


@pytest.mark.one_line(3006)
def test_the_manuals_recipes(resync, master, minion):
    master.pillar(release="one", db={"host": "db1"})
    master.write("_modules/fresh.py", "")
    master.deploy("run.sls", example("jinja") + example("expect"))
    result = by_id(minion.call("state.apply", "run"))
    assert result["use"]["name"] == "one"
    assert result["ready"]["changes"] == {"modules": ["modules.fresh"]}


def test_expect_takes_what_salt_matches_and_refuses_what_never_holds(master, minion):
    master.pillar(users={"ann": {"shell": "/bin/bash"}})
    assert minion.call("saltutil.refresh_pillar", expect="J@users:*:shell:/bin/.*sh") is True
    before = master.compiles()
    for condition, cause in [
        ("N@web", "only the master knows the nodegroup"),
        ("E@db.*", "only about the minion's id"),
        ("I@a:b or R@%web", "needs the range library"),
    ]:
        assert cause in minion.fail("saltutil.refresh_pillar", expect=condition)
    assert master.compiles() == before
