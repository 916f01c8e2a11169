"""A rollout notices every change of a push, and blames it only for what it breaks."""

import pytest

from tests.lab.fleet import rollout, runner_files
from tests.lab.modules import rewrite, says
from tests.lab.pushes import ONCE, RELICS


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


@pytest.mark.one_line(3006)
def test_a_rollout_sees_a_change_that_keeps_the_time(own):
    master = own.master(relay=False)
    path = master.write("_modules/tool.py", says("one"))
    master.serve(runner_files())
    master.command("salt_run", "saltutil.sync_runners").value()
    minion = own.minion(master)
    rollout(master, "*").value()
    rewrite(path, says("two"))
    assert rollout(master, "*").value()["master"]["synced"] == ["modules.tool"]
    assert minion.call("tool.says") == "two"
