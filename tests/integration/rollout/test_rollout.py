"""``salt-run saltutil.rollout`` on real daemons. The tests share one master and two minions."""

import contextlib
import getpass
import json
import pathlib
import re
import shutil
import signal

import pytest
import salt.utils.event
import yaml

from tests.lab import REPO, SALT_LINE, SALT_RELEASE, Lab, own_files, until
from tests.lab.fleet import Fleet, installer, rollout, runner_dirs
from tests.lab.manual import example
from tests.lab.routes import needs_git, run
from tests.lab.syndic import Syndic

SECRET = "s3cr3t-value"
GUARD_ADVICE = "any minion that lacks saltutil.keep_last_good"
TOP = "base: {'*': []}\nprod: {'I@tier:prod': []}"
RESOURCE = """
def discover(opts): return ["box1"]
def init(opts): pass
def initialized(): return True
def ping(): return True
def grains(): return {}
"""


class Site:
    """A master with default list caching and a pillar cache, and minions that began as stock."""

    def __init__(self, lab):
        # The shorter waits are for the tests of silent minions.
        self.master = lab.master(
            relay=False,
            pillar_cache=True,
            pillar_safe_render_error=False,
            timeout=3,
            gather_job_timeout=5,
            nodegroups={"tiered": "I@db:host:*"},
            peer_run={".*": ["saltutil.rollout"]},
            saltutil={"rollout_callers": ["*"]},
        )
        self.master.write("_modules/probe.py", (REPO / "tests/lab/probe.py").read_text())
        self.master.write("_modules/only_prod.py", "def here(): return True", env="prod")
        self.master.write("top.sls", TOP)
        self.master.start()
        self.minions = [lab.minion(self.master).launch() for _ in range(2)]
        installer(self.master)
        self.ids = [minion.ready().id for minion in self.minions]
        self.first = self.roll("*")

    def roll(self, *arguments):
        result = rollout(self.master, *arguments).result()
        assert isinstance(result.value, dict), result.value
        assert result.ok == (result.value["retcode"] == 0)
        return result.value

    def live(self, *arguments):
        result = self.roll(*arguments)
        assert result["retcode"] == 0, result["summary"]
        return result["live"]

    def watch(self, *arguments):
        """Start a rollout as a person does, with no outputter."""
        conf = f"-c{self.master.conf}"
        return self.master.lab.spawn("salt_run", conf, "saltutil.rollout", *arguments)

    @contextlib.contextmanager
    def gate(self, minion_id, folder):
        """Hold up one minion's sync as it reads the top file. Give a function to wait for that."""
        flag = folder / "gate"
        pause = f"{{% do salt['probe.paused']('{flag}', 'test.true') %}}"
        self.master.write(
            "top.sls", f"{{% if grains.id == '{minion_id}' %}}{pause}{{% endif %}}{TOP}"
        )
        try:
            yield lambda: until(flag.exists, "the gate")
        finally:
            self.master.write("top.sls", TOP)
            flag.unlink(missing_ok=True)


@contextlib.contextmanager
def heard(master, suffix):
    """Give a function that waits for the next runner event whose tag ends in *suffix*."""
    with salt.utils.event.get_master_event(master.opts, master.opts["sock_dir"]) as events:

        def next_one():
            event = events.get_event(120, f"salt/run/*/{suffix}", match_type="fnmatch", full=True)
            assert event, f"no {suffix} event came"
            return event

        yield next_one


@pytest.fixture(scope="module")
def shared_site():
    with Lab(packaged=True) as lab:
        yield Site(lab)


@pytest.fixture
def site(shared_site):
    yield shared_site
    shared_site.master.pillar()


def test_stock_minions_get_the_override_and_the_stock_runner_stays(site):
    assert site.first["retcode"] == 0, site.first["summary"]
    assert sorted(site.first["live"]) == site.ids
    assert all("modules.saltutil" in each["synced"] for each in site.first["live"].values())
    assert "Master: synced saltutil-wait, modules.probe" in site.first["summary"].splitlines()
    assert site.master.command("salt_run", "saltutil.sync_modules").value() == []


@pytest.mark.one_line(3007)
def test_a_stock_minion_gets_all_of_our_files_and_none_of_a_refused_push(site):
    master = site.master
    app = master.deploy("_modules/app.py", "def v(): return 'old'", env="prod")
    # Its environment does not serve our files.
    minion = master.lab.minion(master, saltenv="prod").start()
    minion.call("saltutil.sync_modules", saltenv="prod")
    kit = master.write("_utils/app_kit.py", "V = 'new'", env="prod")
    try:
        master.write("_modules/app.py", "import app_kit\ndef v(): return app_kit.V", env="prod")
        master.write("app.sls", "{{ 1 / 0 }}", tree="pillar")
        refused = site.roll(minion.id, "saltenv=prod")
        assert "nothing was installed" in refused["failed"][minion.id]
        assert minion.call("app.v") == "old"

        master.pillar()
        site.live(minion.id, "saltenv=prod")
        assert minion.call("app.v") == "new"
        assert minion.call("sys.list_state_functions", "saltutil.apply") == ["saltutil.apply"]
        assert not (minion.extmods / "modules/probe.py").exists()
    finally:
        minion.kill()
        for path in (app, kit, master.root / "pki/minions" / minion.id):
            path.unlink()


@pytest.mark.one_line(3008)
def test_it_sees_past_warm_caches_at_two_compiles_each(site):
    master = site.master
    for version, action in (("one", "added"), ("two", "changed")):
        for minion in site.minions:
            minion.call("cp.list_master")
        master.write("_modules/lookup.py", f"def site(): return '{SECRET}-{version}'")
        master.write("app.sls", "site: {{ salt['lookup.site']() }}", tree="pillar")
        before = master.requests()
        result = site.roll("*")
        requests = master.requests() - before
        assert requests["_pillar"] == 2 * len(site.ids), action
        assert requests["_file_hash"] + requests["_file_hash_and_stat"] < 20 * len(site.ids)
        assert result["master"]["synced"] == ["modules.lookup"]
        changes = {"pillar": ["site"], "grains": [], "synced": ["modules.lookup"], "removed": []}
        assert result["live"] == dict.fromkeys(site.ids, changes), result["summary"]
        assert SECRET not in json.dumps(result)
        for minion in site.minions:
            assert minion.call("lookup.site") == f"{SECRET}-{version}"
            assert minion.matches("I", f"site:{SECRET}-{version}")


@pytest.mark.one_line(3007)
def test_once_is_enough_to_move_to_another_environment(site):
    minion = site.minions[0]
    site.master.pillar(tier="prod")
    assert site.live(minion.id)[minion.id]["synced"] == ["modules.only_prod"]
    assert minion.call("only_prod.here") is True
    site.master.pillar()
    changes = site.live(minion.id)[minion.id]
    assert changes["removed"] == ["modules.only_prod"]
    assert changes["dropped"] == {"pillar": ["tier"], "grains": []}


@pytest.mark.one_line(3006)
def test_a_broken_pillar_stops_at_max_failures_and_one_run_mends_it(site):
    master, first = site.master, site.minions[0]
    doomed = master.write("_modules/doomed.py", "def here(): return True")
    site.live(first.id)
    master.write("app.sls", f"key: {SECRET}\n  broken: [", tree="pillar")
    with heard(master, "progress") as progress:
        result = site.roll("*", "batch=1", "max_failures=1")
        event = progress()["data"]
    ((failed, cause),) = result["failed"].items()
    assert "the pillar failed to render" in cause
    assert GUARD_ADVICE not in result["summary"]
    assert (result["retcode"], result["live"]) == (1, {})
    assert sorted([failed, *result["not_tried"]]) == site.ids
    assert (event["id"], event["status"]) == (failed, "failed")
    assert SECRET not in json.dumps([event, result])

    # A refresh that does not wait leaves the broken pillar in the daemon.
    first.call("saltutil.refresh_pillar", clean_cache=True)
    until(lambda: first.call("probe.pillar", "_errors"), "the broken pillar")
    master.pillar(key="mended")
    doomed.unlink()
    assert site.live(first.id)[first.id]["removed"] == ["modules.doomed"]
    assert first.matches("I", "key:mended")


@pytest.mark.one_line(3006)
def test_a_slow_minion_holds_one_place_and_ctrl_c_says_where_it_stood(site, tmp_path):
    slow, other = site.ids
    with site.gate(slow, tmp_path) as reached, heard(site.master, "ret") as ended:
        process = site.watch("*", "batch=2")
        assert process.stdout.readline().startswith(f"[1/2] {other}: live")
        reached()
        process.send_signal(signal.SIGINT)
        out, _ = process.communicate(timeout=60)
        jid = ended()["data"]["jid"]
    assert process.returncode == 1
    assert "Minions: 1 of 2 live, 1 unfinished" in out
    assert f"Unfinished: {slow}" in out
    assert re.findall(r"^(\w+):$", out, re.MULTILINE) == ["retcode", "summary"]
    (record,) = site.master.command("salt_run", "jobs.lookup_jid", jid).value().values()
    assert list(record["return"]["live"]) == [other]
    until(lambda: not site.minions[0].call("saltutil.running"), "the job to end")


@pytest.mark.one_line(3006)
def test_silent_minions_are_named_and_hold_up_nobody(site, tmp_path):
    stalled, healthy = site.minions
    with contextlib.ExitStack() as stack:
        reached = stack.enter_context(site.gate(stalled.id, tmp_path))
        stack.callback(stalled.signal, signal.SIGCONT)
        # A name that is no minion's counts as a minion that is down.
        target = f"L@{stalled.id},{healthy.id},mistyped"
        command = rollout(site.master, target, "batch=2", "timeout=20")
        reached()
        stalled.signal(signal.SIGSTOP)
        result = command.result()
    assert not result.ok
    assert list(result.value["live"]) == [healthy.id]
    assert result.value["no_answer"]["mistyped"] == "it did not answer a ping"
    assert "did not return" in result.value["no_answer"][stalled.id]
    until(lambda: not stalled.call("saltutil.running"), "the job to end")


@pytest.mark.one_line(3006)
def test_then_checks_each_minion_before_the_next_starts(site, tmp_path):
    site.master.pillar(key=SECRET)
    states = {
        "good": {"file.managed": [{"name": f"{tmp_path}/out"}, {"contents_pillar": "key"}]},
        "bad": {"test.fail_without_changes": [{"comment": SECRET}]},
    }
    site.master.write("checked.sls", states)
    then = "then=[test.true, {state.apply: [checked, {queue: True}]}, test.ping]"
    result = site.roll("*", then, "batch=1", "max_failures=1")
    ((failed, calls),) = result["then"].items()
    assert [call["passed"] for call in calls] == [True, False, None]
    assert calls[1]["states"] == {"succeeded": 1, "changed": 1, "failed": 1, "failed_ids": ["bad"]}
    cause = "state.apply failed in bad (test.fail_without_changes) of SLS checked"
    assert result["failed"] == {failed: f"{cause}; see job {calls[1]['jid']}"}
    assert sorted([failed, *result["not_tried"]]) == site.ids
    assert "The master still serves this push" in result["summary"]
    assert GUARD_ADVICE not in result["summary"]
    assert (tmp_path / "out").read_text().strip() == SECRET
    assert SECRET not in json.dumps(result)


@pytest.mark.one_line(3007)
def test_a_state_run_fails_with_its_cause_and_no_value_or_if_it_applies_nothing(site):
    master = site.master
    first, second = site.minions
    master.pillar(key=SECRET)
    master.write("named.sls", "{{ pillar.key }}: test.fail_without_changes")
    master.write("unrendered/init.sls", "{{ pillar.key }}: [")
    named = site.roll("*", "then={state.apply: [named]}", "batch=1")
    cause = "state.apply failed in state 1 (test.fail_without_changes) of SLS named; see job"
    assert f"Failed: {first.id}, {second.id}\n    {cause}" in named["summary"]

    master.write("top.sls", {"base": {"*": ["unrendered"]}})
    first.call("state.disable", "highstate")
    try:
        highstate = site.roll("*", "then=state.apply")
    finally:
        master.write("top.sls", TOP)
        first.call("state.enable", "highstate")
    assert "applied nothing, because state.disable" in highstate["failed"][first.id]
    assert "SLS unrendered did not render" in highstate["failed"][second.id]
    assert GUARD_ADVICE not in highstate["summary"]
    assert SECRET not in json.dumps([named, highstate])


@pytest.mark.one_line(3006)
def test_a_minion_that_runs_one_job_at_a_time_is_awaited(site):
    master = site.master
    minion = master.lab.minion(master, process_count_max=1).start()
    # It outlasts the first check, and the time that this has for an answer.
    seconds = master.config["timeout"] + master.config["gather_job_timeout"] + 2
    try:
        assert list(site.live(minion.id, f"then={{test.sleep: [{seconds}]}}")) == [minion.id]
    finally:
        minion.kill()
        (master.root / "pki/minions" / minion.id).unlink()


@pytest.mark.one_line(3007)
def test_then_waits_for_a_state_run_and_ends_when_a_minion_falls_silent(site, tmp_path):
    master = site.master
    patient, silent = site.minions
    gate = f"{{% do salt['probe.paused']('{tmp_path}/' ~ grains.id, 'test.true') %}}"
    master.write("slow.sls", gate + "slow: test.nop")
    master.deploy("quick.sls", "quick: test.succeed_with_changes")
    for minion in site.minions:
        minion.begin("state.apply", "slow")
        until((tmp_path / minion.id).exists, "the other state run")

    def is_queued(minion):
        return any(minion.root.glob("cache/queues/*/*/queued_*.p"))

    with contextlib.ExitStack() as stack:
        for minion in site.minions:
            stack.callback((tmp_path / minion.id).unlink, missing_ok=True)
        stack.callback(silent.signal, signal.SIGCONT)
        command = rollout(master, "*", "then={state.apply: [quick]}")
        until(lambda: is_queued(patient) and is_queued(silent), "the jobs to be queued")
        silent.signal(signal.SIGSTOP)
        # Only a sign of the job takes the checks back from state.running to find_job.
        with salt.utils.event.get_master_event(master.opts, master.opts["sock_dir"]) as bus:
            checks = []
            while checks[-2:] != ["state.running", "saltutil.find_job"]:
                job = bus.get_event(30, "salt/job/*/new", match_type="fnmatch")
                assert job, f"the checks ended after {checks}"
                if patient.id in job["minions"]:
                    checks.append(job["fun"])
        (tmp_path / patient.id).unlink()
        result = command.result().value
    assert list(result["live"]) == [patient.id], result["summary"]
    assert result["then"][patient.id][0]["states"]["changed"] == 1
    assert "is not seen to run; it may still run" in result["no_answer"][silent.id]
    until(lambda: not is_queued(silent) and not silent.call("saltutil.running"), "the jobs to end")


@pytest.mark.one_line(3008)
def test_a_grant_of_the_runner_does_not_give_then(site, tmp_path):
    minion = site.minions[0]
    arguments = [minion.id, f"then={{file.touch: [{tmp_path}/touched]}}"]
    result = minion.call("publish.runner", "saltutil.rollout", arg=arguments, timeout=120)
    assert "saltutil.then_callers" in result["error"]
    assert not (tmp_path / "touched").exists()


@pytest.mark.one_line(3008)
def test_every_pillarenv_leaves_the_pillar_cache(site):
    minion = site.minions[0]
    site.master.write("top.sls", {"prod": {"*": ["app"]}}, tree="pillar", env="prod")
    site.master.write("app.sls", {"version": "old"}, tree="pillar", env="prod")
    site.master.deploy("show.sls", "{{ pillar.version }}: test.nop")
    try:
        assert list(minion.call("state.show_sls", "show", pillarenv="prod")) == ["old"]
        site.master.write("app.sls", {"version": "new"}, tree="pillar", env="prod")
        site.live(minion.id, "saltenv=base")
        assert list(minion.call("state.show_sls", "show", pillarenv="prod")) == ["new"]
    finally:
        site.master.path("top.sls", tree="pillar", env="prod").unlink()


@pytest.mark.skipif(SALT_LINE < 3008, reason="resources came with 3008")
def test_a_resource_is_no_minion(site):
    master = site.master
    minion, other = site.minions
    master.write("_resources/box/__init__.py", RESOURCE)
    master.write("_resources/box/modules/test.py", "def ping(): return True")
    master.write(
        "app.sls",
        f"{{% if grains.id == '{minion.id}' %}}resources: {{box: {{}}}}{{% endif %}}",
        tree="pillar",
    )
    master.clear_list_cache()
    try:
        minion.call("saltutil.sync_all", wait=True, clean_pillar_cache=True)
        assert master.target("box1").call("test.ping") is True
        assert list(site.live(f"not {other.id}", "saltenv=base")) == [minion.id]
    finally:
        shutil.rmtree(master.path("_resources"))
        master.pillar()
        master.clear_list_cache()
        minion.call("saltutil.sync_all", wait=True, clean_pillar_cache=True)


@pytest.mark.one_line(3008)
def test_a_state_under_sudo_fails_when_the_rollout_does_and_keeps_the_top_file(site):
    minion = site.minions[1]
    site.master.pillar(tier="prod")
    good = example("rollout-state", {"web*": minion.id})
    bad = "nobody: {salt.runner: [{name: saltutil.rollout}, {target: nobody}]}"
    runners = "{one: [{name: saltutil.rollout}, {kwarg: {target: nobody}}]}"
    parallel = f"parallel: {{salt.parallel_runners: [{{runners: {runners}}}]}}"
    site.master.deploy("release.sls", f"{bad}\n{parallel}\n{good}")
    result = site.master.command(
        "salt_run", "state.orchestrate", "release", SUDO_USER="ann"
    ).result()
    (states,) = result.value["data"].values()
    states = {state["__id__"]: state for state in states.values()}
    assert not result.ok
    assert states["nobody"]["result"] is False
    assert states["nobody"]["changes"]["return"]["error"] == "no minion matches the target"
    if SALT_LINE >= 3008:  # Before, that state crashes with any runner.
        assert states["parallel"]["comment"] == "Runner one failed."
    assert states["parallel"]["result"] is False
    assert states["roll out"]["result"] is True
    assert minion.call("only_prod.here") is True
    site.master.pillar()
    site.live(minion.id)


@pytest.mark.one_line(3008)
def test_bad_input_exits_non_zero_and_touches_nothing(site):
    master = site.master
    broken = master.write("_pillar/broken.py", "def ext_pillar(:")
    try:
        before = master.requests()["_file_list"]
        assert "unknown argument bacth" in site.roll("*", "bacth=1")["error"]
        assert "neither" in site.roll("*", "commit=abcdef0")["error"]
        assert site.roll("nobody")["error"] == "no minion matches the target"
        result = site.roll("*")
    finally:
        broken.unlink()
    assert "_pillar/broken.py has a syntax error" in result["error"]
    assert "The master still serves this push" in result["summary"]
    assert GUARD_ADVICE not in result["summary"]
    assert result["not_tried"] == site.ids
    assert master.requests()["_file_list"] == before


@pytest.mark.one_line(3006)
def test_a_dry_run_reports_what_is_pending_and_changes_nothing(site, tmp_path):
    minion = site.minions[1]
    site.live(minion.id)
    site.master.pillar(dry=SECRET)
    site.master.write("_modules/dry.py", "def here(): return True")
    result = site.roll(minion.id, "test=true")
    assert result["retcode"] == 0, result["summary"]
    assert result["pending"] == {
        minion.id: {"pillar": ["dry"], "grains": [], "modules": ["modules.dry"]}
    }
    assert minion.call("probe.pillar", "dry") is None
    assert not (minion.extmods / "modules/dry.py").exists()

    # The pillar is predicted with the pushed module, which no later compile gets.
    site.master.write("app.sls", "dry: {{ salt['dry.here']() }}", tree="pillar")
    site.live(minion.id)
    site.master.write("_modules/dry.py", "def here(): return 'pushed'")
    assert site.roll(minion.id, "test=true")["pending"][minion.id]["pillar"] == ["dry"]
    on_master = pathlib.Path(site.master.opts["extension_modules"], "modules/dry.py")
    assert "pushed" not in on_master.read_text()
    # A terminal that goes away sends SIGHUP.
    for number in (signal.SIGHUP, signal.SIGINT):
        with site.gate(minion.id, tmp_path) as reached:
            command = rollout(site.master, minion.id, "test=true")
            reached()
            assert "pushed" in on_master.read_text()
            command.process.send_signal(number)
            result = command.result()
            assert "pushed" not in on_master.read_text()
            assert result.value["stopped"] == "interrupted"
        until(lambda: not minion.call("saltutil.running"), "the job to end")

    site.master.write("_modules/dry.py", "def here(): return 1 / 0")
    try:
        result = site.roll(minion.id, "test=true")
    finally:
        site.master.write("_modules/dry.py", "def here(): return True")
    assert "the pillar failed to render" in result["failed"][minion.id]
    site.master.deploy("show.sls", "is {{ pillar.dry }}: test.nop")
    assert list(minion.call("state.show_sls", "show")) == ["is True"]
    site.master.pillar()
    site.live(minion.id)


@pytest.mark.one_line(3008)
def test_expect_is_judged_on_the_minion(site):
    minion = site.minions[1]
    site.master.pillar(db={"host": "here"})
    assert list(site.live(minion.id, "expect=[modules.probe, 'I@db:host:*', N@tiered]")) == [
        minion.id
    ]
    result = site.roll(minion.id, "expect=modules.absent", "timeout=3", "saltenv=base")
    assert "modules.absent" in result["failed"][minion.id]


@pytest.mark.one_line(3007)
def test_lost_keys_are_named_and_expect_makes_that_a_failure(site):
    master = site.master
    minion = site.minions[1]
    master.pillar(db={"host": "here"})
    site.live(minion.id, "saltenv=base")
    master.write("top.sls", {"base": {"mistyped*": ["app"]}}, tree="pillar")
    try:
        dry = site.roll(minion.id, "test=True", "expect=I@db:host:*")
        unguarded = site.roll(minion.id, "saltenv=base")
    finally:
        master.write("top.sls", {"base": {"*": ["app"]}}, tree="pillar")
    assert "Pillar keys that would be lost: db on 1 minion" in dry["summary"]
    assert dry["failed"] == {minion.id: "expect would be unmet: I@db:host:*"}
    assert "Pillar keys lost: db on 1 minion" in unguarded["summary"]


@pytest.mark.one_line(3006)
def test_once_is_enough_when_only_the_new_environment_meets_expect(site):
    minion = site.minions[1]
    site.master.pillar(tier="prod")
    assert list(site.live(minion.id, "expect=modules.only_prod", "timeout=16")) == [minion.id]


@pytest.mark.one_line(3007)
def test_the_manuals_result(site):
    first, second = site.ids
    site.master.pillar(old_site=1)
    site.live("*")
    lookup = site.master.write("_modules/shown.py", "")
    broken = f"{{% if grains.id == '{second}' %}}{{{{ 1 / 0 }}}}{{% endif %}}"
    site.master.write("app.sls", f"{broken}site: 2", tree="pillar")
    try:
        result = site.roll("*", "then=test.ping")
    finally:
        lookup.unlink()
        site.master.pillar()
        site.live("*")
    names = {"web1": first, "web2": second, "modules.lookup": "modules.shown"}
    shown = yaml.safe_load(example("rollout-result", names))
    assert result["failed"].keys() == shown["failed"].keys()
    assert "nothing was installed" in result["failed"][second]
    assert result["summary"].startswith(shown["summary"].removesuffix(" ..."))
    shown["then"][first][0]["jid"] = result["then"][first][0]["jid"]
    assert result == {**shown, "failed": result["failed"], "summary": result["summary"]}


@pytest.mark.one_line(3008)
def test_a_minion_in_blackout_fails_until_a_refresh_lifts_it(site):
    minion = site.minions[0]
    site.master.pillar(minion_blackout=True)
    site.live(minion.id, "saltenv=base")
    site.master.pillar()
    assert "blackout" in site.roll(minion.id)["failed"][minion.id]
    minion.call("saltutil.refresh_pillar", wait=True)
    assert list(site.live(minion.id)) == [minion.id]


@pytest.fixture(scope="module")
def fleet():
    with Lab(packaged=True) as lab:
        reactor = yaml.safe_load((REPO / "examples/master.d/rollout.conf").read_text())
        fleet = Fleet(lab, "fleet", runner=True, **reactor)
        fleet.grow(1, pillarenv="base")
        yield fleet


@needs_git
@pytest.mark.one_line(3006)
def test_a_push_goes_live_from_git_and_a_new_branch_is_served(fleet):
    (minion,) = fleet.minions
    assert "Left gitfs as it is" in fleet.installed
    commit = fleet.release("one")
    rollout(fleet.master, "*", f"commit={commit}").value()
    assert minion.call("one.says") == ["one", "tower-one"]
    commit = fleet.release("feature", "feature")
    unmerged = rollout(fleet.master, "*", f"commit={commit}").result()
    assert not unmerged.ok
    assert "was it merged?" in unmerged.value["failed"][minion.id]
    assert unmerged.value["revisions"][0]["environments"]["feature"] == commit
    rollout(fleet.master, "*", "saltenv=feature", f"commit={commit[:8]}").value()
    assert minion.call("feature.says") == ["one", "tower-one"]

    fleet.push({"pillar/app.sls": example("secret-pillar")})
    rollout(fleet.master, "*", "expect=I@db:password_version:7").value()
    assert minion.call("match.pillar", "db:password:the-new-secret")


@needs_git
@pytest.mark.one_line(3008)
def test_a_fetch_that_fails_stops_the_rollout(fleet):
    def error(*arguments):
        result = rollout(fleet.master, "*", *arguments).result()
        assert not result.ok
        assert result.value["not_tried"] == [fleet.minions[0].id]
        return result.value["error"]

    assert f"has commit {'a1' * 20} after" in error(f"commit={'a1' * 20}")
    assert "has commit 0012345 after" in error("commit=0012345")
    gone = fleet.bare.rename(fleet.bare.with_suffix(".gone"))
    try:
        assert "could not fetch gitfs remote" in error()
    finally:
        gone.rename(fleet.bare)
    fleet.master.command("salt_run", "fileserver.lock").value()
    locks = list(pathlib.Path(fleet.master.opts["cachedir"]).glob("gitfs/work/*/_/update.lk"))
    try:
        # Salt removes the lock of a process that has ended, so give it that of a live one.
        for lock in locks:
            rest = lock.read_text().partition("\n")[2]
            lock.write_text(f"{fleet.master.process.pid}\n{rest}")
        assert "stayed locked" in error("timeout=1")
    finally:
        for lock in locks:
            lock.unlink(missing_ok=True)


@needs_git
@pytest.mark.one_line(3008)
def test_the_reactor_rolls_out_on_a_push_and_keeps_its_text_as_text(fleet):
    (minion,) = fleet.minions
    reaction = (REPO / "examples/reactor/push.sls").read_text().replace('"ci"', f'"{minion.id}"')
    fleet.push({"salt/reactor/push.sls": reaction})
    rollout(fleet.master, "*").value()
    commit = fleet.release("pushed")

    def react(text):
        with heard(fleet.master, "ret") as ended:
            minion.call("event.send", "deploy/push", commit=text)
            return ended()["data"]

    odd = "x'\"\n      - test: {{ 1 + 1 }} # é"
    refused = react(odd)
    assert refused["fun_args"] == [{"target": "*", "max_failures": 3, "commit": odd}]
    assert "commit must be" in refused["return"]["error"]
    assert refused["success"] is False
    assert react(commit)["success"] is True
    assert minion.call("pushed.says") == ["pushed", "tower-pushed"]


@needs_git
@pytest.mark.one_line(3008)
def test_each_branch_of_an_env_remote_is_fetched(fleet):
    master = fleet.lab.master(
        relay=False,
        pillar_roots={},
        # This provider checks files out among the folders that are named after the branches.
        git_pillar_provider="gitcli" if SALT_RELEASE >= (3008, 7) else "pygit2",
        git_pillar_base="main",
        ext_pillar=[{"git": [{f"__env__ {fleet.url}": [{"root": "pillar"}]}]}],
    )
    minion = fleet.lab.minion(master.start(), pillarenv="dev").launch()
    installer(master)
    minion.ready()
    run("git", "checkout", "-q", "dev", cwd=fleet.work)
    assert minion.call("match.pillar", "release:*") is True  # So the branch has a clone.
    commit = fleet.release("on_dev", "dev")
    result = rollout(master, "*", f"commit={commit}").value()
    assert result["revisions"][0]["environments"]["dev"] == commit
    assert minion.call("match.pillar", "release:on_dev") is True


@needs_git
@pytest.mark.one_line(3006)
def test_the_manuals_canary():
    def sources(url):
        names = {"canary": "dev", "https://git.example.com/site.git": url}
        return yaml.safe_load(example("canary-master", names))

    with Lab(packaged=True) as lab:
        fleet = Fleet(lab, "canary", runner=True, sources=sources)
        for environment in ("dev", "base"):
            settings = example("canary-config", {"canary": environment})
            fleet.grow(1, **yaml.safe_load(settings))
        canary, other = fleet.minions
        fleet.push({"salt/top.sls": example("canary-top"), "salt/app.sls": "good: test.nop"})
        bad = {"salt/app.sls": "{{ 1 / 0 }}", "pillar/app.sls": "release: bad"}
        commit = fleet.push(bad, "dev")
        result = rollout(fleet.master, "*", f"commit={commit}", "then=state.apply").result()
        assert "state.apply failed: SLS app did not render" in result.value["failed"][canary.id]
        assert f"it is not served commit {commit}" in result.value["failed"][other.id]
        assert result.value["then"][other.id] == [{"function": "state.apply", "passed": None}]
        assert [state["__id__"] for state in other.call("state.apply").values()] == ["good"]
        assert canary.matches("I", "release:bad")
        assert other.matches("I", "release:none")

        # The master compiles with the modules of base, so a new one has to get there first.
        module = {"salt/_modules/lookup.py": "def release(): return 'looked up'"}
        caller = {"pillar/app.sls": "release: {{ salt['lookup.release']() }}"}
        fleet.push(module)
        commit = fleet.push(caller, "dev")
        rollout(fleet.master, canary.id, f"commit={commit}").value()
        assert canary.call("match.pillar", "release:looked up") is True


@needs_git
@pytest.mark.one_line(3007)
def test_a_branch_is_judged_and_applied_as_that_branch():
    def sources(url):
        git = {"gitfs_remotes": [url], "gitfs_root": "salt", "gitfs_base": "main"}
        pillar = {"ext_pillar": [{"git": [{f"__env__ {url}": [{"root": "pillar"}]}]}]}
        return {"fileserver_backend": ["gitfs"], "git_pillar_base": "main", **git, **pillar}

    def site(name):
        names = "[pillar.release, salt['app.v']()] | join(' ')"
        return {
            "salt/top.sls": example("canary-top"),
            "salt/app.sls": f"{out}: {{file.managed: [contents: {name} {{{{ {names} }}}}]}}",
            "salt/_modules/app.py": f"def v(): return {name!r}",
            "pillar/app.sls": f"release: {name}",
        }

    with Lab(packaged=True) as lab:
        out = lab.root / "applied"
        fleet = Fleet(lab, "branch", runner=True, sources=sources, pillarenv_from_saltenv=True)
        fleet.grow(1)
        (minion,) = fleet.minions
        fleet.push(site("base"))
        fleet.push({**site("dev"), "pillar/app.sls": "a: [b"}, "dev")
        result = rollout(fleet.master, "*", "saltenv=dev").result().value
        assert "the pillar failed to render" in result["failed"][minion.id]

        commit = fleet.push(site("dev"), "dev")
        arguments = f"commit={commit}", "expect=I@release:dev", "then=state.apply"
        rollout(fleet.master, "*", "saltenv=dev", *arguments).value()
        assert (out.read_text(), minion.call("app.v")) == ("dev dev dev\n", "dev")
        assert minion.call("pillar.get", "release") == "base"
        error = rollout(fleet.master, "*", "saltenv=base,dev", "then=state.apply").error()
        assert "state.apply can take only one saltenv" in error


@pytest.mark.one_line(3008)
def test_it_says_so_when_the_master_is_down():
    with Lab(packaged=True) as lab:
        master = lab.master(relay=False, runner_dirs=runner_dirs(lab))
        (master.root / "cache/proc").mkdir(
            parents=True, exist_ok=True
        )  # as a master that has run leaves it
        assert "the master is not running" in rollout(master, "*").error()


def started_with_runner(master):
    """Start a master that has the runner, and serves saltutil-wait."""
    master.configure(runner_dirs=runner_dirs(master.lab), timeout=3, gather_job_timeout=5)
    master.serve(own_files())
    return master.launch()


def add_dead_minion(master, name, like):
    keys = master.root / "pki/minions"
    shutil.copy(keys / like.id, keys / name)


@pytest.mark.one_line(3008)
def test_without_the_data_cache_it_targets_rightly_and_outlives_the_master(tmp_path):
    with Lab(packaged=True) as lab:
        master = started_with_runner(lab.master(relay=False, minion_data_cache=False)).ready()
        master.write("_modules/probe.py", (REPO / "tests/lab/probe.py").read_text())
        minion = lab.minion(master, grains={"role": "web"}).start()
        add_dead_minion(master, "db1", like=minion)
        assert list(rollout(master, "minion* and G@role:web").value()["live"]) == [minion.id]
        # Salt's matcher gives neither True nor False for this address.
        nobody = rollout(master, "minion* and S@10.1.0.5/24").result().value
        assert nobody["error"] == "no minion matches the target"

        flag = tmp_path / "gate"
        command = rollout(master, "minion*", f"then={{probe.paused: [{flag}, test.true]}}")
        until(flag.exists, "the function to start")
        master.kill()
        result = command.result()
        assert not result.ok
        assert "master" in result.value["error"]
        assert list(result.value["unfinished"]) == [minion.id]


@pytest.mark.one_line(3006)
def test_the_masters_modules_get_a_minions_care():
    with Lab(packaged=True) as lab:
        master = lab.master(relay=False, ext_pillar=[{"vault": {}}, {"by_hand": {}}])
        master.configure(
            file_roots={"__env__": [str(master.path())]}, file_ignore_glob=["*/ignored.py"]
        )
        by_hand = master.extmods / "pillar/by_hand.py"
        master.put_by_hand(by_hand, "def ext_pillar(*args): return {'by_hand': True}")
        vault = "def ext_pillar(*args): return {'secret': __salt__['pack.value']()}"
        master.write("_pillar/vault.py", vault)
        master.write("_modules/ignored.py", "not Python")
        master.write("_modules/pack/__init__.py", "def value(): return 'good'")
        master.write("_modules/pack/templates/conf.py", "{% if template %}")
        minion = lab.minion(started_with_runner(master).ready()).start()

        def has_its_pillar():
            minion.call("saltutil.refresh_pillar", wait=True)
            return minion.call("match.compound", "I@secret:good and I@by_hand:True")

        master.write("_grains/role.py", "def role(): return {'role': 'web'}")
        assert "pillar.vault" in rollout(master, "*").value()["master"]["synced"]
        assert minion.call("grains.get", "role") == "web"
        assert list(master.extmods.rglob("role*")) == []
        assert has_its_pillar()

        master.write("_pillar/vault.py", f"URL = BASE + '/v1'\n{vault}")
        for dry_run in (True, False):
            refused = rollout(master, "*", f"test={dry_run}").result().value
            assert "_pillar/vault.py raises NameError" in refused["error"]
            assert refused["not_tried"] == [minion.id]
        assert has_its_pillar()
        assert by_hand.exists()


@pytest.mark.one_line(3008)
def test_a_helper_that_the_workers_keep_fails_until_the_master_restarts():
    with Lab(packaged=True) as lab:
        master = lab.master(relay=False)
        master.write("_utils/kit.py", "V = 'old'")
        master.write("_modules/lookup.py", "import kit\ndef v(): return kit.V")
        minion = lab.minion(started_with_runner(master).ready()).start()
        rollout(master, "*").value()
        master.write("app.sls", "key: {{ salt['lookup.v']() }}", tree="pillar")
        minion.call("saltutil.refresh_pillar", wait=True)

        master.write("_utils/kit.py", "V = 'new'")
        for _ in range(2):
            error = rollout(master, "*").result().value["error"]
            assert re.fullmatch(r"pillar uses _utils/kit\.py, .* Restart the master, .*", error)
        master.kill()
        master.start()
        minion.answers()
        rollout(master, "*").value()
        assert minion.call("match.pillar", "key:new") is True


@pytest.mark.one_line(3007)
def test_behind_a_syndic():
    with Lab(packaged=True) as lab:
        upper = started_with_runner(lab.master(relay=False, order_masters=True))
        # Its file list never expires here. The lab's syndic works only as the user of the tests.
        lower = lab.master(relay=False, fileserver_list_cache_time=600, user=getpass.getuser())
        syndic = Syndic(upper, lower)
        started_with_runner(lower).ready()
        upper.ready()
        minion = lab.minion(lower).launch()
        syndic.launch().ready(minion.ready().deliver())
        add_dead_minion(lower, "dead", like=minion)

        result = rollout(upper, "*").result().value
        assert list(result["live"]) == [minion.id], result["summary"]
        assert result["no_answer"] == {"dead": "it did not answer a ping"}
        assert result["retcode"] == 1
        assert f"{minion.id} took pillar from another master" in result["warning"]

        # Both masters have the push, but the lower one's file list is from before it.
        for master in (upper, lower):
            master.write("_modules/fresh.py", "def here(): return True")
        stale = rollout(upper, minion.id, "timeout=15").result().value
        assert "it is served other code" in stale["failed"][minion.id]
        lower.clear_list_cache()
        assert rollout(upper, minion.id).value()["live"][minion.id]["synced"] == ["modules.fresh"]
