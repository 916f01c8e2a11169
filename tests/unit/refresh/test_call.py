"""What a waiting call decides, with its plan, its candidate and its daemon mocked."""

import enum
import errno
import itertools
from unittest import mock

import pytest
from salt.exceptions import CommandExecutionError

from _modules import _saltutil_job_call as call
from _modules import _saltutil_job_steps as waiting
from _modules._saltutil_core_data import Compiled, plain
from _modules._saltutil_core_deadline import Timeout
from _modules._saltutil_core_faults import Fault
from _modules._saltutil_core_reading import GrainsPillarLoop, Reading
from _modules._saltutil_job_masters import Refused
from _modules._saltutil_job_refresh import Refreshed
from _modules._saltutil_salt_top import Top
from _modules._saltutil_salt_trial import Trial
from _modules._saltutil_sync_install import Overtaken
from _modules._saltutil_sync_verdict import Verdict, is_fault
from _modules.saltutil import Invocation, Settings

DATA = Compiled({}, [{}], {})
GOOD = Verdict(data=DATA)
BAD = Verdict(faults=[Fault("it is bad", "file")])


class World:
    """Runs ``sync_all``, and records its steps. Each judgement takes the next of *verdicts*."""

    def __init__(self, monkeypatch):
        self.steps = []
        self.questions = []
        self.verdicts = []
        self.changed = ["modules.app"]
        self.untried = []
        self.plan_faults = []
        self.has_copied = False
        self.refresh = mock.Mock()
        self.install = mock.Mock()
        self.job = mock.Mock(continues=False, has_own_pillar=False, has_own_pillarenv=False)
        self.job.tree.return_value.lacks_proxy = False
        self.job.caller.configure_mock(calls=[], is_parallel=False)
        self.job.views.return_value = []
        self.job.refresh = self._refresh
        self.link = link = mock.Mock(may_still_land=False)
        link.handshake.snapshot.return_value = {"pillar": {}, "grains": {}}
        link.handshake.snapshot_key = b""
        monkeypatch.setattr(waiting, "find_daemon", mock.Mock(return_value=link))
        monkeypatch.setattr(waiting, "CallPlan", self._plan)
        monkeypatch.setattr(waiting, "Candidate", self._candidate)
        monkeypatch.setattr(waiting, "needing_restart", lambda *arguments: [])
        monkeypatch.setattr(call, "Job", self._job)
        monkeypatch.setattr(waiting.time, "sleep", lambda seconds: self.steps.append("pause"))

    def run(self, *verdicts, **settings):
        self.verdicts = list(verdicts)
        defaults = dict.fromkeys(Settings._fields, False)
        defaults.update(wait=True, timeout=60, expect=[], keep=None, refresh=True, served=None)
        opts = {"master": "m", "master_uri": "tcp://m", "file_client": "remote"}
        opts["extension_modules"] = "extmods"
        given = Settings(**{**defaults, **settings})
        self.job.caller.choice = None
        return call.run(Invocation("sync_all", given, None, opts, {}, {}, {}, None))

    def _job(self, opts, proxy, deadline):
        self.job.deadline = deadline
        return self.job

    def _plan(self, invocation, caller, deadline, environments, wanted):
        environments = environments or ["base"]
        self.steps.append(f"plan {','.join(environments)}")
        plan = mock.Mock(result=["modules.app"], faults=self.plan_faults, top=Top(environments))
        plan.configure_mock(unlisted=[], is_guarded=False, lacks_record=False)
        plan.configure_mock(doubt=None, suspects_top_file=False, has_copied=self.has_copied)
        plan.request.return_value = {
            "steps": ["pillar_refresh"],
            "clean_cache": False,
            "force_refresh": True,
        }
        plan.sync = mock.Mock(changed_modules=self.changed, synced=self.changed, removed=[])
        plan.sync.configure_mock(
            errors=[], writes={}, removals=[], forms=["modules"], install=self._install
        )
        plan.sync.undo = lambda: self.steps.append("undo") or True
        return plan

    def _candidate(self, tree, baseline):
        candidate = mock.Mock(tree=tree, judge=self._judge, untried=lambda *_: self.untried)
        candidate.baseline.pushed = []
        return candidate

    def _judge(self, question):
        self.steps.append("judge")
        self.questions.append(question)
        return self.verdicts.pop(0)

    def _install(self):
        self.install()
        self.steps.append("install")

    def _refresh(self, link, request, data):
        self.steps.append("refresh")
        self.refresh()
        return Refreshed([], [], {})


@pytest.fixture
def world(monkeypatch):
    return World(monkeypatch)


def test_a_good_push_is_judged_installed_and_refreshed(world):
    assert world.run(GOOD) == ["modules.app"]
    assert world.steps == ["plan base", "judge", "install", "refresh"]
    assert world.questions[0].must_compile


def test_a_dry_run_is_the_same_without_the_last_steps(world):
    assert world.run(GOOD, dry_run=True) == {"pillar": [], "grains": [], "modules": ["modules.app"]}
    assert world.steps == ["plan base", "judge"]


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_bad_push_is_refused_with_the_way_out(world, dry_run):
    with pytest.raises(
        CommandExecutionError, match=r"^it is bad. So nothing was .*blacklist.*wait=False"
    ):
        world.run(BAD, dry_run=dry_run)
    assert world.steps == ["plan base", "judge"]


def test_without_keeping_it_is_installed_and_still_fails(world):
    with pytest.raises(CommandExecutionError, match=r"^it is bad. The new files are installed$"):
        world.run(BAD, keep=False)
    assert world.steps == ["plan base", "judge", "install", "refresh"]


def test_a_sync_that_has_failed_is_not_worth_judging(world):
    world.plan_faults = [Fault("a file did not arrive")]
    with pytest.raises(CommandExecutionError, match="a file did not arrive"):
        world.run()
    assert world.steps == ["plan base"]


@pytest.mark.parametrize(
    ("untried", "continues", "compiles"),
    [([], False, []), (["modules.picky"], False, [False]), ([], True, [True])],
    ids=["nothing-to-learn", "a-module-to-try", "the-job-needs-the-data"],
)
def test_what_a_call_costs_if_no_file_changes(world, untried, continues, compiles):
    world.changed = []
    world.untried = untried
    world.job.continues = continues
    world.run(GOOD)
    assert [question.must_compile for question in world.questions] == compiles
    assert world.steps[-1] == "refresh"


def test_nothing_is_installed_while_expect_is_unmet(world):
    world.run(
        GOOD._replace(unmet=["modules.late (not on the minion)"]), GOOD, expect=["modules.late"]
    )
    assert world.steps == [
        "plan base",
        "judge",
        "pause",
        "plan base",
        "judge",
        "install",
        "refresh",
    ]


def test_what_stocks_sync_has_copied_is_refreshed_while_expect_is_unmet(world):
    world.has_copied = True
    world.run(GOOD._replace(unmet=["modules.late (not yet)"]), GOOD, expect=["modules.late"])
    assert world.steps[:5] == ["plan base", "judge", "install", "refresh", "pause"]


def test_a_move_is_planned_again_with_the_same_compile(world):
    moved = GOOD._replace(environments=["dev"])
    world.run(moved, moved)
    assert world.steps == ["plan base", "judge", "plan dev", "judge", "install", "refresh"]
    assert [question.compiled for question in world.questions] == [None, DATA]


def test_moves_in_a_circle_fail(world):
    with pytest.raises(CommandExecutionError, match="does not settle: it chooses dev and base"):
        world.run(*(GOOD._replace(environments=[name]) for name in ("dev", "base", "dev")))
    assert "install" not in world.steps


def test_a_call_that_is_overtaken_judges_again(world):
    world.install.side_effect = [Overtaken, None]
    assert world.run(GOOD, GOOD) == ["modules.app"]
    assert world.steps == ["plan base", "judge", "plan base", "judge", "install", "refresh"]


def refused(**answer):
    return Refused([Fault("it has failed")], [answer])


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (refused(unchanged=True), "So nothing was installed"),
        (refused(unchanged=False), "The new files are installed"),
        (refused(), "The new files are installed"),
        (Timeout("it has failed"), "The new files are installed"),
    ],
)
def test_the_old_files_come_back_only_if_the_daemon_is_known_to_be_as_it_was(world, error, said):
    world.refresh.side_effect = error
    with pytest.raises(CommandExecutionError, match=f"^it has failed. {said}"):
        world.run(GOOD)
    assert ("undo" in world.steps) == ("nothing" in said)


def test_a_rollout_is_not_told_of_ways_out_that_it_lacks(world):
    with pytest.raises(CommandExecutionError, match="nothing was installed") as raised:
        world.run(BAD, served={})
    assert "wait=False" not in str(raised.value)


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        ("file", ["extmod_blacklist", "use sync_all", "wait=False"]),
        ("pillar", ["wait=False"]),
        ("other", []),
    ],
)
def test_a_refusal_gives_only_the_advice_that_fits_its_cause(world, kind, advice):
    with pytest.raises(CommandExecutionError, match="nothing was installed") as raised:
        world.run(Verdict(faults=[Fault("it is bad", kind)]))
    possible = ["extmod_blacklist", "use sync_all", "wait=False", "keep_last_good"]
    assert [each for each in possible if each in str(raised.value)] == advice


def test_a_repeat_that_times_out_in_its_refresh_says_so(world):
    world.changed = []
    world.refresh.side_effect = Timeout("timed out waiting for the minion's refresh")
    world.link.may_still_land = True
    with pytest.raises(
        CommandExecutionError, match=r"minion's refresh. The refresh may still land$"
    ):
        world.run(GOOD._replace(unmet=["modules.late (not yet)"]), GOOD, expect=["modules.late"])


def test_a_side_effect_that_fails_before_the_daemon_is_asked_goes_on_as_stocks(world, monkeypatch):
    world.link.has_been_asked = False
    monkeypatch.setattr(call, "run_plain", lambda invocation, job: invocation.settings.wait)
    assert world.run(BAD, is_side_effect=True) is False


def test_a_full_disk_is_the_machines_fault(world):
    world.install.side_effect = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(CommandExecutionError, match=r"^this machine reports.*No space left"):
        world.run(GOOD)


LOADS = Trial()
RAISES = Trial("why", raises=True)
LACKS = Trial("why", lacks_import=True)
DECLINES = Trial("why")


@pytest.mark.parametrize(
    ("now", "before", "unchanged", "pushed"),
    [
        (DECLINES, LOADS, False, False),
        (LACKS, LOADS, True, True),
        (LACKS, LACKS, False, False),
        (LACKS, None, False, False),
        (RAISES, LOADS, True, True),
        (RAISES, None, False, True),
        (RAISES, DECLINES, False, True),
        (RAISES, RAISES, False, True),
    ],
)
def test_which_modules_are_faults(now, before, unchanged, pushed):
    assert is_fault(now, before, pushed=False) is unchanged
    assert is_fault(now, before, pushed=True) is pushed


def settled(read, compile_from, held):
    """Return the last reading, the number of compiles and the number of reads."""
    read = mock.Mock(side_effect=read)
    loop = GrainsPillarLoop(read, held)
    compiles = 1
    while loop.needs_another_compile(compile_from(loop.reading.grains)):
        compiles += 1
    return loop.reading, compiles, read.call_count


def zone(pillar):
    return Reading({"zone": pillar.get("zone")}, reads_pillar=True)


def test_grains_that_read_no_pillar_are_read_once():
    assert settled(lambda pillar: Reading({}), lambda grains: {"a": 2}, {"a": 1})[1:] == (1, 1)


@pytest.mark.parametrize(
    ("pillar", "grain", "compiles", "reads"),
    [
        ({"zone": "a"}, "a", 1, 1),
        ({"zone": "a", "other": 1}, "a", 1, 2),
        ({"zone": "b"}, "b", 2, 3),
        ({"_errors": ["broken"]}, "a", 1, 3),
    ],
)
def test_what_settling_costs(pillar, grain, compiles, reads):
    reading, *cost = settled(zone, lambda grains: pillar, {"zone": "a"})
    assert (reading.grains, reading.fault, cost) == ({"zone": grain}, None, [compiles, reads])


def test_settling_gives_up_and_names_no_value():
    reading, compiles, _ = settled(zone, lambda grains: {"zone": f"{grains['zone']}s3cret"}, {})
    assert compiles == 4 and "do not settle" in reading.fault.text
    assert "s3cret" not in reading.fault.text


def test_a_clock_beside_a_token_is_no_circle():
    ticks = itertools.count()

    def read(pillar):
        return Reading({"zone": pillar["zone"], "now": next(ticks)}, reads_pillar=True)

    reading, compiles, _ = settled(
        read, lambda _: {"zone": "a", "token": next(ticks)}, {"zone": "a"}
    )
    assert (reading.fault, compiles) == (None, 1)


def test_users_data_becomes_plain():
    class Tier(str, enum.Enum):
        GOLD = "gold"

    value = plain({Tier.GOLD: (Tier.GOLD, [enum.IntEnum("Size", "SMALL").SMALL, b"x", None])})
    assert repr(value) == "{'gold': ('gold', [1, b'x', None])}"
