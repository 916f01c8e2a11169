"""On a Salt whose insides have changed, a waiting call works or fails, and the others work."""

import pathlib
import re
import shutil

import pytest
import salt

from tests.lab import until

pytestmark = pytest.mark.one_line(3008)

FIRE = 'salt.utils.event.get_event("minion", opts=__opts__, listen=False).fire_event('
PILLAR_REFRESH = r"(def pillar_refresh\(self, force_refresh=False, clean_cache=False)"


@pytest.fixture
def edited(lab, master, own, tmp_path):
    """Return a function that starts a minion on a copy of Salt, after some substitutions."""

    def start(file, *substitutions):
        path = shutil.copytree(pathlib.Path(salt.__file__).parent, tmp_path / "salt") / file
        for pattern, replacement in substitutions:
            text, count = re.subn(pattern, replacement, path.read_text())
            assert count, pattern
            path.write_text(text)
        minion = lab.minion(master)
        minion.environment["PYTHONPATH"] = str(tmp_path)
        return minion.start().deliver()

    return start


def plain_calls_work(master, minion):
    master.pillar(value="plain")
    master.deploy("_modules/tool.py", "def says(): return 'synced'")
    assert minion.call("saltutil.sync_modules") == ["modules.tool"]
    assert minion.call("saltutil.refresh_pillar") is True
    until(lambda: minion.call("probe.pillar", "value") == "plain")


@pytest.mark.parametrize(
    ("file", "pattern", "replacement", "named"),
    [
        ("loader/lazy.py", r"\b_run_as\b", "_run_in_context", "no LazyLoader._run_as"),
        ("modules/saltutil.py", r'__salt__\["event.fire"\]\(', FIRE, "does not use .*event.fire"),
    ],
    ids=["renamed-frame", "other-event-route"],
)
def test_a_broken_assumption_is_named(edited, master, file, pattern, replacement, named):
    minion = edited(file, (pattern, replacement))
    assert re.search(named, minion.fail("saltutil.refresh_pillar", wait=True))
    assert re.search(named, minion.fail("probe.around", "refresh_pillar", "value"))
    assert re.search(named, " ".join(minion.call("saltutil.hook_status")["problems"]))
    plain_calls_work(master, minion)


def test_an_argument_that_we_do_not_know_is_passed_on(edited, master):
    minion = edited(
        "minion.py",
        (PILLAR_REFRESH + r"\):", r'\1, reason=None):\n        log.info("Reason: %s", reason)'),
        (r"(_minion.pillar_refresh\(\n)", r'\1reason="an event",'),
    )
    master.pillar(value="waited")
    assert minion.call("saltutil.refresh_pillar", wait=True) is True
    assert minion.call("probe.pillar", "value") == "waited"
    assert minion.call("saltutil.hook_status")["problems"] == []
    before = minion.log().count("Reason: an event")
    plain_calls_work(master, minion)
    assert minion.log().count("Reason: an event") == before + 1
