"""One highstate sets a role and applies it."""

import pytest

from tests.lab import until
from tests.lab.manual import example
from tests.lab.states import edit, run

TOP = "base: {'*': [role], 'G@role:web': [web]}"


def by_tag(result):
    """Key the states by the id that Salt's output shows."""
    return {tag.split("_|-")[1]: state for tag, state in result.items()}


@pytest.mark.main(wine=True)
def test_one_highstate_is_enough(resync, master, minion, tmp_path):
    out = tmp_path / "out"
    master.write("app.sls", "greeting: hello {{ grains.get('role') }}", tree="pillar")
    master.write("top.sls", TOP)
    master.write("role.sls", example("apply"))
    master.deploy("web.sls", {"site": edit(out, "{{ pillar.greeting }} {{ pillar.cli }}")})
    minion.call("saltutil.refresh_pillar", wait=True)

    dry = by_tag(minion.call("state.apply", test=True, pillar={"cli": "one-off"}))
    assert (dry["role"]["result"], dry["again"]["result"]) == (None, None)
    assert minion.call("probe.grain", "role") is None

    first = by_tag(minion.call("state.apply", pillar={"cli": "one-off"}))
    assert out.read_text() == "hello web one-off\n"
    assert set(first) == {"role", "again", "again: role", "site"}
    assert first["role"]["changes"] and first["site"]["changes"]
    assert first["again"]["changes"]["states"] == ["site"]
    second = minion.call("state.apply", pillar={"cli": "one-off"})
    # Wine does not keep the ACL that file.managed sets.
    assert {key for state in second.values() for key in state["changes"]} <= {"inheritance"}


@pytest.mark.one_line(3006)
def test_it_keeps_the_runs_environments_and_never_recurses(resync, master, minion):
    master.write("top.sls", {"prod": {"*": ["app"]}}, tree="pillar", env="prod")
    master.write("app.sls", {"where": "prod"}, tree="pillar", env="prod")
    master.write("_modules/tool.py", "def says(): return __pillar__['where']", env="prod")
    again = {"saltutil.apply": [{"mods": ["outer", "inner"]}, {"expect": "modules.tool"}]}
    master.write("outer.sls", {"again": again}, env="prod")
    inner = {"use": run("tool.says"), "excluded": {"test.fail_without_changes": []}}
    master.deploy("inner.sls", inner, env="prod")
    kwargs = {"saltenv": "prod", "pillarenv": "prod", "exclude": [{"id": "excluded"}]}
    result = by_tag(minion.call("state.apply", "outer", **kwargs))
    assert set(result) == {"again", "use"}
    assert result["use"]["changes"] == {"tool.says": "prod"}


@pytest.mark.one_line(3007)
def test_it_fails_with_the_second_render_or_an_inner_state(master, minion):
    master.deploy("outer.sls", {"again": {"saltutil.apply": [{"mods": "inner"}]}})

    def outcome(inner):
        master.deploy("inner.sls", inner)
        result = minion.begin("state.apply", "outer").result()
        assert not result.ok
        return by_tag(result.value)

    assert "'nope' is undefined" in outcome("{{ nope }}")["again"]["comment"]
    result = outcome({"doomed": {"test.fail_with_changes": []}})
    assert (result["again"]["result"], result["doomed"]["result"]) == (False, False)
    assert "these failed: doomed" in result["again"]["comment"]
    assert "runs only as a state" in minion.fail("saltutil.rerun")


@pytest.mark.one_line(3006)
def test_a_prereq_only_tries_it(master, minion, tmp_path):
    log = tmp_path / "log"
    outer = {
        "first": {"cmd.run": [{"name": f"echo first >> {log}"}, {"prereq": ["again"]}]},
        "again": {"saltutil.apply": [{"mods": "inner"}]},
    }
    master.write("outer.sls", outer)
    master.deploy("inner.sls", {"inner": {"cmd.run": [{"name": f"echo inner >> {log}"}]}})
    minion.call("state.apply", "outer")
    assert log.read_text().split() == ["first", "inner"]


@pytest.mark.one_line(3008)
def test_it_follows_the_runs_own_top_file_and_hides_no_earlier_result(master, minion, tmp_path):
    master.write("top.sls", {"base": {"*": ["other"]}})
    master.write("other.sls", {"unwanted": {"test.fail_without_changes": []}})
    master.write("boot.sls", {"base": {"*": ["outer"]}})
    twice = {name: {"saltutil.apply": [{"mods": "inner"}]} for name in ("first", "second")}
    master.write("outer.sls", {**twice, "all": {"saltutil.apply": []}})
    master.deploy("inner.sls", {"site": edit(tmp_path / "out", "text")})
    result = by_tag(minion.call("state.top", "boot.sls"))
    assert set(result) == {"first", "second", "all", "site", "second: site"}
    assert result["site"]["changes"] and not result["second: site"]["changes"]


@pytest.mark.one_line(3008)
def test_soft_kill_stops_the_inner_run_and_the_outer(master, minion, tmp_path):
    def pause(name):
        return run("probe.paused", str(tmp_path / name), "test.ping")

    again = {"saltutil.apply": [{"mods": "inner"}]}
    master.write("outer.sls", {"again": again, "outer next": {"test.nop": []}})
    master.deploy("inner.sls", {"pause": pause("go"), "inner next": {"test.nop": []}})

    def killed_at(*state_id):
        job = minion.begin("state.apply", "outer")
        until((tmp_path / "go").exists)
        minion.call("state.soft_kill", job.jid, *state_id)
        (tmp_path / "go").unlink()
        return set(by_tag(job.value()))

    assert killed_at() == killed_at("inner next") == {"again", "pause"}
    assert killed_at("outer next") == {"again", "pause", "inner next"}


@pytest.mark.one_line(3008)
def test_its_comment_has_what_salt_may_drop(master, minion):
    inner = {
        "doomed": {"test.fail_without_changes": [{"comment": "the disk is full"}]},
        "nested": {"saltutil.apply": [{"mods": "other"}]},
    }
    master.deploy("inner.sls", inner)
    result = minion.begin("state.single", "saltutil.apply", name="again", mods="inner").result()
    comment = by_tag(result.value)["again"]["comment"]
    assert not result.ok
    assert "doomed: the disk is full" in comment and "nested: Skipped" in comment


@pytest.mark.main
@pytest.mark.one_line(3007)
def test_an_inner_state_may_be_parallel(master, minion):
    master.write("outer.sls", {"again": {"saltutil.apply": [{"mods": "inner"}]}})
    master.deploy("inner.sls", {"aside": {"test.succeed_with_changes": [{"parallel": True}]}})
    assert by_tag(minion.call("state.apply", "outer"))["aside"]["changes"]
