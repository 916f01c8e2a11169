"""The jobs that one minion gets, and how its outcome is put into words."""

import pytest

from _runners._saltutil_rollout.git import Use
from _runners._saltutil_rollout.plan import Outcome
from _runners._saltutil_rollout.report import line
from tests.lab.simulation import (
    ONE_ENVIRONMENT,
    PING,
    TWO_ENVIRONMENTS,
    Answer,
    Served,
    SimulatedBus,
    details,
    result,
    simulate,
)

IDLE = Answer(details())
NEW_PILLAR = Answer(details(pillar=["tier"]))
NEW_MODULE = Answer(details(synced=["modules.new"]))
OTHER_CODE = Answer(details(digest="old"))
REFUSED = Answer("ERROR executing 'saltutil.sync_all': invalid keyword arguments", ok=False)
DONE = Answer("/a/path")
BAD_KEYWORD = "ERROR executing 'state.apply': The following keyword arguments are not valid: x=1"
BUSY = Answer(['The function "state.highstate" is running as PID 7 and was started at'], ok=False)
NOTHING_PENDING = {"pillar": [], "grains": [], "modules": []}


def takes(*parameters):
    return Answer({"saltutil.sync_all": {"args": ["saltenv", *parameters]}})


IS_STOCK = takes("clean_pillar_cache")
IS_CURRENT = takes("clean_pillar_cache", "wait", "served")
IS_CURRENT_ON_3006_0 = takes("wait", "served")
OLD_PYTHON = "saltutil-wait needs Python 3.10 or later, and this minion has 3.6.15. Upgrade it"


def states(**results):
    return {
        f"test_|-{name}_|-{name}_|-nop": {"result": result, "comment": "secret", "changes": {}}
        for name, result in results.items()
    }


class Run:
    """Gives one minion's jobs these answers, all of them."""

    def __init__(self, answers, served=TWO_ENVIRONMENTS, signs=lambda *_: True, **arguments):
        """*signs* answers a check, by its function and the time. None stands for silence."""
        answers = list(answers)
        self.jobs = []
        self.args = []
        self.arguments = arguments

        def answer(minion, call):
            if call == PING:
                return Answer(True)
            if call.function in ("saltutil.find_job", "state.running"):
                sign = signs(call.function, bus.time)
                return None if sign is None else Answer(sign)
            self.jobs.append({"function": call.function.removeprefix("saltutil."), **call.kwargs})
            self.args.append(call.args)
            return answers.pop(0)

        bus = SimulatedBus(["m"], answer)
        fleet = simulate(bus, served, **arguments)
        assert answers == []
        self.seconds = bus.time
        self.outcome = fleet.window.outcomes["m"]
        self.plan = fleet.plans["m"]
        self.line = line("m", self.outcome, self.plan)

    def each(self, argument):
        return [job.get(argument) for job in self.jobs]

    def result(self, minions="m"):
        plans = dict.fromkeys(minions, self.plan)
        return result(dict.fromkeys(minions, self.outcome), plans, self.arguments)


@pytest.mark.parametrize(
    ("answer", "served", "arguments"),
    [
        (IDLE, TWO_ENVIRONMENTS, {}),
        (NEW_PILLAR, TWO_ENVIRONMENTS, {}),
        (NEW_PILLAR, TWO_ENVIRONMENTS, {"saltenv": "prod"}),
        (Answer(details(["tier"], ["modules.new"])), TWO_ENVIRONMENTS, {"expect": ["modules.new"]}),
    ],
)
def test_one_job_is_enough(answer, served, arguments):
    run = Run([answer], served, **arguments)
    waiting = {"wait": True, "details": True, "clean_pillar_cache": True, "timeout": 120}
    assert run.outcome.status == "live"
    assert run.jobs == [{"function": "sync_all", "served": {"base": "new"}, **waiting, **arguments}]


def test_for_commit_a_minion_with_stocks_sync_is_asked_which_environments_it_uses():
    answers = [Answer(details(digest=None)), Answer("dev"), Answer({"prod": ["app"]})]
    assert Run(answers, commit="abcdef0").plan.use == Use(("prod",), "dev")


def test_no_job_starts_after_the_timeout():
    late = IS_STOCK._replace(seconds=6)
    assert "timed out after 5 s" in Run([REFUSED, late], timeout=5).outcome.cause


def test_a_minion_is_live_only_once_it_shows_the_masters_code():
    assert Run([OTHER_CODE, OTHER_CODE, NEW_MODULE]).line == "m: live: synced modules.new"
    run = Run([OTHER_CODE] * 4, timeout=12)
    assert run.outcome.status == "failed"
    assert "it is served other code" in run.outcome.cause


def test_a_refusal_is_final_whatever_its_words():
    cause = "modules.new does not load: TypeError: f() got an unexpected keyword argument 'x'"
    assert Run([Answer(f"ERROR: {cause}", ok=False)]).line == f"m: failed: {cause}"


@pytest.mark.parametrize("release", [IS_CURRENT, Answer({}), Answer("ERROR", ok=False)])
def test_so_is_any_other_error_unless_the_minion_is_seen_to_take_less(release):
    assert Run([REFUSED, release]).line == "m: failed: invalid keyword arguments"


def options(**lists):
    return Answer({"extension_modules": "/extmods", **lists})


def test_a_stock_minion_gets_our_files_and_no_stock_sync():
    run = Run([REFUSED, IS_STOCK, options(), *[DONE] * 4, IS_CURRENT, IDLE])
    assert run.each("function")[3:7] == ["cp.get_file", "cp.cache_file", "cp.get_file", "file.move"]
    assert run.plan.changes()["synced"] == ["modules.saltutil", "states.saltutil_refresh"]


@pytest.mark.parametrize(("top", "source"), [(Answer({"prod": []}), "prod"), (REFUSED, "draft")])
def test_if_base_lacks_our_files_the_minions_own_environment_comes_first(top, source):
    served = Served(["base", "draft", "prod"], ("draft", "prod"))
    run = Run([REFUSED, IS_STOCK, top, options(), *[DONE] * 4, IS_CURRENT, IDLE], served)
    assert run.each("saltenv")[4:7] == [source] * 3


@pytest.mark.parametrize(
    "lists",
    [{"extmod_whitelist": {"modules": ["app"]}}, {"extmod_blacklist": {"modules": ["saltutil"]}}],
)
def test_a_minion_that_keeps_us_out_is_left_alone(lists):
    assert "keeps the module saltutil out" in Run([REFUSED, IS_STOCK, options(**lists)]).line


def test_a_minion_that_keeps_only_the_states_out_gets_the_rest():
    lists = options(extmod_whitelist={"modules": ["saltutil"], "states": []})
    run = Run([REFUSED, IS_STOCK, lists, *[DONE] * 3, IS_CURRENT, IDLE])
    assert run.plan.changes()["synced"] == ["modules.saltutil"]


def test_a_download_that_fails_is_not_put_in_place():
    run = Run([REFUSED, IS_STOCK, options(), DONE, DONE, Answer("")])
    assert "could not deliver saltutil-wait: cp.get_file failed" in run.outcome.cause


def test_rollouts_that_deliver_at_once_do_not_fail_each_other():
    def deliver(rollout_id, *rest):
        served = TWO_ENVIRONMENTS._replace(rollout_id=rollout_id)
        return Run([REFUSED, IS_STOCK, options(), *[DONE] * 3, *rest], served)

    winner = deliver("one", DONE, IS_CURRENT, IDLE)
    loser = deliver("two", REFUSED, IS_CURRENT, IDLE)
    assert (winner.outcome.status, loser.outcome.status) == ("live", "live")
    assert winner.args[6][0] != loser.args[6][0]
    assert "file.move failed" in deliver("three", REFUSED, IS_STOCK).line


def test_a_stock_minion_is_left_alone_if_the_master_has_nothing_to_give_it():
    run = Run([REFUSED, IS_STOCK], Served(["base"], ()), saltenv="base")
    assert "serves no _modules/saltutil.py" in run.outcome.cause


@pytest.mark.parametrize(
    "answers",
    [
        [Answer({"modules": ["secret"]})],
        [Answer({"secret": 1}, False), IS_CURRENT],
        *([Answer({**details(), key: 7})] for key in ("changed", "code", "masters", "dropped")),
    ],
)
def test_a_return_of_another_shape_fails_and_is_not_quoted(answers):
    assert Run(answers).line == "m: failed: it returned an unexpected dict"


def test_a_line_shows_only_modules_that_newly_do_not_load():
    not_loaded = {"modules.always": "no such platform", "modules.new": "it declines"}
    run = Run([Answer(details(not_loaded=not_loaded, newly_not_loaded=["modules.new"]))])
    assert run.line == "m: live: newly not loaded modules.new"
    assert run.plan.changes()["not_loaded"] == not_loaded
    assert Run([Answer(details(not_loaded=not_loaded))]).line == "m: live: no changes"


def test_removed_keys_are_marked():
    dropped = {"pillar": ["lost"], "grains": []}
    run = Run([Answer(details(["changed", "lost"], dropped=dropped))], ONE_ENVIRONMENT)
    assert run.line == "m: live: pillar lost (removed), changed"
    assert run.plan.changes()["dropped"] == dropped


def test_a_dry_run_only_asks():
    run = Run([Answer({**NOTHING_PENDING, "pillar": ["a"]})], test=True, then="state.apply")
    assert run.each("function") == ["pending"]
    assert run.each("kwarg") == [{"clean_pillar_cache": True}]
    assert run.line == "m: pending: pillar a"
    dry = run.result()
    assert dry["retcode"] == 0
    assert dry["then"] == {"m": [{"function": "state.apply", "passed": None}]}
    assert "Then: not run, because of test=True" in dry["summary"]
    assert "states were not compared" in dry["summary"]


def test_a_sync_that_lacks_clean_pillar_cache_is_not_given_it():
    delivery = [takes(), options(), *[DONE] * 4]
    for before in ([], delivery):
        run = Run([REFUSED, *before, IS_CURRENT_ON_3006_0, OTHER_CODE, IDLE])
        assert run.outcome.status == "live"
        assert run.each("clean_pillar_cache")[-2:] == [None, None]
        assert all(run.each("served")[-2:])
    run = Run([REFUSED, IS_CURRENT_ON_3006_0, Answer(NOTHING_PENDING)], test=True)
    assert (run.outcome.status, run.jobs[-1]["kwarg"]) == ("pending", {})


@pytest.mark.parametrize("test", [False, True])
def test_a_python_that_is_too_old_is_named_and_the_push_is_not_blamed(test):
    too_old = Answer(f"ERROR: {OLD_PYTHON}", ok=False)
    for answers in ([too_old], [REFUSED, IS_CURRENT_ON_3006_0, too_old]):
        failed = Run(answers, test=test).result()
        assert failed["failed"] == {"m": OLD_PYTHON}
        assert "revert" not in failed["summary"]


def test_a_dry_run_fails_where_expect_would():
    unmet = Answer({**NOTHING_PENDING, "unmet": ["modules.new"]})
    run = Run([unmet], test=True, expect="modules.new")
    assert run.each("expect") == [["modules.new"]]
    assert run.line == "m: failed: expect would be unmet: modules.new"


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Answer(False), "app.check returned False"),
        (Answer("ERROR: secret", ok=False), "app.check failed"),
        (Answer(["Rendering SLS failed: secret"], ok=False), "app.check failed"),
        (
            Answer("'app.check' is not available.", ok=False),
            "app.check is not available: check its name",
        ),
        (Answer(states(good=True, bad=False)), "app.check failed in state 2 of the run"),
    ],
)
def test_a_function_of_then_that_fails_skips_the_rest_and_is_not_quoted(answer, cause):
    run = Run([IDLE, Answer(None), answer], then=["app.first", "app.check", "app.last"])
    assert run.line == f"m: failed: {cause}; see job 4"
    assert [each["passed"] for each in run.plan.then] == [True, False, None]
    assert "secret" not in repr(run.plan.then)


def test_then_may_outlast_the_timeout_of_the_sync():
    run = Run([IDLE, Answer(states(good=True), seconds=900)], then="state.apply")
    counts = {"succeeded": 1, "changed": 0, "failed": 0, "failed_ids": []}
    assert run.plan.then == [
        {"function": "state.apply", "passed": True, "jid": "3", "states": counts}
    ]


def test_then_timeout_covers_all_of_the_functions():
    slow = Answer(True, seconds=20)
    run = Run([IDLE, slow, slow], then=["app.first", "app.last"], then_timeout=30)
    assert run.outcome.status == "no_answer"
    assert run.seconds == pytest.approx(32, abs=1)


def test_a_minion_that_dies_during_then_is_noticed():
    run = Run([IDLE, None], signs=lambda _, time: time < 200 or None, then="state.apply")
    assert run.outcome.status == "no_answer"
    assert 200 < run.seconds < 225


def test_a_minion_whose_checks_queue_behind_its_job_is_awaited():
    limited = Answer(details(queues_jobs=True))

    def run(answer, **arguments):
        return Run([limited, answer], signs=lambda *_: None, then="app.slow", **arguments)

    assert run(Answer(True, seconds=3000)).outcome.status == "live"
    assert run(Answer(True, seconds=5000), then_timeout=6000).outcome.status == "live"
    dead = run(None)
    assert dead.outcome.status == "no_answer"
    assert 3600 < dead.seconds < 3800


def test_a_minion_that_is_not_served_the_commit_runs_nothing():
    pinned = details()
    pinned["code"]["digests"] = {"pinned": "new"}
    run = Run([Answer(pinned)], commit="abcdef0", then="state.apply")
    assert run.line.startswith("m: failed: it is not served commit abcdef0, from saltenv pinned")


def test_a_state_run_that_meets_another_is_queued_within_then_timeout():
    run = Run([IDLE, BUSY, Answer(states(good=True), seconds=50)], then="state.apply")
    assert run.each("queue") == [None, None, True]
    assert run.outcome.status == "live"
    run = Run([IDLE, BUSY, None], then="state.apply", then_timeout=30)
    assert run.outcome.cause.endswith("did not return in 29 s; it may still run")


@pytest.mark.parametrize("then", [{"state.apply": [{"queue": False}]}, "app.deploy"])
def test_only_salts_own_functions_are_queued_and_only_if_the_caller_has_not_chosen(then):
    assert "another state run was going on" in Run([IDLE, BUSY], then=then).outcome.cause


def test_a_queued_job_is_awaited_even_if_a_check_falls_between_two_runs():
    def signs(function, time):
        return function == "state.running" and not 10 < time < 20

    run = Run([IDLE, Answer(states(good=True), seconds=900)], signs=signs, then="state.apply")
    assert run.outcome.status == "live"


def test_a_job_that_a_living_minion_has_lost_is_given_up():
    run = Run([IDLE, None], signs=lambda *_: False, then="state.apply")
    assert run.outcome.cause.endswith("is not seen to run; it may still run")
    assert run.seconds < 40


def test_the_summary_ends_with_the_failures():
    outcomes = {
        "a": Outcome("failed", "broken", suspects_push=True),
        "b": Outcome("live"),
        "c": Outcome("failed", "broken"),
        "d": Outcome("not_tried"),
    }
    known = {"stopped": "enough", "master": {"synced": ["pillar.new"], "removed": ["pillar.old"]}}
    assert result(outcomes, {"b": Run([IDLE]).plan}, **known)["summary"].splitlines() == [
        "Minions: 1 of 4 live, 1 not tried, 2 failed",
        "Master: synced pillar.new; removed pillar.old",
        "Stopped: enough",
        "The master still serves this push. If it is the cause, fix or revert it",
        "Not tried: d",
        "Failed: a, c",
        "    broken",
    ]


@pytest.mark.parametrize("status", ["failed", "no_answer", "unfinished", "not_tried"])
def test_only_live_minions_make_a_success(status):
    live = {"a": Outcome("live")}
    plans = {"a": Run([IDLE]).plan}
    for key in ("retcode", "exit_code"):
        assert result(live, plans)[key] == 0
        assert result({**live, "b": Outcome(status)}, plans)[key] == 1


@pytest.mark.parametrize(
    ("answers", "advised"),
    [
        ([Answer("ERROR: the pillar failed to render", ok=False)], True),
        ([IDLE, Answer(states(bad=False), ok=False)], True),
        ([IDLE, Answer("'state.apply' is not available.", ok=False)], False),
        ([IDLE, Answer(BAD_KEYWORD, ok=False)], False),
        ([IDLE, BUSY, None], False),
        ([Answer("ERROR: Minion in blackout mode. Set", ok=False)], False),
        ([REFUSED, IS_STOCK, REFUSED], False),
    ],
)
def test_only_a_push_that_may_be_the_cause_is_to_be_reverted(answers, advised):
    failed = Run(answers, then="state.apply", then_timeout=60).result()
    assert failed["retcode"] == 1
    assert ("revert" in failed["summary"]) is advised


def test_states_are_counted():
    ran = states(same=True, new=True)
    ran["test_|-new_|-new_|-nop"]["changes"] = {"secret": 1}
    run = Run([IDLE, Answer(ran), Answer(True)], then=["state.apply", "app.check"])
    assert run.line == "m: live: passed state.apply (2 succeeded, 1 changed, 0 failed), app.check"
    both = run.result("ab")
    assert "States: 4 succeeded, 2 changed, 0 failed, on 2 minions" in both["summary"]


@pytest.mark.parametrize(
    ("synced", "removed", "shown"),
    [
        (
            ["modules._saltutil_a.b", "modules.app", "modules.saltutil", "runners._saltutil_c.d"],
            ["modules._saltutil_old", "runners._rollout_old"],
            "synced saltutil-wait, modules.app",
        ),
        (["modules.saltutil_mine"], [], "synced modules.saltutil_mine"),
        ([], ["modules._saltutil_a", "modules.saltutil"], "removed saltutil-wait"),
    ],
)
def test_our_own_files_are_named_as_one(synced, removed, shown):
    summary = result({}, {}, master={"synced": synced, "removed": removed})["summary"]
    assert f"Master: {shown}" in summary.splitlines()
