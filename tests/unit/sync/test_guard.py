"""When a guarded minion may go by an earlier refusal, and when that ends."""

import os
import time
from unittest import mock

import pytest

from _modules import _saltutil_job_guard as guard
from _modules._saltutil_core_notes import cache_path
from _modules._saltutil_sync_refusal import (
    clear_refusal,
    earlier_cause,
    note_refusal,
    refusal_status,
)
from tests.lab.daemons import write


@pytest.fixture
def opts(tmp_path):
    return {"id": "m", "cachedir": str(tmp_path), "extension_modules": str(tmp_path / "extmods")}


@pytest.fixture
def sync(tmp_path):
    staged = write(tmp_path / "staged", "import library")
    plan = mock.Mock(changed_modules=["grains.rack"], writes={"grains/rack.py": staged})
    plan.configure_mock(removals=[], workspace=mock.Mock(stamp="live"))
    return plan


def test_the_same_push_is_judged_again_after_an_hour(opts, sync):
    note_refusal(opts, sync, "it is bad", "key")
    assert (earlier_cause(opts, "key"), earlier_cause(opts, "other")) == ("it is bad", None)
    with mock.patch("time.time", return_value=time.time() + 3601):
        assert earlier_cause(opts, "key") is None


def test_and_as_soon_as_a_library_is_installed(opts, sync, tmp_path, monkeypatch):
    libraries = tmp_path / "site-packages"
    libraries.mkdir()
    os.utime(libraries, (0, 0))
    monkeypatch.setattr("sys.path", [str(libraries)])
    before = guard._key(opts, sync)
    assert guard._key(opts, sync) == before
    (libraries / "library.py").touch()
    assert guard._key(opts, sync) != before


def test_only_a_sync_of_the_refused_types_clears_it(opts, sync):
    note_refusal(opts, sync, "it is bad")
    clear_refusal(opts, ["modules"])
    assert refusal_status(opts)["refused"]["cause"] == "it is bad"
    clear_refusal(opts, ["grains"])
    assert refusal_status(opts) == {}


@pytest.mark.parametrize("text", ["{", "[]", '{"key": ["key"], "judged at": ["soon"]}'])
def test_a_damaged_note_refuses_nothing(opts, text):
    with open(cache_path(opts, "refused"), "w") as note:
        note.write(text)
    assert earlier_cause(opts, "key") is None
