"""What ``commit`` and ``revisions`` make of real repositories, with each git provider."""

import importlib.util

import pytest
import salt.config
import salt.utils.gitfs

from _runners import _rollout_git as git
from _runners._rollout_plan import Use
from tests.lab import SALT_RELEASE
from tests.lab.daemons import write
from tests.lab.routes import commit, needs_git, run

pytestmark = needs_git

PROVIDERS = ["gitpython"]
if hasattr(salt.utils.gitfs, "GitCLI"):
    PROVIDERS.append("gitcli")
if importlib.util.find_spec("pygit2"):
    PROVIDERS.append("pygit2")
BASE = Use(("base",))


class Repository:
    def __init__(self, folder):
        self.folder = folder
        self.url = folder.as_uri()
        self.first = self.push("main")

    def push(self, branch):
        if self.folder.exists():
            run("git", "checkout", "-q", "main", cwd=self.folder)
            run("git", "checkout", "-qB", branch, cwd=self.folder)
        write(self.folder / f"{len(list(self.folder.glob('*')))}.sls", f"{self.url}: {branch}")
        commit(self.folder)
        pushed = run("git", "rev-parse", "HEAD", cwd=self.folder).strip()
        run("git", "checkout", "-q", "main", cwd=self.folder)
        return pushed


@pytest.fixture(params=PROVIDERS)
def opts(request, tmp_path):
    salt.utils.gitfs.GitFS.instance_map.clear()
    opts = salt.config.master_config(None)
    opts.update(cachedir=str(tmp_path / "cache"), gitfs_base="main", git_pillar_base="main")
    opts.update(gitfs_provider=request.param, git_pillar_provider=request.param)
    return opts


def test_a_commit_holds_only_where_a_minion_is_served_it(opts, tmp_path):
    states = Repository(tmp_path / "states")
    pillar = Repository(tmp_path / "pillar")
    opts.update(fileserver_backend=["gitfs"], gitfs_remotes=[states.url])
    opts.update(ext_pillar=[{"git": [f"main {pillar.url}"]}])
    git.fetch_all(opts, 5)
    buried = states.push("main")
    newest = states.push("main")
    unmerged = states.push("feature")
    new_pillar = pillar.push("main")
    unmerged_pillar = pillar.push("feature")

    remotes = git.fetch_all(opts, 5)
    assert [remote.revisions() for remote in remotes] == [
        {"role": "gitfs", "url": states.url, "environments": {"base": newest, "feature": unmerged}},
        {"role": "git_pillar", "url": pillar.url, "environments": {"base": new_pillar}},
    ]
    for served in (newest, buried[:8], states.first, new_pillar, pillar.first):
        assert git.serves(remotes, served, [BASE])
    assert not git.serves(remotes, unmerged, [BASE])
    assert git.serves(remotes, unmerged, [BASE, Use(("feature",))])
    assert not git.serves(remotes, new_pillar, [Use(("base",), pillarenv="dev")])
    assert not git.serves(remotes, unmerged_pillar, None)
    assert not git.serves(remotes, "a1" * 20, None)


def test_an_env_remote_serves_each_minion_its_own_branch(opts, tmp_path):
    pillar = Repository(tmp_path / "pillar")
    opts.update(ext_pillar=[{"git": [f"__env__ {pillar.url}"]}])
    on_dev = pillar.push("dev")
    remotes = git.fetch_all(opts, 5)
    assert git.serves(remotes, on_dev, [Use(("base",), pillarenv="dev")])
    assert not git.serves(remotes, on_dev, [BASE])


@pytest.mark.skipif(SALT_RELEASE < (3008, 7), reason="until then git_pillar takes no commit")
def test_a_pillar_remote_that_is_pinned_to_a_commit(opts, tmp_path):
    pillar = Repository(tmp_path / "pillar")
    newest = pillar.push("main")
    remote = {f"{pillar.first} {pillar.url}": [{"env": "base"}, {"fallback": "main"}]}
    opts.update(ext_pillar=[{"git": [remote]}])
    remotes = git.fetch_all(opts, 5)
    assert git.serves(remotes, pillar.first, [BASE])
    assert not git.serves(remotes, newest, [BASE])


@pytest.mark.parametrize("login", ["ann:s3cr3t@", "s3cr3t@", "ann:s3/cr@3t@"])
def test_no_url_keeps_its_password(login):
    assert git._without_passwords(f"ssh://{login}host/a.git") == "ssh://host/a.git"
