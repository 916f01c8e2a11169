"""A sync installs only by a plan that still holds, and holds no other sync up."""

import contextlib
import errno
import os

import pytest

from _modules._saltutil_child import Deadline, Timeout
from _modules._saltutil_sync import workspace as install
from _modules._saltutil_sync.workspace import Overtaken, Workspace
from tests.lab.daemons import write


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "extmods/modules/tool.py", "live")
    return tmp_path / "extmods"


@pytest.fixture
def plan(folder, tmp_path):
    """Return a function that begins a sync, and stages the given files."""
    with contextlib.ExitStack() as cleanup:

        def plan(form="modules", **files):
            workspace = Workspace(str(folder), deadline=None)
            cleanup.callback(workspace.close)
            workspace.open()
            workspace.begin(form)
            writes = {
                f"{form}/{name}.py": workspace.stage(write(tmp_path / name, text))
                for name, text in files.items()
            }
            return workspace, writes

        yield plan


def contents(folder):
    return {path.stem: path.read_text() for path in folder.glob("modules/*.py") if path.is_file()}


def test_a_plan_is_void_once_another_has_changed_a_file(folder, plan):
    first, first_writes = plan(tool="first")
    second, second_writes = plan(tool="second")
    assert first.install(["modules"], first_writes, []) == {}
    with pytest.raises(Overtaken):
        second.install(["modules"], second_writes, [])
    assert contents(folder) == {"tool": "first"}


def test_an_older_sync_cannot_undo_a_newer_one_that_changed_nothing(folder, plan):
    older, writes = plan(tool="older")
    newer, _ = plan()
    newer.install(["modules"], {}, [])
    for changes in ((writes, []), ({}, ["modules/tool.py"])):
        with pytest.raises(Overtaken):
            older.install(["modules"], *changes)
    assert contents(folder) == {"tool": "live"}


def test_nor_by_what_it_stages_only_afterwards(folder, plan, tmp_path):
    older, _ = plan()
    newer, _ = plan()
    newer.install(["modules"], {}, [])
    older.begin("modules")  # It plans again, from the listing that it has.
    staged = older.stage(write(tmp_path / "tool", "older"))
    with pytest.raises(Overtaken):
        older.install(["modules"], {"modules/tool.py": staged}, [])


def test_a_type_that_is_begun_after_a_newer_sync_may_be_installed(folder, plan, tmp_path):
    older, _ = plan("grains")
    newer, _ = plan()
    newer.install(["modules"], {}, [])
    older.begin("modules")
    staged = older.stage(write(tmp_path / "tool", "read later"))
    assert older.install(["modules"], {"modules/tool.py": staged}, []) == {}


def test_a_workspace_takes_no_inode_for_a_type_that_does_not_change(folder, plan):
    workspace, _ = plan(tool="new")
    for form in ("grains", "states", "utils"):
        workspace.begin(form)
    assert len(list(folder.glob(".*/**/*"))) == 1


def test_syncs_that_only_begin_or_sync_other_types_stop_none(folder, plan):
    slow, writes = plan(tool="slow")
    plan(tool="still planning")
    other, _ = plan("grains")
    other.install(["grains"], {}, [])
    slow.install(["modules"], writes, [])
    assert contents(folder) == {"tool": "slow"}


def test_one_bad_file_stops_no_other_but_all_deleting(folder, plan):
    (folder / "modules/a.py").mkdir()
    workspace, writes = plan(a="blocked", z="arrives")
    assert list(workspace.install(["modules"], writes, ["modules/tool.py"])) == ["modules/a.py"]
    assert contents(folder) == {"tool": "live", "z": "arrives"}


def test_the_candidates_tree_is_what_the_install_leaves(folder, plan):
    write(folder / "modules/kept.py", "kept")
    workspace, writes = plan(added="added")
    tree = type(folder)(workspace.build_tree(writes, ["modules/tool.py"]))
    assert contents(folder) == {"tool": "live", "kept": "kept"}
    workspace.install(["modules"], writes, ["modules/tool.py"])
    assert contents(tree) == contents(folder) == {"kept": "kept", "added": "added"}
    workspace.close()
    assert [path.name for path in folder.iterdir()] == ["modules"]


def test_a_waiting_sync_never_goes_past_the_lock(folder):
    with install._lock(str(folder)), pytest.raises(Timeout, match="another sync"):
        Workspace(str(folder), Deadline(0.05)).open()


def test_a_forked_child_does_not_keep_the_lock(folder):
    forked, tell = os.pipe()
    gate, release = os.pipe()
    with install._lock(str(folder)):
        pid = os.fork()
        if pid == 0:
            os.write(tell, b".")
            os.read(gate, 1)
            os._exit(0)
        os.read(forked, 1)
    with install._lock(str(folder)) as locked:
        os.write(release, b".")
        os.waitpid(pid, 0)
        assert locked


@pytest.fixture
def mounted(folder, monkeypatch):
    """Let no rename lead into the folder of the modules, or out of it."""

    def replace(source, target, real=os.replace):
        inside = [str(path).startswith(str(folder / "modules")) for path in (source, target)]
        if inside[0] != inside[1]:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)


def test_beyond_a_mount_point_files_are_written_removed_and_put_back(folder, plan, mounted):
    workspace, writes = plan(added="added")
    backup = workspace.back_up("modules/tool.py")
    assert workspace.install(["modules"], writes, ["modules/tool.py"]) == {}
    assert contents(folder) == {"added": "added"}
    assert workspace.install(["modules"], {"modules/tool.py": backup}, [*writes]) == {}
    assert os.listdir(folder / "modules") == ["tool.py"]
    assert (folder / "modules/tool.py").stat().st_mode & 0o777 == 0o644
