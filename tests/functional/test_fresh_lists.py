"""The master's ``saltutil_lists`` module, in Salt's real file server, as a waiting sync asks it."""

import concurrent.futures
import itertools
import logging
import shutil
import threading
import types
from unittest import mock

import pytest
import salt.config
import salt.fileserver

from _modules._saltutil_expect import FORMS
from _modules._saltutil_sync.server import FileServer
from tests.lab import REPO
from tests.lab.daemons import write
from tests.lab.routes import commit, needs_git, repository_url

pytestmark = needs_git


class Master:
    """A worker's file server, which has compiled no pillar yet. It counts the lists it builds."""

    def __init__(self, root, monkeypatch):
        self.root, self.rebuilds = root, []
        self.before_saving = lambda: None
        save = salt.fileserver.write_file_list_cache

        def counting(opts, data, list_cache, w_lock):
            self.rebuilds.append(list_cache)
            self.before_saving()
            save(opts, data, list_cache, w_lock)

        monkeypatch.setattr(salt.fileserver, "write_file_list_cache", counting)

    def start(self, *backends, has_module=True, **options):
        write(self.root / "base/_modules/on_roots.py", "")
        write(self.root / "remote/_modules/in_git.py", f"# {has_module}")
        config = {
            "root_dir": str(self.root),
            "fileserver_backend": list(backends),
            "file_roots": {"base": [f"{self.root}/base"], "__env__": [f"{self.root}/envs/__env__"]},
            "gitfs_remotes": [repository_url(self.root / "remote")],
            "gitfs_base": "main",
            "fileserver_list_cache_time": 300,
            **options,
        }
        opts = salt.config.master_config(str(write(self.root / "master", config)))
        if has_module:
            shutil.copytree(REPO / "_fileserver", f"{opts['extension_modules']}/fileserver")
        self.server = salt.fileserver.Fileserver(opts)
        self.fetch()

    def fetch(self):
        if "gitfs" in self.server.opts["fileserver_backend"]:
            self.server.update("gitfs")

    def send(self, load):
        return getattr(self.server, load["cmd"].lstrip("_"))(load)

    def ask(self, saltenv="base"):
        """List as a waiting sync does. Return the files, and whether it takes them for fresh."""
        minion = FileServer({"file_client": "remote"})
        minion._client = types.SimpleNamespace(channel=self)
        minion.want_fresh_lists()
        return minion.listing(saltenv), minion.is_fresh(saltenv)


@pytest.fixture
def master(tmp_path, monkeypatch):
    monkeypatch.setattr("salt.utils.gitfs.GitFS.instance_map", {})
    return Master(tmp_path, monkeypatch)


TREES = {
    "roots": ["base"],
    "git": ["remote"],
    "gitfs": ["remote"],
    "roots,gitfs": ["base", "remote"],
}


@pytest.mark.parametrize("backends", TREES)
def test_a_master_without_the_module_lists_as_ever_and_logs_nothing(master, backends, caplog):
    master.start(*backends.split(","), has_module=False)
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        assert master.ask() == (master.server.file_list({"saltenv": "base"}), False)
    assert caplog.messages == []


@pytest.mark.parametrize("backends", TREES)
def test_a_change_costs_one_rebuild_and_asking_costs_none(master, backends):
    master.start(*backends.split(","))
    for tree in TREES[backends]:
        master.ask()
        master.rebuilds.clear()
        write(master.root / tree / f"_grains/{tree}.py", "")
        if tree == "remote":
            commit(master.root / tree)
        for _ in range(3):
            master.fetch()
            files, is_fresh = master.ask()
            assert f"_grains/{tree}.py" in files and is_fresh
        assert len(master.rebuilds) == 1


@pytest.mark.parametrize("backends", ["gitfs", "roots,gitfs"])
def test_an_environment_that_gitfs_serves_by_its_fallback_is_fresh_too(master, backends):
    master.start(*backends.split(","), gitfs_fallback="main")
    write(master.root / "envs/dev/_modules/on_roots.py", "")
    assert "_modules/in_git.py" in master.ask("dev")[0]
    write(master.root / "remote/_modules/new.py", "")
    commit(master.root / "remote")
    master.fetch()
    files, is_fresh = master.ask("dev")
    assert "_modules/new.py" in files and is_fresh


def test_a_list_that_can_never_be_fresh_is_asked_for_once():
    channel = mock.Mock()
    channel.send.side_effect = [{"roots": [], "s3fs": []}, ["_fileserver/saltutil_lists.py"]]
    minion = FileServer({"file_client": "remote"})
    minion._client = types.SimpleNamespace(channel=channel)
    minion.want_fresh_lists()
    assert minion.is_fresh("base") is False


def test_one_worker_that_has_the_module_is_enough(master, monkeypatch):
    master.start("roots", has_module=False)
    older = master.server
    older.update_opts()  # As after a pillar compile, which ends its search for modules.
    write(master.root / "base/_fileserver/saltutil_lists.py", "")
    assert master.ask("base")[1] is False
    master.start("roots")
    workers = itertools.cycle([older] * 4 + [master.server])
    monkeypatch.setattr(master, "send", lambda load: getattr(next(workers), load["cmd"][1:])(load))
    write(master.root / "envs/dev/_modules/new.py", "")
    assert master.ask("dev") == (["_modules/new.py"], True)
    assert master.ask("base")[1] is True


def test_every_module_type_is_watched_in_a_dynamic_environment(master):
    master.start("roots")
    paths = [f"_{form}/kit/new.py" for form in FORMS.split("|")]
    for path in paths:
        (master.root / "envs/dev" / path).parent.mkdir(parents=True)
    for path in paths:
        master.ask("dev")
        write(master.root / "envs/dev" / path, "")
        assert path in master.ask("dev")[0]


def test_a_file_that_has_gone_and_come_back_is_listed(master):
    master.start("roots")
    master.ask()
    path = master.root / "base/_modules/on_roots.py"
    path.unlink()
    master.server.clear_file_list_cache({"saltenv": None})
    assert master.server.file_list({"saltenv": "base"}) == []
    write(path, "")
    assert master.ask() == (["_modules/on_roots.py"], True)


def test_a_rebuild_in_flight_does_not_count_and_is_followed_by_one_for_all(master, monkeypatch):
    master.start("roots")
    walked, may_save = threading.Event(), threading.Event()
    with concurrent.futures.ThreadPoolExecutor(5) as workers:
        master.before_saving = lambda: (walked.set(), may_save.wait(60))
        old = workers.submit(master.server.file_list, {"saltenv": "base"})
        assert walked.wait(60)
        # The old rebuild ends as soon as somebody waits for it.
        monkeypatch.setattr(salt.fileserver, "wait_lock", lambda *_: (may_save.set(), old.result()))
        write(master.root / "base/_modules/new.py", "")
        answers = list(workers.map(master.ask, ["base"] * 4))
    assert answers == [(["_modules/new.py", "_modules/on_roots.py"], True)] * 4
    assert len(master.rebuilds) == 2


@pytest.mark.parametrize("saltenv", ["typo", "../base"])
def test_it_does_nothing_for_an_unknown_environment_and_serves_no_file(master, saltenv):
    master.start("roots", "gitfs")
    (master.root / "envs").mkdir()
    assert master.server.file_list({"saltenv": saltenv, "fsbackend": ["roots.fresh"]}) == []
    assert not list(master.root.glob("**/file_lists/*/*"))
    assert master.server.envs(["roots.fresh"], sources=True) == {"roots.fresh": []}
    assert not master.server.find_file("_modules/on_roots.py", "base", ["roots.fresh"])["path"]


def test_after_an_error_of_its_own_the_cached_list_is_served(master, caplog):
    master.start("roots")
    master.ask()
    (note,) = master.root.glob("**/.base.saltutil-wait")
    note.unlink()
    note.mkdir()
    assert master.ask() == (["_modules/on_roots.py"], False)
    assert "could not renew the file list" in caplog.text
