"""The decisions that are kept apart from I/O."""

import itertools
from unittest import mock

import pytest
from salt.exceptions import SaltInvocationError

from _modules import _saltutil_expect as expect
from _modules import _saltutil_wait as masters
from _modules._saltutil_grains import Breakage, is_to_blame
from _modules._saltutil_sync.engine import Rules, deletable
from _modules._saltutil_sync.files import loaded_as
from _modules._saltutil_sync.own import UNSYNCED_MARK
from _modules._saltutil_sync.record import held_baseline, note_good_sync

OWN = ["saltutil.py", "_saltutil_old.py"]


@pytest.mark.parametrize(
    "condition",
    [
        "modules.fresh",
        "utils.kit.helper",
        "I@db:host:*",
        "G@role:web and I@tier:prod",
        "( G@a:b or P@c:d.* ) not I|@a:b|c",
        "web* and G@role:web",
        "J@users:*:shell:/bin/.*sh",
        "G@role:",
        "S@10.0.0.0/8 or S@::1",
    ],
)
def test_good_conditions(condition):
    assert expect.parse(f" {condition}\n") == expect.parse([condition]) == [condition]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        *((value, "a condition or a list") for value in ([], True, 5, {"I@a": "b"}, [None])),
        *((value, "is incomplete") for value in ("", "I@a:b and", "( I@a:b", "not")),
        *((value, "out of place") for value in ("and I@a:b", "I@a:b I@c:d", "I@a:b )", "( )")),
        ("not not I@a:b", "out of place"),
        ("S@10.0.0.1/8", "is no address or network"),
        *((value, "no matcher such as") for value in ("fresh", "module.fresh")),
        *((value, "is not a matcher") for value in ("X@a:b", "(I@a:b", "modules.a,modules.b")),
        *((value, "needs a key and a value") for value in ("I@db", "I@:b")),
        ("modules.a and I@a:b", "an item of its own"),
        ("J@a:[", "is no regular expression"),
    ],
)
def test_malformed_conditions_name_the_cause(value, cause):
    with pytest.raises(SaltInvocationError, match=f"^expect must be.*{cause}"):
        expect.parse(value)


def test_the_third_attempt_comes_after_six_seconds_and_one_after_the_list_cache():
    starts = list(itertools.accumulate(itertools.islice(expect.pauses(), 5)))
    assert starts[1] >= 6 and 20 < starts[-1] < 25


def answer(name, outcome):
    return {"name": name, "outcome": outcome, "cause": f"it is {outcome}"}


@pytest.mark.parametrize(
    ("origin", "outcomes", "satisfied", "failure"),
    [
        ("a", {0: "fresh"}, True, None),
        ("a", {1: "fresh"}, False, None),
        ("a", {0: "unreachable"}, False, "master a: it is unreachable"),
        ("a", {0: "fresh", 1: "failed"}, True, "it is failed"),
        (None, {0: "unreachable"}, False, None),
        (None, {0: "unreachable", 1: "fresh"}, True, None),
    ],
)
def test_which_masters_count(origin, outcomes, satisfied, failure):
    needed = masters.needed_connections([{"name": "a"}, {"name": "b"}], origin)
    answers = {index: answer("ab"[index], outcome) for index, outcome in outcomes.items()}
    assert masters.is_satisfied(answers, needed) is satisfied
    assert [fault.text for fault in masters.failure(answers, needed)] == [failure] * bool(failure)


def test_a_master_that_showed_life_is_never_skipped():
    assert masters.reason_to_skip({"suspect": True}, seen_alive=True, time_is_up=True) is None
    assert masters.reason_to_skip({"suspect": False}, seen_alive=False, time_is_up=False) is None
    assert masters.reason_to_skip({"suspect": True}, seen_alive=False, time_is_up=False)


def test_other_peoples_files_go_with_their_bytecode_and_cost_no_request():
    served = mock.Mock()
    present = ["a.py", "b.py", "__pycache__/a.cpython-311.pyc", "__pycache__/b.cpython-311.pyc"]
    assert deletable(Rules("modules", None, ()), present, {"a.py"}, served) == present[1::2]
    served.assert_not_called()


@pytest.mark.parametrize(
    ("wanted", "blacklist", "served", "deleted"),
    [
        ([], [], ["saltutil.py"], []),
        (["saltutil.py"], [], ["saltutil.py"], ["_saltutil_old.py"]),
        ([], [], [], OWN),
        ([], ["saltutil", "_saltutil_old"], OWN, OWN),
    ],
    ids=["another-environment", "upgrade", "uninstall", "blacklist"],
)
def test_when_our_own_files_go(wanted, blacklist, served, deleted):
    serves = mock.Mock(side_effect=lambda path: path.removeprefix("_modules/") in served)
    assert deletable(Rules("modules", None, blacklist), OWN, wanted, serves) == deleted


def test_what_salt_loads():
    files = ["a.py", "a.abi3.so", "a/__init__.py", "a/b.py", "a/b/__init__.py", "_a.py", ".#a.py"]
    assert [*map(loaded_as, files)] == ["a", "a", "a", None, None, None, None]


@pytest.mark.parametrize(
    ("held", "pushed"),
    [
        ([], ""),
        (["grains/rack.py"], ""),
        (["modules/app.py"], "modules.in_base modules.in_prod"),
        (["modules/saltutil.py"], "modules.in_base"),
        (["states/saltutil_refresh.py"], "modules.in_base modules.in_prod returners.audit"),
        (["modules/saltutil.py", "states/saltutil_refresh.py", UNSYNCED_MARK], ""),
    ],
)
def test_a_first_sync_is_known_by_what_the_machine_holds(tmp_path, held, pushed):
    opts = {"extension_modules": "extmods", "cachedir": str(tmp_path), "id": "m"}
    arriving = ["modules.in_base", "modules.in_prod", "returners.audit"]
    sync = mock.Mock()
    sync.server.listed_so_far = lambda saltenv: ["_modules/in_base.py", "_returners/audit.py"]
    assert held_baseline(opts, sync, arriving, held, "modules").pushed == pushed.split()
    note_good_sync(opts, ["modules"], is_whole=True)
    assert held_baseline(opts, sync, arriving, held, "modules").pushed == arriving


@pytest.mark.parametrize(
    ("source", "lost", "known", "explained", "blamed"),
    [
        ("m", [], {"m.f": ["rack"]}, False, False),
        ("m", ["rack"], {"m.f": ["rack"]}, True, True),
        ("m.f", ["rack"], {"m": ["rack"]}, True, True),
        ("m.old", ["rack"], {"m.f": ["rack"]}, False, False),
        ("m", ["rack"], {"other.f": ["rack"]}, False, False),
        ("m", ["role"], {}, False, True),
        ("m", ["role"], {}, True, False),
        ("m", ["rack"], {}, True, True),
        ("m", ["role"], {"m": []}, False, False),
        ("m", ["role"], {"other.f": ["os"]}, False, True),
    ],
)
def test_which_broken_source_is_blamed(tmp_path, source, lost, known, explained, blamed):
    path = tmp_path / "m.py"
    path.write_text("def f(): return {'rack': 1 / 0}")
    broken = Breakage(source, "raises", str(path))
    assert is_to_blame(broken, lost, known, lost if explained else ()) is blamed
