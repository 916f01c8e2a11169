"""``python -m saltutil_wait install`` and ``uninstall`` on real folders, with no daemon."""

import getpass
import os
import re
import subprocess
import sys

import pytest

from saltutil_wait import _disk as disk
from saltutil_wait._commands import install
from saltutil_wait._files import KINDS, MAIN_FILES, is_our_main_file, shipped
from tests.lab import REPO, Lab
from tests.lab.daemons import write
from tests.lab.fleet import clone_in_a_home, shipped_files
from tests.lab.packaged import USER, give
from tests.lab.routes import RELEASES, files_of

pytestmark = pytest.mark.one_line(3008)

FOLDERS = ("_modules/", "_states/", "_runners/")
CURRENT = {str(p.relative_to(REPO)): p.read_text() for p in shipped_files()}
PLACED = {name[1:]: text for name, text in CURRENT.items() if not name.startswith("_states/")}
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
    """A master's folders. Where the tests run as root, its user is another one."""

    def __init__(self, lab, clone):
        self.root = lab.root
        self.base, self.second = lab.root / "base", lab.root / "second"
        self.cache, self.extmods = lab.root / "cache", lab.root / "extmods"
        self._python, self._clone = lab.python, clone
        for folder in (self.cache, self.extmods):
            folder.mkdir()
            give(folder, USER)
        self.configure()

    def configure(self, **config):
        layout = {
            "user": USER or getpass.getuser(),
            "root_dir": str(self.root),
            "cachedir": "cache",
            "extension_modules": "extmods",
            "file_roots": {"base": [str(self.base)]},
        }
        self.conf = str(write(self.root / "conf/master", {**layout, **config}).parent)

    def roots(self, *base, **others):
        roots = {"base": base, **others} if base else others
        self.configure(file_roots={env: list(map(str, roots[env])) for env in roots})

    def holds(self, folder, files):
        """Write files as the master does."""
        fill(folder, files)
        for each in (self.cache, self.extmods):
            give(each, USER)

    def run(self, command="install", exit_code=0):
        """Return what the command has printed."""
        words = [self._python, "-m", "saltutil_wait", command, "-c", self.conf]
        done = subprocess.run(words, cwd=self._clone, capture_output=True, text=True, umask=0o077)
        assert done.returncode == exit_code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def refuses(self, cause, command="install"):
        before = tree(self.root)
        assert re.search(f"{cause}.*Nothing was changed", self.run(command, exit_code=1))
        assert tree(self.root) == before

    def install_in_this_process(self):
        self.configure(user=getpass.getuser())
        install(self.conf)


@pytest.fixture(scope="module")
def clone():
    with Lab() as lab:
        yield clone_in_a_home(lab)


@pytest.fixture
def site(clone):
    # Not under pytest's folder, which only its owner can enter.
    with Lab(packaged=True) as lab:
        yield Site(lab, clone)


def test_it_touches_only_our_files_and_can_be_repeated(site):
    served = dict.fromkeys(["_modules/_saltutil_mine.py", "_runners/_rollout_plan.py"], MINE)
    served["_runners/_saltutil_rollout/mine.py"] = MINE
    by_hand = dict.fromkeys(["runners/by_hand.py", "pillar/by_hand.py"], MINE)
    fill(site.base, served)
    site.holds(site.extmods, by_hand)
    site.holds(site.cache, {"file_lists/roots/base.p": ""})
    said = site.run()
    assert f"Wrote {len(shipped('modules'))} files in {site.base}/_modules\n" in said
    assert f"Wrote 1 file in {site.extmods}/fileserver\n" in said
    assert ".py" not in said
    assert tree(site.base) == {**CURRENT, **served}
    assert tree(site.extmods) == {**PLACED, **by_hand}
    assert not (site.cache / "file_lists/roots/base.p").exists()
    assert site.run().startswith("The files were up to date.")

    # What a rollout leaves on the master.
    bytecode = {
        "modules/__pycache__/saltutil.cpython-310.pyc": "",
        "runners/_saltutil_rollout/__pycache__/run.cpython-310.pyc": "",
    }
    site.holds(site.extmods, {**as_synced(CURRENT), **bytecode})
    site.holds(site.cache / "files/base", {**CURRENT, **served})
    said = site.run("uninstall")
    assert f"Removed {len(shipped('runners'))} files in {site.extmods}/runners\n" in said
    assert ".py" not in said
    assert tree(site.base) == tree(site.cache / "files/base") == served
    assert tree(site.extmods) == by_hand
    assert [path for path in site.extmods.glob("*/*") if path.is_dir()] == []
    assert site.run("uninstall").startswith("There was no file to remove.")


@pytest.mark.parametrize("release", RELEASES)
def test_every_copy_of_an_earlier_release_is_upgraded_where_it_is(site, release):
    old = files_of(release, FOLDERS)
    site.roots(site.base, site.second)
    fill(site.second, old)
    site.holds(site.extmods, as_synced(old))
    # Root's, as "salt-run -d" leaves it.
    write(site.extmods / "runners/__pycache__/saltutil_rollout.cpython-310.pyc", "")
    site.run()
    assert not site.base.exists()
    assert tree(site.second) == CURRENT
    assert tree(site.extmods) == as_synced(CURRENT)


def test_it_chooses_the_sites_own_root_or_refuses(site):
    formula = write(site.root / "formulas/nginx/top.sls", "").parent
    formulas = site.root / "formulas/*"
    site.roots(formulas)
    site.refuses("no folder for base")
    site.roots("salt", site.base)
    site.refuses("'salt' is a relative path")
    site.refuses("'salt' is a relative path", "uninstall")
    for root in (site.base, site.second):
        root.mkdir()
    site.roots(formulas, site.second, site.base)
    site.refuses("cannot tell which root of base is your own")

    write(site.base / "top.sls", "")
    site.run()
    assert tree(site.base) == {**CURRENT, "top.sls": ""}
    assert (tree(formula), tree(site.second)) == ({"top.sls": ""}, {})


def test_a_root_is_not_the_sites_own_for_being_the_only_one_there(site):
    formula = write(site.root / "nginx/init.sls", "").parent
    site.roots(formula, site.base)
    site.refuses("cannot tell which root of base is your own")
    write(formula / "FORMULA", "")
    site.run()
    assert (tree(formula), tree(site.base)) == ({"init.sls": "", "FORMULA": ""}, CURRENT)


def test_a_root_that_a_glob_has_found_is_not_the_sites_own(site):
    formula = write(site.root / "formulas/nginx/init.sls", "").parent
    roots = {"base": [str(site.root / "formulas/*"), str(site.second)]}
    write(site.root / "conf/master.d/roots.conf", {"file_roots": roots})
    site.run()
    assert (tree(formula), tree(site.second)) == ({"init.sls": ""}, CURRENT)


@pytest.mark.parametrize("release", RELEASES)
def test_an_earlier_release_is_uninstalled_too(site, release):
    old = files_of(release, FOLDERS)
    fill(site.base, old)
    site.holds(site.extmods, as_synced(old))
    site.run("uninstall")
    assert tree(site.base) == tree(site.extmods) == {}


def test_a_later_release_will_know_this_ones_files():
    for kind in KINDS:
        assert is_our_main_file(kind, shipped(kind)[MAIN_FILES[kind]])
        *helpers, _ = shipped(kind).values()
        assert not helpers or any(b"saltutil-wait" in content for content in helpers)


def test_no_step_of_an_upgrade_leaves_a_release_without_a_helper(site, monkeypatch):
    old = files_of("4.0.0", FOLDERS)
    fill(site.base, old)
    steps = []

    def watched(function):
        def step(*arguments, **keywords):
            function(*arguments, **keywords)
            files = {name: text for name, text in tree(site.base).items() if name.endswith(".py")}
            if any(text != old[name] for name, text in files.items() if name in old):
                assert files.keys() >= {name for name in CURRENT if "/_saltutil_" in name}
            if not files.keys() >= old.keys():
                assert files.items() >= CURRENT.items()
            steps.append(function)

        return step

    monkeypatch.setattr(os, "replace", watched(os.replace))
    monkeypatch.setattr(disk, "_remove_bytecode", watched(disk._remove_bytecode))
    site.install_in_this_process()
    assert steps


def test_a_full_disk_changes_no_file(site, monkeypatch):
    old = files_of("4.0.0", FOLDERS)
    fill(site.base, old)
    written = []

    def fsync(descriptor):
        written.append(descriptor)
        if len(written) == 5:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        site.install_in_this_process()
    assert tree(site.base) == old


def test_it_repairs_broken_helpers_even_if_the_main_file_is_gone(site):
    fill(site.base, CURRENT)
    (site.base / "_modules/saltutil.py").unlink()
    for name in (f"_modules/{next(iter(shipped('modules')))}", "_runners/_saltutil_rollout/run.py"):
        write(site.base / name, "def (")
    site.run()
    assert tree(site.base) == CURRENT


@pytest.mark.parametrize(
    "name",
    [
        "base/_modules/saltutil.py",
        "base/_modules/saltutil/__init__.py",
        "base/_runners/_saltutil_rollout/plan.py",
        "second/_states/saltutil_refresh.py",
        "extmods/runners/saltutil_rollout.py",
    ],
)
def test_a_sites_own_file_of_the_same_name_is_refused_and_kept(site, name):
    site.roots(site.base, site.second)
    write(site.base / "top.sls", "")
    site.holds(site.root, {name: MINE})
    path = site.root / name
    site.refuses(str(path))
    assert f"Kept {path}" in site.run("uninstall")
    assert path.read_text() == MINE


def test_a_copy_in_another_root_is_upgraded_and_one_in_another_environment_is_named(site):
    old = files_of("4.0.0", ("_runners/",))
    dev, branch = site.root / "dev", site.root / "branches/old"
    site.roots(site.base, site.second, dev=[dev], __env__=[site.root / "branches/__env__"])
    for root in (site.base, site.second, dev, branch):
        fill(root, old)
    upgraded = site.run()
    assert tree(site.base) == CURRENT
    assert tree(site.second).items() < CURRENT.items()
    removed = site.run("uninstall")
    assert (tree(site.base), tree(site.second), tree(dev), tree(branch)) == ({}, {}, old, old)
    for root in (dev, branch):
        assert f"Left to do: another environment has another release in {root}/_runners" in upgraded
        assert f"Left to do: another environment has a copy in {root}/_runners" in removed


def test_base_may_be_one_of_the_environments_of_env(site):
    site.roots(__env__=[site.root / "__env__"])
    assert "Left to do" not in site.run()
    assert tree(site.base) == CURRENT
    site.roots(prod=[site.second])
    site.refuses("no folder for base")


def test_nothing_of_a_clone_is_changed_through_a_link(site):
    clone = site.root / "clone"
    old = {**files_of("4.0.0", FOLDERS), "saltutil_wait/__main__.py": ""}
    old["_modules/saltutil.py"] += "# It differs from this release's.\n"
    fill(clone, old)
    (site.base / "_runners").mkdir(parents=True)
    (site.base / "_runners/saltutil_rollout.py").symlink_to(clone / "_runners/saltutil_rollout.py")
    (site.base / "_modules").symlink_to(clone / "_modules")
    site.refuses("is part of a clone")
    assert f"stop serving {site.base}/_modules" in site.run("uninstall")
    assert list((site.base / "_runners").iterdir()) == []
    assert tree(clone) == old

    (site.base / "_modules").unlink()
    fill(clone, CURRENT)
    (site.base / "_runners/_saltutil_rollout").symlink_to(clone / "_runners/_saltutil_rollout")
    before = tree(clone)
    assert f"stop serving {site.base}/_runners" in site.run("uninstall")
    assert tree(clone) == before


def test_it_fails_if_the_master_would_not_serve_a_file(site):
    site.configure(file_ignore_glob=["*/_saltutil_rollout/*"])
    assert "does not serve _runners/_saltutil_rollout/" in site.run(exit_code=1)


@pytest.mark.skipif(not USER, reason="needs root")
def test_the_masters_user_can_read_all_and_owns_its_cache(site):
    give(site.extmods, "root")
    site.refuses(f"'nobody' cannot write to {site.extmods}")
    give(site.extmods, USER)
    site.base.mkdir(0o700)
    site.refuses(f"'nobody' cannot read {site.base}")
    site.base.chmod(0o755)
    write(site.base / "_modules/saltutil.py", CURRENT["_modules/saltutil.py"]).chmod(0o600)
    site.run()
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
