"""File servers that fail, race with themselves or hand out a wrong hash."""

import os

import pytest

from tests.lab import REPO, SALT_RELEASE
from tests.lab.daemons import write
from tests.lab.routes import needs_git, repository_url

pytestmark = [needs_git, pytest.mark.one_line(3008)]


@pytest.fixture(scope="module")
def remote(lab):
    write(lab.root / "remote/_modules/from_git.py", "def says(): return 'git'")
    return repository_url(lab.root / "remote")


@pytest.fixture(scope="module")
def faulty(lab, route, remote):
    """A minion whose master has the lab's backend in front of roots and gitfs."""
    master = route.master()
    master.write("fileserver/faulty.py", (REPO / "tests/lab/backend.py").read_text(), tree="code")
    master.configure(
        module_dirs=[str(master.path(tree="code"))],
        fileserver_backend=["faulty", "roots", "gitfs"],
        gitfs_remotes=[*master.config.get("gitfs_remotes", []), {remote: [{"base": "main"}]}],
    )
    master.write("_modules/doomed.py", "")
    master.start().command("salt_run", "fileserver.update").value()
    minion = lab.minion(master).start().deliver()
    yield minion
    minion.kill()
    master.kill()


@pytest.fixture
def fault(faulty):
    path = faulty.master.conf / "fault"
    yield path.write_text
    path.unlink()


@pytest.mark.parametrize(
    ("step", "cause", "saltenv"),
    [
        ("list", "reported an error", "base"),
        ("hash", "probe.py in saltenv 'base' failed to download", "base"),
        ("cut", "cut.py in saltenv 'base' failed to download", "base"),
        ("top", "top.sls in saltenv 'base' failed to download", None),
    ],
    ids=["list", "hash", "cut", "top"],
)
def test_an_error_deletes_nothing(faulty, fault, step, cause, saltenv):
    faulty.master.path("_modules/doomed.py").unlink(missing_ok=True)
    faulty.master.clear_list_cache()
    before = set(faulty.extmods.glob("modules/*.py"))
    assert faulty.extmods / "modules/doomed.py" in before
    fault(step)
    assert cause in faulty.fail("saltutil.sync_all", saltenv=saltenv, wait=True)
    assert not any(faulty.call("saltutil.sync_all", saltenv=saltenv, refresh=False).values())
    assert set(faulty.extmods.glob("modules/*.py")) == before


def test_gitfs_workers_collide_over_a_cache_folder(faulty, fault):
    master = faulty.master
    master.deploy("_modules/doomed.py", "")
    for name in ("refs", "hash"):
        folder = master.root / "cache/gitfs" / name
        folder.rename(folder.with_suffix(".old"))
    fault("collide")
    assert faulty.call("saltutil.sync_modules", saltenv="base", wait=True) == []
    # Once per folder, and again if two requests really do collide.
    assert master.log().count("IsADirectoryError: ") >= 2


def test_a_highstate_deletes_nothing_by_half_a_top_file(faulty, fault, tmp_path):
    master, synced = faulty.master, faulty.extmods / "modules/from_prod.py"
    master.deploy("_modules/from_prod.py", "", env="prod")
    for env in ("base", "prod"):
        master.deploy(f"{env}.sls", {env: {"test.nop": []}}, env=env)
        master.deploy("top.sls", {env: {"*": [env]}}, env=env)
    faulty.call("state.apply")
    fault("prod top")
    faulty.call("state.apply")
    assert "were kept: top.sls in saltenv 'prod' failed to download" in faulty.log()
    assert synced.exists()

    # A fault that is over by the second read.
    fault("")
    seen = str(tmp_path / "seen")
    top = f"{{% if salt.file.file_exists({seen!r}) %}}prod: {{'*': [prod]}}{{% endif %}}"
    master.write("top.sls", top + f"{{% do salt.file.touch({seen!r}) %}}", env="prod")
    faulty.call("state.apply")
    assert "were kept: the top file also names 'prod'" in faulty.log()
    assert synced.exists()

    # A top file that syncs must not wait for the lock of the sync that reads it again.
    sync = "{% do salt.saltutil.sync_grains(saltenv='base', refresh=False) %}"
    master.write("top.sls", sync + "prod: {'*': [prod]}", env="prod")
    faulty.call("state.highstate", whitelist="base")
    assert not synced.exists()


@pytest.mark.skipif(SALT_RELEASE >= (3008, 7), reason="stock 3008.7 crashes as it starts")
def test_masterless_gitfs(route, remote, own):
    minion = route.local_minion(
        route.master(),
        fileserver_backend=["roots", "gitfs"],
        gitfs_remotes=[{remote: [{"base": "main"}]}],
    )
    minion.salt_call("saltutil.sync_modules", "saltenv=base").value()
    (minion.extmods / "modules/from_git.py").unlink()
    used = minion.salt_call("saltutil.sync_modules", "saltenv=base", "wait=True").value()
    assert used == ["modules.from_git"]


def test_a_stale_hash_on_the_master_does_not_keep_a_file_away(resync, master, minion):
    path = master.deploy("_modules/tool.py", "def says(): return 'old'")
    minion.call("cp.hash_file", "salt://_modules/tool.py")
    stamp = path.stat().st_mtime_ns
    path.write_text("def says(): return 'new'")
    os.utime(path, ns=(stamp, stamp))
    assert minion.call("saltutil.sync_modules", wait=True) == ["modules.tool"]
    assert minion.call("tool.says") == "new"
    assert minion.call("saltutil.sync_modules", wait=True) == []
