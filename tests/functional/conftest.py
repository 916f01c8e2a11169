"""Salt's real loader, masterless and without a daemon."""

import copy
import shutil

import pytest
import salt.config
import salt.loader

from tests.lab import REPO


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Return a function that builds a loader, with the override in it unless *stock*."""
    root = tmp_path_factory.mktemp("m")
    (root / "minion").write_text(f"{{id: unit, root_dir: {root}, master: 127.0.0.1, sock_dir: s}}")
    defaults = salt.config.minion_config(str(root / "minion"))
    defaults.update(
        file_client="local",
        file_roots={"base": [str(root / "states")]},
        pillar_roots={"base": [str(root / "pillar")]},
        fileserver_list_cache_time=0,
        enable_fqdns_grains=False,
        grains={"os": "Linux", "kernel": "Linux"},
        pillar={},
    )

    def load(stock=False, **changes):
        opts = {**copy.deepcopy(defaults), "module_dirs": [] if stock else [str(REPO)], **changes}
        return salt.loader.minion_mods(opts, utils=salt.loader.utils(opts))

    return load


@pytest.fixture
def code(tmp_path):
    """A copy of the override that a test may damage."""
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(REPO / "_modules", tmp_path / "code" / "_modules", ignore=ignore)
