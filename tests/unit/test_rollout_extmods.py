"""The sync of the master's own modules, against Salt's on the same tree."""

import pathlib

import pytest
import salt.config
import salt.fileserver
import salt.utils.extmods
from salt.exceptions import SaltRunnerError

from _runners import _rollout_extmods as extmods
from tests.lab.daemons import write

FORMS = ["modules", "utils"]


@pytest.fixture
def opts(tmp_path):
    opts = salt.config.master_config(None)
    opts.update(cachedir=str(tmp_path / "cache"), extension_modules=str(tmp_path / "ours"))
    opts.update(file_roots={"base": [str(tmp_path / "tree")]}, file_client="local")
    for name in ("modules/new.py", "modules/changed.py", "modules/notes.txt", "utils/kit/a.py"):
        write(tmp_path / f"tree/_{name}", "new = True")
    for side in ("ours", "stock"):
        for name in ("modules/changed.py", "modules/gone.py", "utils/old/deep/b.py"):
            write(tmp_path / side / name, "new = False")
    return opts


def tree(folder):
    paths = pathlib.Path(folder).rglob("*")
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in paths}


def sync(opts):
    return extmods.sync(opts, salt.fileserver.Fileserver(opts), FORMS)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"clean_dynamic_modules": False},
        {"extmod_whitelist": {"modules": ["new"]}},
        {"extmod_blacklist": {"utils": ["kit.a"], "modules": ["changed"]}},
    ],
)
def test_it_leaves_what_stock_does(opts, tmp_path, config):
    opts.update(config)
    stock = {**opts, "extension_modules": str(tmp_path / "stock")}
    names = [name for form in FORMS for name in salt.utils.extmods.sync(stock, form)[0]]
    assert sorted(sync(opts).synced) == sorted(names)
    assert tree(tmp_path / "ours") == tree(tmp_path / "stock")
    assert sync(opts) == ([], [], [])


def test_a_syntax_error_leaves_the_master_as_it_was(opts, tmp_path):
    write(tmp_path / "tree/_utils/broken.py", "def (")
    before = tree(tmp_path / "ours")
    with pytest.raises(SaltRunnerError, match=r"_utils/broken\.py has a syntax error"):
        sync(opts)
    assert tree(tmp_path / "ours") == before


def test_it_names_the_changed_helpers_that_a_worker_may_have_imported(opts, tmp_path):
    for name in ("plain", "kit/a", "through_salt"):
        write(tmp_path / f"ours/utils/{name}.py", "new = False")
        write(tmp_path / f"tree/_utils/{name}.py", "new = True")
    write(tmp_path / "tree/_utils/added.py", "new = True")
    user = "import added, plain\nfrom kit import a\n__utils__['through_salt.f']()"
    write(tmp_path / "tree/_modules/user.py", user)
    assert sorted(sync(opts).imported) == ["utils.kit.a", "utils.plain"]
