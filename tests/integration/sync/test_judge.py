"""The judge agrees with Salt: it refuses only for a cause, and passes only what Salt loads."""

import pytest

from tests.lab import REPO, SALT_RELEASE, until
from tests.lab.daemons import write
from tests.lab.fleet import rollout, runner_files
from tests.lab.pushes import ONCE, RELICS

FORMS = (
    *("beacons", "engines", "executors", "grains", "log_handlers", "matchers", "modules"),
    *("output", "proxy", "renderers", "returners", "sdb", "serializers", "states"),
)
DUNDERS = ("context", "grains", "pillar", "proxy", "ret", "runners", "salt", "serializers")
DUNDERS += ("states", "utils")
SHAPES = {
    **{name: f"def __virtual__(): return __{name}__ is not None" for name in DUNDERS},
    "plain": "",
    "helper": "import sitelib",
    "linked": "from linked import part",
    "calls": "def __virtual__(): return __salt__['test.true']()",
    "util": "def __virtual__(): return __utils__['sitelib.yes']()",
    "elsewhere": "__all__ = ['works', 'on_windows']\ndef __virtual__(): return False",
    "future": "from __future__ import annotations\nimport dataclasses\n"
    "@dataclasses.dataclass\nclass Point:\n    x: int",
    "syntax": "print 'x'",
}


@pytest.mark.main
def test_our_verdict_is_what_the_minion_then_loads(lab, master, own, tmp_path):
    # It starts without _utils, as every new minion does, and takes the tree as its first sync.
    minion = lab.minion(master).start()
    master.deploy("_modules/loads.py", (REPO / "tests/lab/loads.py").read_text())
    for name, code in SHAPES.items():
        master.write(f"_modules/is_{name}.py", f"{code}\ndef works(): pass")
    master.clear_list_cache()
    minion.call("saltutil.sync_modules")
    write(tmp_path / "linked/part.py", "")
    (minion.extmods / "utils").mkdir()
    (minion.extmods / "utils/linked").symlink_to(tmp_path / "linked")
    master.write("_utils/sitelib.py", "def yes(): return True")
    for form in set(FORMS) - {"modules"}:
        for name, code in SHAPES.items():
            master.write(f"_{form}/is_{name}.py", f"{code}\ndef works(): pass")
    master.clear_list_cache()

    details = minion.call(
        "saltutil.sync_all", expect="returners.is_helper", details=True, timeout=300
    )
    names = [f"{form}.is_{name}" for form in FORMS for name in SHAPES]
    passed = [name for name in names if name not in details["not_loaded"]]
    disputed = set(passed) ^ set(minion.call("loads.really", names))
    assert {name: details["not_loaded"].get(name) for name in disputed} == {}
    assert {"returners.is_linked", "states.is_util"} <= set(passed)
    assert details["not_loaded"]["modules.is_elsewhere"] == "its __virtual__ declines"
    assert details["not_loaded"]["returners.is_utils"].startswith("raises NameError")


@pytest.mark.one_line(3006)
def test_old_broken_files_and_odd_helpers_stop_no_push(master, own):
    for path, code in RELICS.items():
        master.write(path, code)
    master.write("_utils/once.py", ONCE)
    master.write("_utils/pack/__init__.py", "")
    master.write("_utils/pack/core.py", "def a(): return 'a'")
    master.write("_grains/gone.py", "def gone(): return {'gone': 1}")
    master.deploy("_grains/counted.py", "import once\ndef counted(): return {'counted': 1}")
    minion = own.minion(master)
    static = write(minion.conf / "grains", "role: web")
    minion.call("saltutil.refresh_grains")
    until(lambda: minion.call("match.compound", "G@counted:1 and G@role:web"))

    # No waiting call has yet seen where a grain comes from, and the broken one is not blamed.
    static.unlink()
    assert minion.call("saltutil.refresh_pillar", wait=True) is True
    master.path("_grains/gone.py").unlink()
    master.write("_utils/pack/__init__.py", "from .core import a")
    master.deploy("_modules/good.py", "import once, pack\ndef v(): return pack.a()")
    for note in minion.root.glob("cache/saltutil-wait-*"):
        note.unlink()
    relics = ["grains.relic", "modules.relic", "returners.relic", "utils.relic"]
    assert sorted(minion.call("saltutil.pending")["not_loaded"]) == relics
    details = minion.call("saltutil.sync_all", wait=True, details=True)
    assert sorted(details["not_loaded"]) == relics and "newly_not_loaded" not in details
    assert "broken before: _modules/relic.py has a syntax error on line 1" in minion.log()
    assert minion.call("good.v") == "a"
    static.write_text("role: db")
    minion.call("saltutil.refresh_grains")
    until(lambda: minion.call("probe.grain", "role") == "db")
    assert minion.call("match.compound", "G@counted:1 and not G@gone:1")
    assert minion.call("saltutil.pending", expect="grains.relic")["unmet"][0].startswith(
        "grains.rel"
    )

    master.write("_modules/relic.py", "print 'y'")
    master.write("_states/picky.py", "def __virtual__(): return undefined")
    master.deploy("_grains/new.py", "def new(): return 1 / 0")
    error = minion.fail("saltutil.sync_all", wait=True)
    named = [word for word in error.split() if word.endswith(".py")]
    assert named == ["_grains/new.py", "_modules/relic.py", "_states/picky.py"]
    assert "extmod_blacklist" in error


@pytest.mark.one_line(3007)
def test_a_helper_that_runs_only_once_cannot_be_replaced_in_silence(master, own):
    master.write("_utils/once.py", ONCE)
    master.deploy("_grains/counted.py", "import once\ndef counted(): return {'counted': 1}")
    minion = own.minion(master)
    minion.call("saltutil.refresh_grains", wait=True)
    master.write("_utils/once.py", ONCE + "NEW = 1")
    assert "nothing was installed" in minion.fail("saltutil.sync_all", wait=True)
    minion.call("saltutil.sync_all", refresh=False)
    assert "the minion needs a restart" in minion.fail("saltutil.refresh_grains", wait=True)
    write(minion.conf / "grains", "role: db")
    minion.call("saltutil.refresh_grains")
    until(lambda: minion.call("match.compound", "G@counted:1 and G@role:db"))


@pytest.mark.one_line(3006)
def test_a_clock_beside_a_token_that_is_always_new(resync, master, minion):
    grain = "import time\ndef g(): return {'site': [__pillar__.get('zone'), time.time()]}"
    master.deploy("_grains/g.py", grain)
    master.write("app.sls", "zone: a\ntoken: {{ range(99999) | random }}", tree="pillar")
    minion.call("saltutil.sync_all", wait=True)
    before = master.compiles()
    minion.call("saltutil.refresh_pillar", wait=True)
    assert (master.compiles() - before, minion.call("probe.grain", "site")[0]) == (1, "a")

    # Here no part of the value shows the pillar's doing, and it still has to be the new one.
    master.write("_grains/g.py", grain.replace("[__", "str([__").replace("]}", "])}"))
    minion.call("saltutil.sync_all", wait=True)
    master.pillar(zone="b")
    minion.call("saltutil.refresh_pillar", wait=True)
    assert minion.call("probe.grain", "site").startswith("['b'")


@pytest.mark.one_line(3008)
def test_helpers_that_are_reached_in_other_ways(resync, master, minion):
    master.pillar(token="s3cret")
    master.write("_utils/plug.py", "V = 1")
    master.write(
        "_utils/registry.py", "import importlib\nV = importlib.import_module('pl' + 'ug').V"
    )
    master.write("_utils/client.py", "KEYS = []\ndef ping(): raise OSError(KEYS)")
    master.write("_utils/kit/__init__.py", "")
    master.write("_utils/kit/lazy.py", "")
    grain = "def g(): return client.KEYS.append(__pillar__.get('token')) or {'g': registry.V}"
    master.deploy("_grains/g.py", f"import client, registry\n{grain}")
    minion.call("saltutil.sync_all", wait=True)
    master.write("_utils/plug.py", "V = 2")
    minion.call("saltutil.sync_all", wait=True)
    assert minion.call("probe.grain", "g") == 2

    master.write("_utils/kit/lazy.py", "def (")
    master.deploy("_modules/app.py", "import client\ndef __virtual__(): return client.ping()")
    error = minion.fail("saltutil.sync_all", wait=True)
    assert "_utils/kit/lazy.py has a syntax error" in error
    assert "_modules/app.py raises OSError on line 2" in error and "s3cret" not in error

    # The daemon has imported this helper, but nothing uses it any more.
    for path in ("_modules/app.py", "_grains/g.py"):
        master.path(path).unlink()
    master.deploy("_utils/client.py", "1 / 0")
    minion.call("saltutil.sync_all", refresh=False)
    assert "utils.client" in minion.call("saltutil.sync_all", wait=True, details=True)["not_loaded"]


@pytest.mark.skipif(SALT_RELEASE < (3008, 7), reason="no earlier Salt has these folders")
def test_the_modules_of_resources_are_tried(resync, master, minion):
    paths = ["_resources/box/states/tool.py", "_resources/modules/probe.py"]
    for path in paths:
        master.deploy(path, "def (")
    error = minion.fail("saltutil.sync_all", expect="resources.modules.probe")
    assert [word for word in error.split() if word.endswith(".py")] == paths
    for path in paths:
        master.write(path, "def works(): pass")
    details = minion.call("saltutil.sync_all", expect="resources.modules.probe", details=True)
    assert "not_loaded" not in details


@pytest.mark.one_line(3007)
def test_a_rollout_takes_an_untidy_tree_and_refuses_a_typo_that_minions_have(lab, own):
    master = own.master(relay=False)
    for path, code in {**RELICS, "_utils/once.py": ONCE, "_modules/app.py": "import once"}.items():
        master.write(path, code)
    master.serve(runner_files())
    master.command("salt_run", "saltutil.sync_runners").value()
    minion = lab.minion(master).start()
    summary = rollout(master, "*").value()["summary"]
    assert (
        "before this push: grains.relic, modules.relic, returners.relic, utils.relic\n"
        in summary + "\n"
    )
    master.write("_modules/app.py", "import onse")
    minion.call("saltutil.sync_all")
    assert "_modules/app.py used to load" in rollout(master, "*").result().value["error"]
