"""New data that moves a minion to another environment brings that one's modules along."""

import pytest


@pytest.mark.main
@pytest.mark.one_line(3008)
def test_a_lone_sync_follows_a_move_although_no_file_has_changed(resync, master, minion):
    def sync():
        before = master.compiles()
        synced = minion.call("saltutil.sync_all", wait=True)["modules"]
        return synced, master.compiles() - before

    def choose_by(target):
        master.deploy("top.sls", {"base": {"*": ["nothing"]}, "prod": {target: ["nothing"]}})

    tool = master.write("_modules/tool.py", "def says(): return 'prod'", env="prod")
    choose_by("another-minion")
    master.pillar(stage="test")
    assert sync() == ([], 1)

    choose_by("G@stage:prod")
    assert sync() == ([], 1)
    (minion.conf / "grains").write_text("stage: prod")
    assert sync() == (["modules.tool"], 2)

    choose_by("I@stage:prod")
    sync()
    assert not (minion.extmods / "modules/tool.py").exists()
    master.pillar(stage="prod")
    good = tool.read_text()
    master.write("_modules/tool.py", "PORT = undefined", env="prod")
    assert "nothing was installed" in minion.fail("saltutil.sync_all", wait=True)
    assert minion.call("probe.pillar", "stage") == "test"
    master.write("_modules/tool.py", good, env="prod")
    assert sync() == (["modules.tool"], 2)
    assert minion.call("tool.says") == "prod"
