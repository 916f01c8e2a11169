"""The master on this machine: its folders, its user, and what its file server gives out."""

from __future__ import annotations

import concurrent.futures
import glob
import importlib
import logging
import multiprocessing
import os
import pathlib
import pwd
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import salt.config
import salt.fileclient
import salt.fileserver
import salt.syspaths
import salt.utils.verify
import salt.version
from salt.exceptions import SaltException

from ._files import KINDS, MAIN_FILES, Folder, package

# Imported now, because the master's user may not be able to read a clone in root's home.
_SERVED = importlib.import_module(f"{package('runners')}._saltutil_rollout.served")

T = TypeVar("T")


class LocalMaster:
    def __init__(self, config_dir: str | None) -> None:
        default = os.environ.get("SALT_CONFIG_DIR") or salt.syspaths.CONFIG_DIR
        folder = pathlib.Path(config_dir or default).absolute()
        config = folder / "master"
        # Salt takes a missing or unreadable file for an empty one, and would give us its defaults.
        if config.exists():
            config.open().close()
        elif not (folder / "master.d").is_dir():
            raise SaltException(f"{config} does not exist. Run this on the master, or pass -c")
        self._opts: dict[str, Any] = salt.config.master_config(
            str(config), exit_on_config_errors=True
        )
        self._config = str(config)
        self.top_file: str = self._opts["state_top"].removeprefix("salt://")
        self.extension_modules = pathlib.Path(self._opts["extension_modules"])
        self.user: str = self._opts["user"]
        self._has_roots = "roots" in self._opts["fileserver_backend"]
        self.other_backends: list[str] = [
            name for name in self._opts["fileserver_backend"] if name != "roots"
        ]

    def finds_new_file_servers(self) -> bool:
        """Tell whether a running master comes across a new file server module by itself.

        It does as each pillar compile sets up a ``roots`` backend, which Salt does since 3006.8.
        """
        return self._has_roots and salt.version.__saltstack_version__.info[:2] >= (3006, 8)

    def base_roots(self) -> list[pathlib.Path]:
        """List the folders that ``base`` is served from, in the file server's order."""
        return _of_base(self._file_roots())

    def named_base_roots(self) -> list[pathlib.Path]:
        """Leave out those that only a glob has found, such as the checkouts of formulas."""
        # Salt expands the globs as it reads its configuration, so read that as it was written.
        default = salt.config.DEFAULT_MASTER_OPTS["conf_file"]
        written = salt.config.load_config(self._config, "SALT_MASTER_CONFIG", default)
        for include in (self._opts["default_include"], written.get("include", [])):
            written.update(salt.config.include_config(include, self._config, verbose=False))
        named = _of_base(written.get("file_roots") or self._file_roots())
        return [root for root in self.base_roots() if root in named]

    def other_roots(self) -> list[pathlib.Path]:
        """List the folders that only other environments are served from."""
        roots = [root for each in self._file_roots().values() for root in each]
        patterns = [glob.escape(root).replace("__env__", "*") for root in roots]
        found = {pathlib.Path(path) for pattern in patterns for path in glob.glob(pattern)}
        return sorted(found.difference(self.base_roots()))

    def synced_folders(self) -> list[Folder]:
        """List the folders that the master loads its own modules from."""
        return [Folder(kind, self.extension_modules / kind) for kind in KINDS]

    def cached_folders(self) -> list[Folder]:
        """List the folders in which the master's own syncs have left their downloads."""
        cache = pathlib.Path(self._opts["cachedir"], "files")
        return [Folder(kind, path) for kind in KINDS for path in sorted(cache.glob(f"*/_{kind}"))]

    def main_files_of(self, backend: str) -> dict[str, bytes]:
        """Give, by kind, the files with the names of our main files that *backend* has in base."""
        return self.as_user(_main_files, {**self._opts, "fileserver_backend": [backend]})

    def environments_with_a_copy(self, backend: str) -> list[str]:
        """Name the environments in which *backend* has a main file that minions would keep."""
        opts = {**self._opts, "fileserver_backend": [backend]}
        return self.as_user(_environments_with_a_copy, opts)

    def not_served(self, paths: Collection[str]) -> list[str]:
        """Name those of *paths* in ``file_roots`` that a minion would not get from base."""
        return self.as_user(_not_served, {**self._opts, "fileserver_backend": ["roots"]}, paths)

    def clear_file_lists(self) -> None:
        self.as_user(_clear_file_lists, self._opts)

    def as_user(self, function: Callable[..., T], *arguments: object) -> T:
        """Call *function* as the master's user, in a child process.

        Salt's file server writes to the master's cache even to answer a question. A file that
        root has left there is one that the master can no longer replace. That user may be unable
        to read this clone, so *function* must need none of its files.
        """
        fork = multiprocessing.get_context("fork")
        with concurrent.futures.ProcessPoolExecutor(1, fork) as child:
            return child.submit(_call_as, self.user, function, *arguments).result()

    def _file_roots(self) -> dict[str, list[str]]:
        return self._opts["file_roots"] if self._has_roots else {}


def _of_base(file_roots: dict[str, Any]) -> list[pathlib.Path]:
    roots = file_roots.get("base", file_roots.get("__env__")) or []
    if isinstance(roots, str):
        roots = [roots]
    return [pathlib.Path(str(root).replace("__env__", "base")) for root in roots]


# All that follows runs in a child process.


def _call_as(user: str, function: Callable[..., T], *arguments: object) -> T:
    try:
        pwd.getpwnam(user)
    except KeyError:
        raise SaltException(f"the master's user '{user}' does not exist") from None
    if not salt.utils.verify.check_user(user):
        raise SaltException(f"run this as root, or as the master's user '{user}'")
    os.chdir("/")  # Git does not start in a folder that its user cannot reach.
    # Salt says what is wrong with a backend only in its log, which would end with this process.
    errors = logging.StreamHandler()
    errors.setLevel(logging.ERROR)
    logging.root.addHandler(errors)
    return function(*arguments)


def _main_files(opts: dict[str, Any]) -> dict[str, bytes]:
    # With the last of these, Salt's file client does not fetch. A git server may hang.
    local_opts = {**opts, "file_client": "local", "__fs_update": True}
    found = {}
    with salt.fileclient.get_file_client(local_opts) as client:
        for kind, name in MAIN_FILES.items():
            if cached := client.cache_file(f"salt://_{kind}/{name}", "base"):
                found[kind] = pathlib.Path(cached).read_bytes()
    return found


def _environments_with_a_copy(opts: dict[str, Any]) -> list[str]:
    server = salt.fileserver.Fileserver(opts)
    paths = [f"_{kind}/{MAIN_FILES[kind]}" for kind in ("modules", "states")]
    return [
        saltenv
        for saltenv in sorted(server.envs())
        if any(server.find_file(path, saltenv)["path"] for path in paths)
    ]


def _not_served(opts: dict[str, Any], paths: Collection[str]) -> list[str]:
    server = salt.fileserver.Fileserver({**opts, "fileserver_list_cache_time": 0})
    listed = set(server.file_list({"saltenv": "base"}))
    _clear_file_lists(opts)  # Salt has saved that list, which would hide the operator's next file.
    # Salt applies its options in one way as it lists a file, and in another as it serves it.
    found = {path for path in paths if server.find_file(path, "base")["path"]}
    return [path for path in paths if path not in listed or path not in found]


def _clear_file_lists(opts: dict[str, Any]) -> None:
    _SERVED.clear_file_lists(opts, salt.fileserver.Fileserver(opts))
