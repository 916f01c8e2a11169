"""What the caller of a waiting call gets to see, in a state run and in a compound job."""

import pytest

from tests.lab.manual import example
from tests.lab.states import by_id, edit, only, run

RENDERED_BEFORE = "This run was rendered before the change"


@pytest.mark.main
def test_a_parallel_state_cannot_refresh_its_run_and_says_so(master, minion, tmp_path):
    out = tmp_path / "out"
    states = {
        "refresh": {"saltutil.refresh_pillar": [{"parallel": True}]},
        "sync": {"saltutil.sync_all": [{"wait": True}, {"parallel": True}]},
        "plain": {"module.run": [{"saltutil.refresh_pillar": []}, {"parallel": True}]},
        "use": {"file.managed": [{"name": str(out)}, {"contents": "x"}, {"require": ["refresh"]}]},
    }
    master.deploy("run.sls", states)
    result = by_id(minion.begin("state.apply", "run").result().value)
    for name in ("refresh", "sync"):
        assert "Remove 'parallel: True'" in result[name]["comment"] and not result[name]["result"]
    assert result["plain"]["result"] is True and not out.exists()


def test_a_failure_is_told_plainly(master, minion):
    states = {
        "break": edit(master.path("app.sls", tree="pillar"), "a: [b"),
        "refresh": run("saltutil.refresh_pillar", {"wait": True}),
    }
    master.deploy("run.sls", states)
    comment = by_id(minion.begin("state.apply", "run").result().value)["refresh"]["comment"]
    assert "the pillar failed to render" in comment
    assert comment.count("Traceback") <= 1 and "_saltutil_" not in comment

    arguments = minion.id, "saltutil.refresh_pillar,test.ping", "wait=True", ","
    compound = master.command("salt_main", *arguments).result()
    assert not compound.ok and compound.value[minion.id]["test.ping"] is True
    error = compound.value[minion.id]["saltutil.refresh_pillar"]
    assert error.startswith("ERROR: master ") and "Traceback" not in error


@pytest.mark.one_line(3006)
def test_broken_grains_are_not_blamed_on_the_master(resync, master, minion):
    minion.call("saltutil.refresh_pillar", wait=True)
    (minion.conf / "grains").write_text("rack: [r1")
    error = minion.fail("saltutil.refresh_grains", wait=True)
    assert error.startswith("ERROR: the grains could not be read") and "master" not in error


@pytest.mark.one_line(3007)
def test_the_states_take_wait_true(master, minion):
    def states(wait):
        kinds = ("pillar", "grains", "modules")
        master.deploy("run.sls", {each: {f"saltutil.refresh_{each}": [wait]} for each in kinds})
        return minion.begin("state.apply", "run").result().value.values()

    assert [state["result"] for state in states({"wait": True})] == [True] * 3
    assert all("always waits" in state["comment"] for state in states({"wait": False}))


def while_users_are_missing(master, minion):
    """Start ``run.sls`` with a pillar that lacks the key. Every later compile has it."""
    master.pillar()
    start = master.relay.hold()
    job = minion.begin("state.apply", "run")
    start.reached()
    master.pillar(users=["ann"])
    start.open()
    return by_id(job.value())


@pytest.mark.main
@pytest.mark.one_line(3008)
def test_a_state_says_that_its_run_was_rendered_before_the_change(master, minion):
    guard = [{"expect": "I@users:*"}]
    master.deploy("run.sls", {"guard": {"saltutil.refresh_pillar": guard}})
    comment = while_users_are_missing(master, minion)["guard"]["comment"]
    assert RENDERED_BEFORE in comment and "saltutil.apply" in comment

    # Only the daemon is behind here. The run has compiled the new pillar as it started.
    master.pillar(users=["bob"])
    state = only(minion.call("state.apply", "run"))
    assert state["changes"] and state["comment"] == "Refreshed the pillar"

    master.deploy("run.sls", {"guard": {"saltutil.sync_all": guard}})
    assert RENDERED_BEFORE in while_users_are_missing(master, minion)["guard"]["warnings"][0]


@pytest.mark.main
@pytest.mark.one_line(3006)
def test_the_manuals_guard_renders_with_the_key(master, minion, tmp_path):
    out = tmp_path / "users"
    master.deploy("run.sls", example("guard", {"/etc/app-users": out}))
    while_users_are_missing(master, minion)
    assert out.read_text() == "ann\n"


@pytest.mark.one_line(3007)
def test_apply_holds_its_second_render_to_expect(master, minion, tmp_path):
    out = tmp_path / "users"
    master.pillar(users=["ann"])
    master.write("users.sls", {"users": edit(out, "{{ pillar.users | default(0) }} users")})
    again = [{"mods": "users"}, {"expect": "I@users:*"}]
    master.deploy("run.sls", {"again": {"saltutil.apply": again}})
    start, trial, daemon = (master.relay.hold() for _ in range(3))
    start.open()
    trial.open()
    job = minion.begin("state.apply", "run")
    daemon.reached()
    master.pillar()
    daemon.open()
    assert "expect is unmet: I@users:*. So none of its states ran" in job.error()
    assert not out.exists()
