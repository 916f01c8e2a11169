"""The sync of the master's own modules, and the digest of what it serves, on a real file server."""

import contextlib
import importlib
import pathlib
import random
import re
import runpy
import shutil
import sys
import threading
from unittest import mock

import pytest
import salt.config
import salt.fileserver
import salt.utils.extmods
from salt.exceptions import CommandExecutionError, SaltInvocationError, SaltRunnerError

from _modules._saltutil_imports import renew_imports
from _modules._saltutil_sync.record import read_index
from _modules._saltutil_sync.server import FileServer
from _runners._saltutil_rollout import master as master_module
from _runners._saltutil_rollout.arguments import parse
from _runners._saltutil_rollout.master import Master
from _runners._saltutil_rollout.report import Report
from _runners._saltutil_rollout.served import Served
from tests.lab import REPO, own_files, until
from tests.lab.daemons import UNUSED_GRAINS, write
from tests.lab.fleet import runner_files

pytestmark = pytest.mark.one_line(3006)

FORMS = ("grains", "modules", "pillar", "tops", "utils", "wrapper")
FUNCTIONS = [f"saltutil.sync_{form}" for form in FORMS]
EXT_PILLAR = "def ext_pillar(minion_id, pillar): return {}"


class Site:
    def __init__(self, root):
        self.root = root
        self.extmods = root / "extmods"
        self.opts = salt.config.master_config(None)
        self.opts.update(
            cachedir=str(root / "cache"),
            pidfile=str(root / "pid"),
            sock_dir=str(root / "run"),
            pillar_roots={"base": [str(root / "pillar")]},
            pki_dir=str(root / "pki"),
            extension_modules=str(self.extmods),
            utils_dirs=[str(self.extmods / "utils")],
            file_roots={"base": [str(root / "base")]},
            enable_fqdns_grains=False,
            disable_grains=UNUSED_GRAINS,
        )
        (root / "pki/minions").mkdir(parents=True)
        (root / "cache").mkdir()
        (root / "run").mkdir()

    def restart(self):
        write(self.root / "pid", "")

    def pillar(self, text):
        write(self.root / "pki/minions/web", "")
        write(self.root / "pillar/top.sls", "base: {'*': [app]}")
        write(self.root / "pillar/app.sls", text)

    def stock_sync(self):
        """Do what ``salt-run saltutil.sync_all`` does."""
        opts = {**self.opts, "file_client": "local", "fileserver_list_cache_time": 0}
        for form in FORMS:
            salt.utils.extmods.sync(opts, form)

    def serve(self, path, text):
        return write(self.root / "base" / path, text)

    @contextlib.contextmanager
    def rollout(self, **arguments):
        """Bring the master up to date. Give the report, which gets the master's parts too."""
        report = Report()
        report.settings = parse(["*"], arguments)
        with contextlib.closing(Master(self.opts, FUNCTIONS, report)) as master:
            report.served = Served(self.opts, [], master.digest)
            master.sync()
            report.served.learn("base")
            yield report
            master.undo_dry_run()

    def sync(self, **arguments):
        with self.rollout(**arguments) as report:
            return report


def tree(folder):
    paths = [path for path in pathlib.Path(folder).glob("[!.]*/**/*.py")]
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"clean_dynamic_modules": False},
        {"extmod_whitelist": {"modules": ["new"]}},
        {"extmod_blacklist": {"utils": ["kit.a"], "modules": ["changed"]}},
    ],
)
def test_it_leaves_what_stock_does(site, tmp_path, config):
    site.opts.update(config, fileserver_list_cache_time=0)
    stock = {**site.opts, "extension_modules": str(tmp_path / "stock"), "file_client": "local"}
    old = [site.serve(f"_{name}", "") for name in ("modules/gone.py", "utils/old/deep/b.py")]
    site.serve("_modules/changed.py", "new = False")
    for _ in range(2):
        forms = ["modules", "utils"]
        names = [name for form in forms for name in salt.utils.extmods.sync(stock, form)[0]]
        assert sorted(site.sync().master["synced"]) == sorted(names)
        assert tree(site.extmods) == tree(tmp_path / "stock")
        for name in ("modules/new.py", "modules/changed.py", "modules/notes.txt", "utils/kit/a.py"):
            site.serve(f"_{name}", "new = True")
        while old:
            old.pop().unlink()
    assert site.sync().master == {"synced": [], "removed": []}


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        ("_pillar/vault.py", f"URL = BASE + '/v1'\n{EXT_PILLAR}", "vault.py raises NameError"),
        ("_pillar/vault.py", "def __virtual__(): return False, 'no token'", "'vault' .*no token"),
        ("_modules/lookup.py", "import jsno", "lookup.py used to load, but would fail to import"),
        ("_modules/windows.py", "def (", "windows.py has a syntax error"),
        ("_modules/new.py", "def __virtual__(): return typo", "new.py raises NameError"),
        ("_utils/broken.py", "def (", "broken.py has a syntax error"),
        ("_wrapper/broken.py", "def (", "broken.py has a syntax error"),
    ],
)
def test_a_bad_push_leaves_the_master_as_it_was(site, path, text, cause):
    site.opts["ext_pillar"] = [{"vault": {}}]
    site.serve("_pillar/vault.py", EXT_PILLAR)
    site.serve("_modules/lookup.py", "def __virtual__(): return 'kernel' in __grains__")
    site.serve("_modules/windows.py", "def __virtual__(): return False")
    site.sync()
    before = tree(site.extmods)
    site.serve("_modules/innocent.py", "")
    site.serve(path, text)
    with pytest.raises(CommandExecutionError, match=cause):
        site.sync()
    assert tree(site.extmods) == before


@pytest.mark.parametrize("text", ["import jsno", "def ("])
def test_the_verdict_is_the_same_whatever_has_come_first(site, text):
    site.serve("_modules/lookup.py", "import kit")
    site.serve("_utils/kit.py", "")
    site.sync()
    site.serve("_utils/kit.py", text)
    site.stock_sync()
    for test in (True, False, False):
        with pytest.raises(CommandExecutionError, match=r"_utils/kit\.py"):
            site.sync(test=test)
    site.serve("_utils/kit.py", "")
    assert site.sync().master["synced"] == ["utils.kit"]


def test_a_refusal_names_a_way_to_accept_the_push(site):
    site.opts["ext_pillar"] = [{"vault": {}}]
    site.serve("_pillar/vault.py", EXT_PILLAR)
    site.sync()
    site.serve("_pillar/vault.py", "typo")
    with pytest.raises(
        CommandExecutionError, match=r"'saltutil\.keep_last_good: False' in the master's"
    ):
        site.sync()
    site.opts["saltutil.keep_last_good"] = False
    assert site.sync().broken_on_master == ["pillar.vault"]
    del site.opts["saltutil.keep_last_good"]
    assert site.sync().master == {"synced": [], "removed": []}


def test_no_flipped_bit_in_the_record_raises_or_changes_what_it_says(site):
    site.serve("_modules/app.py", "V = 1")
    site.sync()
    (path,) = site.root.glob("cache/saltutil-wait-rollout-*.zip")
    opts = {**site.opts, "file_client": "local"}
    whole, index = path.read_bytes(), read_index(opts)
    assert "modules/app.py" in index["digests"]
    for bit in random.Random(0).sample(range(len(whole) * 8), min(len(whole) * 8, 1500)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        assert read_index(opts) in (index, {})


def test_without_its_record_the_master_says_so_and_goes_by_what_it_holds(site):
    site.serve("_modules/lookup.py", "")
    assert not site.sync().master_lacks_record
    site.serve("_modules/lookup.py", "typo")
    site.stock_sync()
    write(next(site.root.glob("cache/saltutil-wait-rollout-*.zip")), "damaged")
    assert site.sync().master_lacks_record
    assert not site.sync().master_lacks_record


def test_a_module_that_only_a_minion_can_load_is_left_out_unless_pillar_calls_it(site):
    site.pillar("key: {{ salt['lookup.key']() }}")
    for name in ("agent", "lookup"):
        site.serve(f"_modules/{name}.py", "def key(): return 1")
    site.sync()
    denied = "raise PermissionError(13, 'only for root')"
    site.serve("_modules/agent.py", denied)
    assert site.sync().left_out_on_master[0].startswith("_modules/agent.py raises PermissionError")
    site.stock_sync()
    assert site.sync().master == {"synced": [], "removed": ["modules.agent"]}
    site.serve("_modules/lookup.py", denied)
    with pytest.raises(
        CommandExecutionError, match=r"pillar calls .* _modules/lookup.py raises PermissionError"
    ):
        site.sync()
    assert tree(site.extmods) == {"modules/lookup.py": "def key(): return 1"}


def test_what_the_master_holds_broken_is_named_and_stops_nothing(site):
    site.opts["ext_pillar"] = [{"cmd_json": "true"}, {"vaullt": {}}]
    write(site.extmods / "pillar/by_hand.py", EXT_PILLAR)
    site.serve("_modules/relic.py", "print 'x'")
    assert site.sync().broken_on_master == ["modules.relic", "pillar.vaullt"]
    site.serve("_modules/good.py", "")
    assert site.sync().master["synced"] == ["modules.good"]
    site.serve("_utils/typo.py", "def (")
    with pytest.raises(CommandExecutionError, match=r"^_utils/typo.py has a syntax error"):
        site.sync()


def test_it_takes_a_tree_that_a_minion_takes(site):
    site.opts["file_ignore_glob"] = ["*/_modules/draft.py"]
    site.serve("_modules/draft.py", "def (")
    site.serve("_modules/pack/__init__.py", "")
    site.serve("_modules/pack/templates/conf.py", "{% if x %}")
    site.serve("_modules/windows.py", "import win32api")
    site.serve("_modules/web.py", "def __virtual__(): return __grains__['role'] == __pillar__['a']")
    site.serve("_modules/agent.py", "def __virtual__(): return __opts__['only_on_minions']")
    site.serve("_wrapper/ssh.py", "def __virtual__(): return __only_under_salt_ssh__")
    assert len(site.sync().master["synced"]) == 6


def test_a_missing_root_retires_nothing(site):
    site.serve("_modules/lookup.py", "")
    site.sync()
    (site.root / "base").rename(site.root / "away")
    with pytest.raises(CommandExecutionError, match="no files at all"):
        site.sync()
    assert list(tree(site.extmods)) == ["modules/lookup.py"]


def test_it_deletes_only_what_a_sync_has_seen_served(site):
    by_hand = write(site.extmods / "pillar/tower.py", EXT_PILLAR)
    site.serve("top.sls", "")
    retired = site.serve("_pillar/retired.py", EXT_PILLAR)
    site.sync()
    retired.unlink()
    assert site.sync(test=True).master["removed"] == ["pillar.retired"]
    assert site.sync().master["removed"] == ["pillar.retired"]
    assert list(tree(site.extmods)) == ["pillar/tower.py"]
    write(by_hand.with_name("retired.py"), "# by hand")
    assert site.sync().master["removed"] == []
    reverted = site.serve("_modules/reverted.py", "")
    site.stock_sync()
    reverted.unlink()
    assert site.sync().master["removed"] == ["modules.reverted"]


def test_it_installs_no_new_grain_and_keeps_up_those_that_it_holds(site):
    held = [site.serve(f"_grains/{name}.py", "") for name in ("kept", "retired", "pack/__init__")]
    site.stock_sync()
    site.serve("_grains/for_minions.py", "def role(): return {'role': 1 / 0}")
    site.serve("_grains/other_pack/__init__.py", "")
    site.serve("_grains/pack/part.py", "")
    site.serve("_grains/_shared.py", "")
    site.serve("_grains/kept.py", "def rack(): return {'rack': 'r1'}")
    held[1].unlink()
    assert site.sync().master == {
        "synced": ["grains._shared", "grains.kept", "grains.pack.part"],
        "removed": ["grains.retired"],
    }
    # An operator takes them off the master, and they stay off.
    shutil.rmtree(site.extmods / "grains")
    assert site.sync().master == {"synced": [], "removed": []}
    assert tree(site.extmods) == {}


def test_dry_runs_that_overlap_leave_the_master_as_it_was(site):
    site.serve("_modules/lookup.py", "def get(): return 1")
    retired = site.serve("_modules/retired.py", "")
    site.sync()
    before = tree(site.extmods)
    site.serve("_modules/lookup.py", "def get(): return 1 / 0")
    site.serve("_modules/new.py", "")
    retired.unlink()
    second = threading.Thread(target=site.sync, kwargs={"test": True})
    with site.rollout(test=True):
        assert sorted(tree(site.extmods)) == ["modules/lookup.py", "modules/new.py"]
        second.start()
        lock = (site.root / "run").stat().st_ino
        locks = pathlib.Path("/proc/locks")

        def is_waiting():
            return re.search(rf"-> FLOCK .*:{lock} ", locks.read_text())

        until(lambda: is_waiting() or not second.is_alive(), "the second dry run")
    second.join()
    assert tree(site.extmods) == before


def test_a_dry_run_does_not_undo_a_rollout_that_overtakes_it(site):
    site.serve("_modules/new.py", "")
    with site.rollout(test=True) as report:
        site.sync()
    assert list(tree(site.extmods)) == ["modules/new.py"]
    assert report.warnings[0].startswith("another sync changed the master's modules")


def test_base_may_be_one_of_the_environments_of_env(site):
    site.opts["file_roots"] = {"__env__": [str(site.root / "__env__")]}
    site.serve("_modules/lookup.py", "")
    assert site.sync().master["synced"] == ["modules.lookup"]


@pytest.mark.parametrize("bad", ["fresh", "G@role", "E@(", "G@a:b and", "( G@a:b", "L@a L@b"])
def test_expect_is_refused_as_a_minion_would_refuse_it(site, bad):
    with pytest.raises(SaltInvocationError, match="expect must"):
        site.sync(expect=bad)


def test_a_runner_without_its_modules_takes_those_of_its_own_environment(site, monkeypatch):
    place = site.extmods / "runners/_saltutil_rollout/master.py"
    monkeypatch.setattr(master_module, "__file__", str(place))
    site.opts["fileserver_list_cache_time"] = 0
    write(site.extmods / "modules/_saltutil_of_an_older_release.py", "")
    with pytest.raises(SaltRunnerError, match="needs the _modules folder"):
        site.sync()
    site.opts["file_roots"]["code"] = [str(site.root / "code")]
    for path in own_files():
        write(site.root / "code" / path.relative_to(REPO), path.read_text())
    with pytest.raises(SaltRunnerError, match="needs the _modules folder"):
        site.sync()
    write(site.root / "cache/files/code/_runners/saltutil_rollout.py", "as sync_runners leaves it")
    write(site.root / "code/_modules/_saltutil_pack/part.py", "")
    assert site.sync().served.has("code", "_modules/saltutil.py")
    assert (site.root / "cache/files/code/_modules/_saltutil_pack/part.py").exists()


def test_a_digest_saves_the_hash_requests_of_all_but_the_changed_files_part(site):
    for number in range(40):
        site.serve(f"_modules/m{number}.py", "")
    site.serve("_runners/not_for_minions.py", "")

    def minion(known_digests):
        cache = {"cachedir": str(site.root / "minion"), "fileserver_list_cache_time": 0}
        source = FileServer({**site.opts, **cache, "file_client": "local"})
        source.known_digests = known_digests
        with mock.patch.object(
            source.client.channel, "send", wraps=source.client.channel.send
        ) as send:
            digest = source.digest("base")
        asked = {call.args[0]["path"] for call in send.mock_calls if "path" in call.args[0]}
        return digest, len(asked)

    served = site.sync().served
    old = served.digests_for_a_job()
    assert minion(old) == (old["base"], 40)
    assert minion(old) == (old["base"], 0)
    assert minion({"base": "damaged"}) == (old["base"], 40)

    site.serve("_modules/m1.py", "new = True")
    served = site.sync().served
    assert not served.agrees("base", old["base"])
    digest, asked = minion(served.digests_for_a_job())
    assert served.agrees("base", digest)
    assert 1 <= asked <= 6


def test_the_runners_own_files_are_not_renewed_like_a_users_helpers(site):
    """Each of the master's trials would parse and import all of them again."""
    for path in runner_files():
        write(site.extmods / "runners" / path.relative_to(REPO / "_runners"), path.read_text())
    write(site.extmods / "utils/helper.py", "")
    runner = runpy.run_path(str(site.extmods / "runners/saltutil_rollout.py"))
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", sys.path.copy()):
        sys.path.append(str(site.extmods / "utils"))
        ours = runner["_import"]("then")
        theirs = importlib.import_module("helper")
        write(site.extmods / "utils/helper.py", "NEW = 1")
        write(site.extmods / "runners/_saltutil_rollout/then.py", "NEW = 1")
        renew_imports(site.opts)
        assert sys.modules[theirs.__name__] is not theirs
        assert sys.modules[ours.__name__] is ours
        assert runner["_import"]("then").NEW == 1  # The runner itself sees to that.
