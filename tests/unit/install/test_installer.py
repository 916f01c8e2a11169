"""``python -m saltutil_wait install`` and ``uninstall`` on real folders, with no daemon."""

import ctypes
import os
import shutil
import subprocess
import sys

import pytest
import salt.utils.verify
from salt.exceptions import SaltException

from saltutil_wait import _disk as disk
from saltutil_wait._commands import install, uninstall
from saltutil_wait._files import KINDS, MAIN_FILES, is_our_main_file, shipped
from tests.lab import REPO, Lab, own_files
from tests.lab.daemons import write
from tests.lab.fleet import runner_files
from tests.lab.routes import RELEASES, files_of

pytestmark = pytest.mark.one_line(3008)

FOLDERS = ("_modules/", "_states/", "_runners/")
CURRENT = {str(p.relative_to(REPO)): p.read_text() for p in [*own_files(), *runner_files()]}
RUNNER = {name[1:]: text for name, text in CURRENT.items() if name.startswith("_runners/")}
MINE = "def mine(): pass\n"


def tree(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_text(errors="replace") for path in paths}


def fill(folder, files):
    for name, text in files.items():
        write(folder / name, "").write_text(text)


def as_synced(files):
    return {name[1:]: text for name, text in files.items()}


class Site:
    def __init__(self, root):
        self.root = root
        self.base, self.second = root / "base", root / "second"
        self.cache, self.extmods = root / "cache", root / "extmods"
        self.configure()

    def configure(self, **config):
        layout = {
            "root_dir": str(self.root),
            "cachedir": "cache",
            "extension_modules": "extmods",
            "file_roots": {"base": [str(self.base), str(self.second)]},
        }
        self.conf = str(write(self.root / "conf/master", {**layout, **config}).parent)

    def refuses(self, cause):
        before = tree(self.root)
        with pytest.raises(SaltException, match=f"{cause}.*Nothing was changed"):
            install(self.conf)
        assert tree(self.root) == before


@pytest.fixture
def site():
    # Not under pytest's folder, which only its owner can enter.
    with Lab() as lab:
        yield Site(lab.root)


def test_it_touches_only_our_files_and_can_be_repeated(site, capfd):
    served = dict.fromkeys(["_modules/_saltutil_mine.py", "_runners/_rollout_mine.py"], MINE)
    by_hand = dict.fromkeys(["runners/by_hand.py", "pillar/by_hand.py"], MINE)
    fill(site.base, served)
    fill(site.extmods, by_hand)
    stale_list = write(site.cache / "file_lists/roots/base.p", "")
    install(site.conf)
    assert tree(site.base) == {**CURRENT, **served}
    assert tree(site.extmods) == {**RUNNER, **by_hand}
    assert not stale_list.exists()
    assert f"Added {site.base}/_modules/saltutil.py\n" in capfd.readouterr().out
    install(site.conf)
    assert capfd.readouterr().out.startswith("The files were up to date.")

    # What a rollout leaves on the master.
    fill(site.extmods, {**as_synced(CURRENT), "modules/__pycache__/saltutil.cpython-310.pyc": ""})
    fill(site.cache / "files/base", {**CURRENT, **served})
    uninstall(site.conf)
    assert tree(site.base) == tree(site.cache / "files/base") == served
    assert tree(site.extmods) == by_hand
    assert f"Removed {site.extmods}/modules/saltutil.py\n" in capfd.readouterr().out
    uninstall(site.conf)
    assert capfd.readouterr().out.startswith("There was no file to remove.")


@pytest.mark.parametrize("release", RELEASES)
def test_every_copy_of_an_earlier_release_is_upgraded_where_it_is(site, release):
    old = files_of(release, FOLDERS)
    fill(site.second, old)
    fill(site.extmods, as_synced(old))
    install(site.conf)
    assert not site.base.exists()
    assert tree(site.second) == CURRENT
    assert tree(site.extmods) == as_synced(CURRENT)


def test_a_later_release_will_know_this_ones_main_files():
    for kind in KINDS:
        assert is_our_main_file(kind, shipped(kind)[MAIN_FILES[kind]])


def test_no_step_of_an_upgrade_leaves_a_release_without_a_helper(site, monkeypatch):
    old = files_of("3.0.0", FOLDERS)
    fill(site.base, old)
    steps = []

    def watched(function):
        def step(*arguments, **keywords):
            function(*arguments, **keywords)
            files = {name: text for name, text in tree(site.base).items() if name.endswith(".py")}
            if any(text != old[name] for name, text in files.items() if name in old):
                assert files.keys() >= CURRENT.keys()
            if not files.keys() >= old.keys():
                assert files.items() >= CURRENT.items()
            steps.append(function)

        return step

    monkeypatch.setattr(os, "replace", watched(os.replace))
    monkeypatch.setattr(disk, "_remove_bytecode", watched(disk._remove_bytecode))
    install(site.conf)
    assert steps


def test_a_full_disk_changes_no_file(site, monkeypatch):
    old = files_of("3.0.0", FOLDERS)
    fill(site.base, old)
    written = []

    def fsync(descriptor):
        written.append(descriptor)
        if len(written) == 5:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        install(site.conf)
    assert tree(site.base) == old


def test_it_repairs_broken_helpers_even_if_the_main_file_is_gone(site):
    install(site.conf)
    (site.base / "_modules/saltutil.py").unlink()
    for name in ("_modules/_saltutil_core_protocol.py", "_runners/_rollout_run.py"):
        write(site.base / name, "def (")
    install(site.conf)
    assert tree(site.base) == CURRENT


@pytest.mark.parametrize(
    "name",
    [
        "base/_modules/saltutil.py",
        "base/_modules/saltutil/__init__.py",
        "base/_runners/_rollout_plan.py",
        "second/_states/saltutil_refresh.py",
        "extmods/runners/saltutil_rollout.py",
    ],
)
def test_a_sites_own_file_of_the_same_name_is_refused_and_kept(site, name, capfd):
    path = write(site.root / name, MINE)
    site.refuses(str(path))
    uninstall(site.conf)
    assert path.read_text() == MINE
    assert f"Kept {path}" in capfd.readouterr().out


def test_a_copy_in_another_root_is_upgraded_and_one_in_another_environment_is_named(site, capfd):
    old = files_of("3.0.0", ["_modules/"])
    dev = site.root / "dev"
    site.configure(file_roots={"base": [str(site.base), str(site.second)], "dev": [str(dev)]})
    for root in (site.base, site.second, dev):
        fill(root, old)
    install(site.conf)
    assert tree(site.base) == CURRENT
    assert tree(site.second).items() < CURRENT.items()
    assert f"has another release in {dev}/_modules" in capfd.readouterr().out
    uninstall(site.conf)
    assert (tree(site.base), tree(site.second), tree(dev)) == ({}, {}, old)
    assert f"has a copy in {dev}/_modules" in capfd.readouterr().out


def test_base_may_be_one_of_the_environments_of_env(site):
    site.configure(file_roots={"__env__": [str(site.root / "__env__")]})
    install(site.conf)
    assert tree(site.base) == CURRENT
    site.configure(file_roots={"prod": [str(site.second)]})
    site.refuses("no folder for base")


def test_nothing_of_a_clone_is_changed_through_a_link(site, capfd):
    clone = site.root / "clone"
    old = {**files_of("3.0.0", FOLDERS), "saltutil_wait/__main__.py": ""}
    fill(clone, old)
    (site.base / "_runners").mkdir(parents=True)
    (site.base / "_runners/saltutil_rollout.py").symlink_to(clone / "_runners/saltutil_rollout.py")
    (site.base / "_modules").symlink_to(clone / "_modules")
    site.refuses("is part of a clone")
    uninstall(site.conf)
    assert f"stop serving {site.base}/_modules" in capfd.readouterr().out
    assert list((site.base / "_runners").iterdir()) == []
    assert tree(clone) == old


def test_it_fails_if_the_master_would_not_serve_a_file(site):
    site.configure(file_ignore_glob=["*/_saltutil_core_*"])
    with pytest.raises(SaltException, match="does not serve _modules/_saltutil_core_"):
        install(site.conf)


@pytest.fixture
def python_for_everybody(monkeypatch):
    """Let the master's user import from a Python under root's home. os.access does not see it."""
    libc = ctypes.CDLL(None)
    check_user = salt.utils.verify.check_user
    keep_capabilities, version_3, dac_read_search = 8, 0x20080522, 1 << 2

    def become(user):
        libc.prctl(keep_capabilities, 1, 0, 0, 0)
        assert check_user(user)
        capabilities = (ctypes.c_uint32 * 6)(dac_read_search, dac_read_search)
        return libc.capset((ctypes.c_uint32 * 2)(version_3), capabilities) == 0

    monkeypatch.setattr(salt.utils.verify, "check_user", become)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_the_masters_user_can_read_all_and_owns_its_cache(site, python_for_everybody):
    site.configure(user="nobody")
    for folder in (site.cache, site.extmods):
        folder.mkdir()
    site.refuses(f"'nobody' cannot write to {site.extmods}")
    for folder in (site.cache, site.extmods):
        shutil.chown(folder, "nobody")
    site.base.mkdir(0o700)
    site.refuses(f"'nobody' cannot read {site.base}")
    site.base.chmod(0o755)
    write(site.base / "_modules/saltutil.py", CURRENT["_modules/saltutil.py"]).chmod(0o600)
    umask = os.umask(0o077)
    try:
        install(site.conf)
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in site.base.rglob("*")} == {0o644, 0o755}
    assert {path.owner() for path in [*site.cache.rglob("*"), *site.extmods.rglob("*")]} == {
        "nobody"
    }


@pytest.mark.parametrize(
    ("arguments", "exit_code", "cause"),
    [
        (["instal"], 2, "invalid choice"),
        (["--force"], 2, "unrecognized arguments"),
        (["install", "/etc/salt"], 2, "unrecognized arguments"),
        (["uninstall", "-c", "/no/such"], 1, "Error: /no/such/master does not exist"),
    ],
)
def test_bad_arguments(arguments, exit_code, cause):
    command = [sys.executable, "-m", "saltutil_wait", *arguments]
    done = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (exit_code, "")
    assert cause in done.stderr


def test_an_old_python_is_told_so():
    code = "import sys, saltutil_wait.__main__ as cli; sys.version_info = (3, 9); exit(cli.main())"
    done = subprocess.run([sys.executable, "-c", code], cwd=REPO, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("Error: saltutil-wait needs Python 3.10 or later")
