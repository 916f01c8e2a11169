"""``saltutil.keep_last_good: True`` guards a minion against a bad push, whoever syncs."""

import pytest
import yaml

from tests.lab import until
from tests.lab.manual import example
from tests.lab.states import only

APP = "def v(): return {!r}"
GRAIN = "def rack(): return {{'rack': {}}}"


@pytest.fixture
def guarded(master, own):
    """A minion that has just restarted, and so has no hook."""
    master.write("top.sls", {"base": {"*": ["site"]}})
    master.write("site.sls", "{{ salt['app.v']() }} in {{ grains.rack }}: test.nop")
    master.write("_modules/app.py", APP.format("old"))
    master.deploy("_grains/rack.py", GRAIN.format("'r1'"))
    minion = own.minion(master, **yaml.safe_load(example("keep-last-good")))
    minion.kill()
    return minion.start()


def highstate(minion):
    return only(minion.call("state.highstate"))["name"]


def test_a_highstate_keeps_the_last_good_code_until_the_push_is_fixed(master, guarded, tmp_path):
    loads = tmp_path / "loads"
    count = f"open({str(loads)!r}, 'a').write('.')\n"
    master.write("_modules/app.py", f"{count}PORT = undefined_name\n{APP.format('new')}")
    master.write("_grains/rack.py", GRAIN.format("1 / 0"))
    master.deploy("_modules/innocent.py", "")
    assert highstate(guarded) == "old in r1"
    assert (guarded.call("app.v"), guarded.call("probe.grain", "rack")) == ("old", "r1")
    status = guarded.call("saltutil.hook_status")
    assert status["hook"] is None
    assert "_modules/app.py raises NameError" in status["refused"]["cause"]
    assert "_grains/rack.py is broken" in status["refused"]["cause"]
    assert status["refused"]["modules"] == ["grains.rack", "modules.app", "modules.innocent"]
    assert "keeps the last good modules: _modules/app.py" in guarded.log()

    trials = loads.read_text()
    assert highstate(guarded) == "old in r1"
    assert not any(guarded.call("saltutil.sync_all").values())
    assert loads.read_text() == trials
    assert "wait=False" not in guarded.fail("saltutil.sync_all", wait=True)
    assert guarded.call("saltutil.hook_status")["refused"]["since"] == status["refused"]["since"]

    # The helper is new, and the master's cached list lacks it.
    guarded.call("cp.list_master")
    master.write("_utils/kit.py", "V = 'new'")
    master.write("_modules/app.py", "import kit\ndef v(): return kit.V")
    master.write("_grains/rack.py", GRAIN.format("'r2'"))
    assert highstate(guarded) == "new in r2"
    assert "refused" not in guarded.call("saltutil.hook_status")
    until(lambda: guarded.call("probe.grain", "rack") == "r2", "the daemon to reload")
    assert guarded.call("app.v") == "new"


@pytest.mark.one_line(3007)
def test_a_grain_that_would_break_the_pillar_is_refused_until_the_pillar_takes_it(master, guarded):
    master.write("app.sls", "row: {{ {'r1': 1}[grains.rack] }}", tree="pillar")
    master.write("_grains/rack.py", GRAIN.format("'r2'"))
    assert highstate(guarded) == "old in r1"
    assert "the pillar failed to render" in guarded.call("saltutil.hook_status")["refused"]["cause"]
    assert guarded.is_found_by("rack:r1")
    master.pillar(row=2)
    assert highstate(guarded) == "old in r2"


@pytest.mark.file_roots
@pytest.mark.one_line(3008)
def test_an_unchanged_highstate_asks_for_two_of_our_files_and_repairs_the_rest(master, guarded):
    def cost():
        before = master.requests()
        highstate(guarded)
        return master.requests() - before

    cost()
    # The others are app.py, rack.py, probe.py and the SLS files.
    usual = cost()
    assert usual["_pillar"] == 1
    assert usual["_file_hash"] <= 2 + 3 + 3

    helper = "modules/_saltutil_core_notes.py"
    source = (guarded.extmods / helper).read_text()
    for copy in (guarded.extmods / helper, guarded.root / f"cache/files/base/_{helper}"):
        copy.write_text(f"{source}# damaged")
    assert cost()["_file_hash"] > 50
    assert (guarded.extmods / helper).read_text() == source

    # An upgrade changes saltutil.py, if only by the digest in it.
    for path in ("_modules/saltutil.py", f"_{helper}"):
        master.write(path, master.path(path).read_text() + "# newer")
    highstate(guarded)
    assert (guarded.extmods / helper).read_text().endswith("# newer")
