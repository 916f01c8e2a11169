"""The ways in which the override reaches a minion."""

import functools
import os
import pwd
import shutil
import subprocess

import pytest
import yaml

from .daemons import REPO, own_files
from .packaged import USER, give

# "stock" installs nothing. It shows that the race tests fail without the override.
ROUTES = ("file_roots", "gitfs", "wheel", "git-url", "stock")
PIP_ROUTES = ("wheel", "git-url")
RELEASES = {"4.0.0": "338f4c7"}

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def run(*command, cwd=None):
    # Git refuses another user's repository, unless root has come from that user by sudo.
    trust = {"SUDO_UID": str(pwd.getpwnam(USER).pw_uid)} if USER and command[0] == "git" else {}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | trust, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@functools.cache
def files_of(release, folders=("_modules/", "_states/")):
    """Return the text of each file of an earlier release."""
    commit = RELEASES[release]
    find = ["git", "cat-file", "-e", commit]
    if not shutil.which("git") or subprocess.run(find, cwd=REPO, capture_output=True).returncode:
        pytest.skip(f"needs git, and a clone with release {release} in its history")
    names = run("git", "ls-tree", "-r", "--name-only", commit, *folders, cwd=REPO)
    return {name: run("git", "show", f"{commit}:{name}", cwd=REPO) for name in names.split()}


def commit(folder):
    if not (folder / ".git").exists():
        run("git", "init", "--initial-branch=main", folder)
    run("git", "add", "--all", cwd=folder)
    identity = "-c", "user.name=lab", "-c", "user.email=lab@example.com"
    run("git", *identity, "commit", "--no-gpg-sign", "--message=Change", cwd=folder)


def copy_of_repository(lab):
    folder = lab.root / "saltutil-wait"
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    return shutil.copytree(REPO, folder, ignore=ignore)


def repository_url(folder, reader=None):
    """Commit, and return a URL that the user *reader* can fetch from."""
    commit(folder)
    give(folder, reader)
    return folder.as_uri()


class Route:
    def __init__(self, name, lab):
        self.name, self._lab, self._master_config = name, lab, {}
        if name == "gitfs":
            shipped = (REPO / "examples/master.d/gitfs.conf").read_text()
            url = "https://git.example.com/saltutil-wait.git"
            self._master_config = yaml.safe_load(
                shipped.replace(url, repository_url(copy_of_repository(lab), lab.user))
            )
        elif name in PIP_ROUTES:
            self._install(copy_of_repository(lab))

    def _install(self, source):
        """Install into a new environment, which borrows Salt and pip from the lab's."""
        venv = self._lab.root / "venv"
        run(self._lab.python, "-m", "venv", "--without-pip", venv)
        find = "import sysconfig; print(sysconfig.get_path('purelib'))"
        packages = run(self._lab.python, "-c", find).strip()
        (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
            f"import site; site.addsitedir({packages!r})\n"
        )
        self._lab.python = venv / "bin" / "python"
        offline = "--no-index", "--no-build-isolation"
        if self.name == "wheel":
            self.pip("wheel", *offline, "--wheel-dir", venv, source)
            self.installed = self.pip("install", *offline, *venv.glob("*.whl"))
        else:
            self.installed = self.pip("install", *offline, f"git+{repository_url(source)}")
        shutil.rmtree(source)

    def pip(self, *arguments):
        return run(self._lab.python, "-m", "pip", *arguments, cwd=self._lab.root)

    def master(self, **config):
        """Return a master that is not started yet, and serves whatever this route needs."""
        master = self._lab.master(**{**self._master_config, **config})
        master.write("_modules/probe.py", (REPO / "tests/lab/probe.py").read_text())
        if self.name == "file_roots":
            master.serve(own_files())
        return master

    def local_minion(self, tree, **config):
        """Return a minion, not started yet, that reads the folders of the master *tree* itself."""
        if self.name == "gitfs":
            tree.serve(own_files())
        return self._lab.minion(
            tree,
            file_client="local",
            file_roots={"base": [str(tree.path())]},
            pillar_roots={"base": [str(tree.path(tree="pillar"))]},
            **config,
        )

    def started(self, master):
        master.start()
        if self.name == "gitfs":
            master.command("salt_run", "fileserver.update").value()
        return master
