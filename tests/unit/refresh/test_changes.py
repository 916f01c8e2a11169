import datetime
import enum

import pytest

from _modules._saltutil_data import changed_keys, differs, dropped_keys, plain, snapshot


def test_changed_keys_names_only_the_top_level():
    before = snapshot({"pillar": {"same": 1, "deep": {"a": 1}, "gone": None}, "grains": {"pid": 1}})
    after = snapshot({"pillar": {"same": 1, "deep": {"a": 2}, 80: None}, "grains": {"pid": 2}})
    assert changed_keys(before, after) == {"pillar": ["80", "deep", "gone"], "grains": []}


def test_the_empty_schedule_that_a_refresh_adds_is_no_change():
    after = snapshot({"pillar": {"schedule": {}}})
    assert changed_keys(snapshot({}), after)["pillar"] == []


def test_a_huge_change_still_fits_in_one_event():
    after = snapshot({"pillar": {f"{n}".ljust(999, "k"): n for n in range(9999)}})
    assert 0 < len(str(changed_keys(snapshot({}), after))) < 60_000


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        (1, True, True),
        (1, 1.0, True),
        ("1", 1, True),
        (float("nan"), float("nan"), False),
        ({1: 0}, {"1": 0}, True),
        (datetime.date(2000, 1, 1), datetime.date(2000, 1, 2), True),
        ((1, 2), [1, 2], False),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, False),
    ],
)
def test_a_key_is_reported_when_its_value_really_changed(old, new, changed):
    before, after = (snapshot({"pillar": {"key": value}}) for value in (old, new))
    assert changed_keys(before, after)["pillar"] == ["key"] * changed
    assert differs("pillar", {"key": [old]}, {"key": [new]}) is changed


@pytest.mark.parametrize(
    ("sent", "changed"),
    [
        ({"days": 9, "maxrunning": 2}, []),
        ({"days": 8, "maxrunning": 2}, ["schedule"]),
        ({"days": 9, "maxrunning": 2, "splay": 5}, ["schedule"]),
        ({"days": 9}, ["schedule"]),
    ],
)
def test_what_the_scheduler_adds_to_a_job_is_no_change(sent, changed):
    def with_job(job):
        return snapshot({"pillar": {"schedule": {"job": job}}, "schedule": {"splay": 30}})

    added = {"name": "job", "splay": 30, "jid_include": True, "run": True, "_seconds": 1}
    before = with_job({"days": 9, "maxrunning": 2, **added})
    assert changed_keys(before, with_job(sent))["pillar"] == changed


def test_a_loss_is_never_cut_from_the_list_in_favour_of_a_change():
    before = snapshot({"pillar": {"zone": 1}})
    after = snapshot({"pillar": {f"key{number}": 1 for number in range(600)}})
    assert dropped_keys(changed_keys(before, after), after)["pillar"] == ["zone"]


def test_users_data_becomes_plain():
    class Tier(str, enum.Enum):
        GOLD = "gold"

    value = plain({Tier.GOLD: (Tier.GOLD, [enum.IntEnum("Size", "SMALL").SMALL, b"x", None])})
    assert repr(value) == "{'gold': ('gold', [1, b'x', None])}"
