"""Find the minions' own sync on the master, so that the master judges a push by the same code.

It belongs to the execution modules, which reach the master apart from the runner, or not at all.
"""

from __future__ import annotations

import importlib
import importlib.util
import logging
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import salt.fileclient
from salt.exceptions import SaltRunnerError

log = logging.getLogger(__name__)

# The one file of the execution modules that the runner uses.
_ENGINE = "_saltutil_sync_master"
_INTERFACE = 3


def import_engine(opts: dict[str, Any]) -> Any:
    """Import ``_saltutil_sync_master.py``, in the way that ``saltutil.py`` imports any helper."""
    for folder in _engine_folders(opts):
        spec = importlib.util.spec_from_file_location("saltutil", f"{folder}/saltutil.py")
        assert spec is not None and spec.loader is not None
        saltutil = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(saltutil)
            engine = saltutil._helper("sync_master")
        except Exception as exc:
            # It is missing, broken or the site's own, or a whitelist has left helpers out.
            log.info("Passing over the saltutil-wait in %s: %r", folder, exc)
            continue
        if engine.INTERFACE >= _INTERFACE:
            return engine
    raise SaltRunnerError(
        "saltutil.rollout needs the _modules folder of its own release or a later one. Run "
        "'python -m saltutil_wait install' on the master, and do what it says is left"
    )


def _engine_folders(opts: dict[str, Any]) -> Iterator[str]:
    """Yield the folders that may hold it. The served one comes late: nobody has tried that yet."""
    parent = os.path.dirname(os.path.dirname(__file__))
    yield os.path.join(parent, "modules")  # Beside a runner that was synced, or installed by pip.
    yield os.path.join(parent, "_modules")  # In a clone of the repository.
    with salt.fileclient.get_file_client(opts) as client:
        for saltenv in _trusted_environments(opts):
            if cached := client.cache_file(f"salt://_modules/{_ENGINE}.py", saltenv):
                client.cache_dir("salt://_modules", saltenv, include_pat="*/*saltutil*.py")
                yield os.path.dirname(cached)
    # The installer's copy of the runner hides the one that pip has put beside these modules.
    if package := importlib.util.find_spec("saltutil_wait"):
        for folder in package.submodule_search_locations or ():
            yield os.path.join(folder, "modules")


def _trusted_environments(opts: dict[str, Any]) -> list[str]:
    """Name base, and each environment that this master has synced the runner from.

    The master must run no code from any other: that may be a branch that anybody can push.
    """
    cache = pathlib.Path(opts["cachedir"], "files")
    copies = sorted(cache.glob("*/_runners/saltutil_rollout.py"))
    return ["base", *(path.parent.parent.name for path in copies)]
