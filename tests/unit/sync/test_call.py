"""What a waiting sync decides, with its push, its judge and its daemon mocked."""

import errno
from unittest import mock

import pytest
from salt.exceptions import CommandExecutionError

from _modules import _saltutil_call as refresh
from _modules._saltutil_child import Timeout
from _modules._saltutil_errors import Fault
from _modules._saltutil_preview import Compiled
from _modules._saltutil_sync import call
from _modules._saltutil_sync.judge import Verdict, is_fault
from _modules._saltutil_sync.top import Top
from _modules._saltutil_sync.trial import Trial
from _modules._saltutil_sync.workspace import Overtaken
from _modules._saltutil_wait import Refused
from _modules.saltutil import Invocation, Settings

DATA = Compiled({}, [{}], {})
GOOD = Verdict(data=DATA)
BAD = Verdict(faults=[Fault("it is bad", "file")])


class World:
    """Runs ``sync_all``, and records its steps. Each judgement takes the next of *verdicts*."""

    def __init__(self, monkeypatch):
        self.steps = []
        self.questions = []
        self.compiles = []
        self.verdicts = []
        self.changed = ["modules.app"]
        self.untried = []
        self.plan_faults = []
        self.has_copied = False
        self.refresh = mock.Mock()
        self.install = mock.Mock()
        self.job = mock.Mock(continues=False, has_own_pillar=False, has_own_pillarenv=False)
        self.job.configure_mock(choice=None, is_parallel=False, running_state=None)
        self.job.views.side_effect = list
        self.job.switch.return_value = []
        self.link = link = mock.Mock(may_still_land=False, refresh=self._refresh)
        link.handshake.snapshot.return_value = {"pillar": {}, "grains": {}}
        link.handshake.snapshot_key = b""
        monkeypatch.setattr(refresh, "find_daemon", mock.Mock(return_value=link))
        monkeypatch.setattr(refresh, "Job", lambda opts: self.job)
        monkeypatch.setattr(refresh, "renew_imports", lambda opts: None)
        monkeypatch.setattr(refresh.time, "sleep", lambda seconds: self.steps.append("pause"))
        monkeypatch.setattr(call, "Push", self._push)
        monkeypatch.setattr(call, "needing_restart", lambda *arguments: [])

    def run(self, *verdicts, **settings):
        self.verdicts = list(verdicts)
        defaults = dict.fromkeys(Settings._fields, False)
        defaults.update(wait=True, timeout=60, expect=[], keep=None, refresh=True, served=None)
        opts = {"master": "m", "master_uri": "tcp://m", "file_client": "remote"}
        opts["extension_modules"] = "extmods"
        given = Settings(**{**defaults, **settings})
        return call.run(Invocation("sync_all", given, None, opts, {}, {}, {}, None))

    def _push(self, sync_call, environments):
        environments = environments or ["base"]
        self.steps.append(f"plan {','.join(environments)}")
        push = mock.MagicMock(faults=self.plan_faults, top=Top(environments), doubt=None)
        push.__enter__.return_value = push
        push.plan = refresh.Plan(["modules.app"], {"pillar_refresh": {}})
        push.configure_mock(is_guarded=False, lacks_record=False, is_undone=False)
        push.configure_mock(suspects_top_file=False, has_copied=self.has_copied)
        push.sync = mock.Mock(changed_modules=self.changed, synced=self.changed, removed=[])
        push.sync.configure_mock(writes={}, removals=[], forms=["modules"])
        push.judge.return_value = mock.Mock(tree=sync_call.tree, verdict=self._verdict)
        push.judge().has_modules_to_try = lambda names: bool(names or self.untried)
        push.install = self._install

        def undo():
            self.steps.append("undo")
            self.refresh.side_effect = None
            push.is_undone = True

        push.undo = undo
        return push

    def _verdict(self, question, names, top, must_compile):
        self.steps.append("judge")
        self.questions.append(question)
        self.compiles.append(must_compile)
        return self.verdicts.pop(0)

    def _install(self, whole_or_not_at_all):
        self.install()
        self.steps.append("install")
        return []

    def _refresh(self, request, origin):
        self.steps.append("refresh")
        self.refresh()
        return []


@pytest.fixture
def world(monkeypatch):
    return World(monkeypatch)


def test_a_good_push_is_judged_installed_and_refreshed(world):
    assert world.run(GOOD) == ["modules.app"]
    assert world.steps == ["plan base", "judge", "install", "refresh"]
    assert world.compiles == [True]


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
    assert world.compiles == compiles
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


def test_a_failure_says_that_stocks_sync_has_installed_the_files(world):
    world.has_copied = True
    world.changed = []
    world.untried = ["modules.app"]
    with pytest.raises(CommandExecutionError, match=r"^it is bad. The new files are installed$"):
        world.run(BAD)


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


def test_an_undo_that_times_out_does_not_hide_the_cause(world):
    world.link.refresh = mock.Mock(side_effect=[refused(unchanged=True), Timeout("timed out")])
    with pytest.raises(CommandExecutionError, match=r"^it has failed. The old files.*timed out$"):
        world.run(GOOD)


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
    monkeypatch.setattr(call.SyncCall, "_without_waiting", lambda self: self.settings.wait)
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
