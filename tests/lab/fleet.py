"""A master that takes its states and pillar from a local bare repository, and its minions."""

import pathlib
import re
import tempfile
import textwrap

from .daemons import REPO, own_files, write
from .packaged import give
from .routes import commit, files_of, run


def runner_files():
    return sorted(REPO.glob("_runners/**/*.py"))


def shipped_files():
    return [*own_files(), *runner_files(), *REPO.glob("_fileserver/*.py")]


def clone_in_a_home(lab, files=None):
    """Return a clone in a folder that only its owner can enter, as root's home is.

    It is of this release, or of the one with *files*.
    """
    clone = pathlib.Path(tempfile.mkdtemp(prefix="home", dir=lab.root), "saltutil-wait")
    if files is None:
        paths = [*shipped_files(), *REPO.glob("saltutil_wait/*.*")]
        files = {path.relative_to(REPO): path.read_text() for path in paths}
    for name, text in files.items():
        write(clone / name, "").write_text(text)
    return clone


def installer(master, command="install", folder=None):
    """Run ``python -m saltutil_wait`` in *folder*, or in a clone. Return what it has printed."""
    python = master.lab.python, "-m", "saltutil_wait"
    return run(*python, command, "-c", master.conf, cwd=folder or clone_in_a_home(master.lab))


def runner_dirs(lab):
    """Return that option of a master which is to have the runner without the installer."""
    clone = clone_in_a_home(lab)
    clone.parent.chmod(0o755)
    return [str(clone / "_runners")]


def rollout(master, *arguments):
    """Start ``salt-run saltutil.rollout --out=json``."""
    return master.command("salt_run", "saltutil.rollout", *arguments)


def recipe(name):
    """Return a shell script that the manual shows."""
    page = (REPO / "docs/fleet.rst").read_text()
    return textwrap.dedent(re.search(rf" +:name: {name}\n\n((?: .*\n)+)", page)[1])


class Fleet:
    def __init__(self, lab, name, runner=False, sources=None, release=None, **config):
        """*sources* is a function of the repository's URL that gives the master's git settings.

        With *release*, the fleet has that earlier release and its runner.
        """
        self.lab, self.minions = lab, []
        self.work, self.bare = lab.root / f"{name}-work", lab.root / f"{name}.git"
        run("git", "init", "--bare", "--initial-branch=main", self.bare)
        self.url = self.bare.as_uri()
        paths = [*own_files(), *(runner_files() if runner else ())]
        code = {path.relative_to(REPO): path.read_text() for path in paths}
        clone = None
        if release:
            code = files_of(release, ("_modules/", "_states/", "_runners/"))
            clone = clone_in_a_home(lab, code | files_of(release, ("saltutil_wait/",)))
        self.push(
            {
                **{f"salt/{path}": text for path, text in code.items()},
                "pillar/top.sls": "'{{ saltenv }}': {'*': [app]}",
                "pillar/app.sls": "release: none",
            }
        )
        self.push({"salt/branch.txt": "dev"}, "dev")
        served = (sources or self._git_and_tower)(self.url)
        # Salt would choose by what is installed, and the benchmarks' figures would vary with it.
        served.update(gitfs_provider="gitpython", git_pillar_provider="gitpython")
        self.master = lab.master(
            relay=False, pillar_roots={}, gather_job_timeout=5, **served, **config
        ).start()
        self.master.command("salt_run", "fileserver.update").value()
        self.master.command("salt_run", "git_pillar.update").value()
        if runner:
            self.installed = installer(self.master, folder=clone)

    def _git_and_tower(self, url):
        tower = self.lab.root / "tower/tower.sls"
        write(tower, {env: [{"*": ["site.sls"]}] for env in ("base", "dev")})
        write(tower.with_name("site.sls"), "label: tower-{{ tower.get('release') }}")
        branches = [{f"{branch} {url}": [{"root": "pillar"}]} for branch in ("main", "dev")]
        return {
            "fileserver_backend": ["gitfs"],
            "gitfs_remotes": [url],
            "gitfs_root": "salt",
            "gitfs_base": "main",
            "git_pillar_base": "main",
            "ext_pillar": [{"git": branches}, {"tower": str(tower)}],
        }

    def push(self, files, branch="main"):
        """Push one commit, and return its hash."""
        if self.work.exists():
            run("git", "checkout", "-B" if branch != "main" else "-q", branch, cwd=self.work)
        for name, content in files.items():
            write(self.work / name, content)
        commit(self.work)
        run("git", "push", "--force", self.url, branch, cwd=self.work)
        give(self.bare, self.lab.user)
        return run("git", "rev-parse", "HEAD", cwd=self.work).strip()

    def grow(self, count, **config):
        new = [self.lab.minion(self.master, **config).launch() for _ in range(count)]
        for minion in new:
            minion.ready().call("saltutil.sync_modules", saltenv="base")
        self.minions += new

    def release(self, name, branch="main"):
        """Push one commit that adds a module, and changes the pillar that the module reads.

        Return its hash.
        """
        module = "def says(): return [__pillar__['release'], __pillar__['label']]"
        files = {f"salt/_modules/{name}.py": module, "pillar/app.sls": {"release": name}}
        return self.push(files, branch)
