"""What ``commit`` and ``revisions`` make of real repositories, with each git provider."""

import os
import pathlib

import pytest
import salt.config
import salt.utils.gitfs
from salt.exceptions import SaltRunnerError

from _runners._saltutil_rollout import git
from _runners._saltutil_rollout.git import Use
from tests.lab import SALT_RELEASE
from tests.lab.daemons import write
from tests.lab.routes import commit, needs_git, run

pytestmark = [needs_git, pytest.mark.one_line(3008)]

PROVIDERS = ["gitpython", "pygit2"]
if hasattr(salt.utils.gitfs, "GitCLI"):
    PROVIDERS.append("gitcli")
BASE = Use(("base",))


class Repository:
    def __init__(self, folder):
        self.folder = folder
        self.url = folder.as_uri()
        self.pushes = 0
        self.first = self.push("main")

    def push(self, branch):
        if self.folder.exists():
            run("git", "checkout", "-qB", branch, cwd=self.folder)
        self.pushes += 1
        for folder in ("", "pillar", "pillar/deep"):
            write(self.folder / folder / "push.sls", f"{self.url}: {self.pushes}")
        commit(self.folder)
        pushed = run("git", "rev-parse", "HEAD", cwd=self.folder).strip()
        run("git", "checkout", "-q", "main", cwd=self.folder)
        return pushed


def master_opts(folder, provider):
    salt.utils.gitfs.GitFS.instance_map.clear()
    opts = salt.config.master_config(None)
    opts.update(cachedir=str(folder / "cache"), gitfs_base="main", git_pillar_base="main")
    opts.update(gitfs_provider=provider, git_pillar_provider=provider)
    return opts


@pytest.fixture(params=PROVIDERS)
def opts(request, tmp_path):
    return master_opts(tmp_path, request.param)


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


def compiled(opts, pillarenv):
    """Check out as a compile does, and return the number of the push that it would read."""
    (config,) = git.pillar_configs(opts)
    (clone,) = git._pillar_providers(opts, config, pillarenv)
    return int(pathlib.Path(clone.checkout(), "push.sls").read_text().split()[-1])


@pytest.mark.parametrize("root", ["", "pillar"])
@pytest.mark.parametrize("branch", ["team/dev", "__env__"])
def test_a_compile_reads_the_commit_that_is_reported(opts, tmp_path, branch, root):
    pillar = Repository(tmp_path / "pillar")
    opts.update(ext_pillar=[{"git": [f"{branch} {pillar.url}"]}], git_pillar_root=root)
    for _ in range(2):  # The first time, an __env__ remote has no clone of the branch.
        pushed = pillar.push("team/dev")
        (remote,) = git.fetch_all(opts, 5)
        assert compiled(opts, "team/dev") == pillar.pushes
        assert remote.revisions()["environments"]["team/dev"] == pushed
    assert git.serves([remote], pushed, [Use(("base",), pillarenv="team/dev")])
    assert not git.serves([remote], pushed, [Use(("base",), pillarenv="base")])


def test_a_commit_that_a_compile_would_not_read_is_not_served(opts, tmp_path):
    pillar = Repository(tmp_path / "pillar")
    opts.update(ext_pillar=[{"git": [f"main {pillar.url}"]}], git_pillar_root="mistyped")
    assert not git.serves(git.fetch_all(opts, 5), pillar.first, None)


def test_a_checkout_that_stays_locked_is_an_error(opts, tmp_path):
    pillar = Repository(tmp_path / "pillar")
    opts.update(ext_pillar=[{"git": [f"main {pillar.url}"]}])
    git.fetch_all(opts, 5)
    pillar.push("main")
    (clone,) = git._pillar_providers(opts, [f"main {pillar.url}"], None)
    write(pathlib.Path(clone.get_salt_working_dir(), "checkout.lk"), f"{os.getpid()}\n")
    with pytest.raises(SaltRunnerError, match=r"stayed locked .* type=checkout"):
        git.fetch_all(opts, 1)


@pytest.mark.parametrize(
    ("remote", "master", "use", "served"),
    [
        ("__env__", {}, Use((), own_saltenv="dev"), True),
        ("__env__", {}, BASE, False),
        ("__env__", {"pillarenv": "dev"}, BASE, True),
        ("dev", {}, Use((), own_saltenv="base"), True),
        ("dev", {"pillarenv_from_saltenv": True}, Use((), own_saltenv="base"), False),
    ],
)
def test_a_minion_without_a_pillarenv(tmp_path, remote, master, use, served):
    pillar = Repository(tmp_path / "pillar")
    opts = {**master_opts(tmp_path, "pygit2"), **master}
    opts.update(ext_pillar=[{"git": [f"{remote} {pillar.url}"]}])
    on_dev = pillar.push("dev")
    assert git.serves(git.fetch_all(opts, 5), on_dev, [use]) is served


@pytest.mark.skipif(SALT_RELEASE < (3008, 7), reason="until then git_pillar takes no commit")
def test_a_pillar_remote_that_is_pinned_to_a_commit(tmp_path):
    opts = master_opts(tmp_path, "gitpython")  # Salt's other providers fail to check it out.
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


def test_a_commit_is_withheld_only_from_minions_that_use_its_repository(opts, tmp_path):
    states = Repository(tmp_path / "states")
    pillar = Repository(tmp_path / "pillar")
    opts.update(fileserver_backend=["gitfs"], gitfs_remotes=[states.url])
    opts.update(ext_pillar=[{"git": [f"main {pillar.url}", f"dev {pillar.url}"]}])
    on_dev = states.push("dev")
    pillar_on_dev = pillar.push("dev")
    remotes = git.fetch_all(opts, 5)
    assert git.withholds(remotes, on_dev, BASE)
    assert not git.withholds(remotes, on_dev, Use(("base", "dev")))
    assert not git.withholds(remotes, on_dev, Use(("from_roots",)))
    assert git.withholds(remotes, pillar_on_dev, Use(("dev",), pillarenv="base"))
    assert not git.withholds(remotes, pillar_on_dev, Use(("base",), pillarenv="dev"))
    assert not git.withholds(remotes, pillar_on_dev, Use(("base",), pillarenv="from_roots"))


def test_a_tag_of_something_other_than_a_commit_is_passed_over(opts, tmp_path):
    states = Repository(tmp_path / "states")
    tag = "git", "-c", "user.name=lab", "-c", "user.email=lab@localhost", "tag"
    for name, target in (("file", "HEAD:push.sls"), ("tree", "HEAD^{tree}")):
        run(*tag, name, target, cwd=states.folder)
        run(*tag, "-m", "a key", f"annotated-{name}", target, cwd=states.folder)
    opts.update(fileserver_backend=["gitfs"], gitfs_remotes=[states.url])
    (remote,) = git.fetch_all(opts, 5)
    assert remote.revisions()["environments"] == {"base": states.first}
