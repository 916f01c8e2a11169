"""Drop the master's cached file list when it may lack a module, for saltutil-wait's waiting syncs.

The master caches the list of each environment, for 20 s by default, and no minion can clear it. So
a sync would miss a module that has just been added.

This is no backend: it serves no file, and is not named in ``fileserver_backend``. It adds the name
``roots.fresh`` or ``gitfs.fresh``, which a minion puts before the real backends in its request for
a list.

A request cannot force a new list. The list is dropped only if the module folders or the git refs
have changed since it was last dropped, so each change costs one rebuild however many minions ask.

Each pillar compile loads this file, so it is written for Python 3.6, on which SUSE ships Salt.
"""

import contextlib
import hashlib
import logging
import os
import pathlib
import traceback
from typing import TYPE_CHECKING, Any, Iterable, Iterator, List, Mapping

import salt.utils.files

if TYPE_CHECKING:
    from salt.loader.context import NamedLoaderContext

    __opts__: Mapping[str, Any]
    __utils__: NamedLoaderContext

log = logging.getLogger(__name__)

# Salt's loader refuses a name that does not start with that of a configured backend.
__virtualname__ = "roots"
__virtual_aliases__ = ("gitfs",)
__func_alias__ = {"envs": "fresh.envs", "file_list": "fresh.file_list"}

# Tells the minion that the list is fresh. It passes the request's prefix, and no file has its name.
_FRESH = "_/"
# Those that can be made fresh. minionfs caches no list.
_BACKENDS = ("roots", "gitfs", "minionfs")
_MODULE_FOLDERS = """
    _beacons _clouds _engines _executors _grains _log_handlers _matchers _modules _output _pillar
    _proxy _renderers _resources _returners _sdb _serializers _states _thorium _tops _utils _wrapper
"""


def __virtual__() -> str:
    _join_a_running_worker()
    return __virtualname__


def _join_a_running_worker() -> None:
    """Make the worker that is compiling a pillar find this file, if it has come since the start.

    After its first compile, a worker's file server looks for no more modules. But each compile has
    a file server of its own, which loads this file if ``roots`` is among the backends.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "salt.master":
            server = getattr(frame.f_locals.get("self"), "fs_", None)
            if server and pathlib.Path(__file__).stem not in server.servers.file_mapping:
                server.servers._refresh_file_mapping()
                server.servers.loaded = False


def envs() -> List[str]:
    """Serve no environment. Salt passes over a name that lacks this function."""
    return []


def file_list(load: Mapping[str, Any]) -> List[str]:
    """See to it that the backends, which Salt asks next, list every module that they have now."""
    saltenv = load["saltenv"]
    try:
        states = {"roots": _state_of_roots(saltenv), "gitfs": _state_of_gitfs(saltenv)}
        for backend, state in states.items():
            if state:
                _renew(backend, saltenv, hashlib.sha256(ascii(state).encode()).hexdigest())
    except Exception:  # Raising would fail the request, which the cached list can still answer.
        log.exception("saltutil-wait could not renew the file list of saltenv %r", saltenv)
        return []
    is_fresh = any(states.values()) and set(__opts__["fileserver_backend"]) <= set(_BACKENDS)
    return [_FRESH] if is_fresh else []


def _state_of_roots(saltenv: str) -> List[object]:
    """Describe an environment's module folders, and not the rest of its tree. Empty if unknown."""
    if "roots" not in __opts__["fileserver_backend"]:
        return []
    file_roots = __opts__["file_roots"]
    roots = file_roots.get(saltenv, [])
    if saltenv not in file_roots and ".." not in saltenv:
        roots = [root.replace("__env__", saltenv) for root in file_roots.get("__env__", [])]
    state: List[object] = []
    for root in filter(os.path.isdir, roots):
        state.append(_version(root))
        state += _contents(os.path.join(root, folder) for folder in _MODULE_FOLDERS.split())
    return state


def _state_of_gitfs(saltenv: str) -> List[object]:
    """Describe the refs of each remote, which a fetch replaces. Empty if *saltenv* is unknown."""
    if "gitfs" not in __opts__["fileserver_backend"]:
        return []
    gitfs = _function("gitfs.envs").__globals__["_gitfs"]()
    # With gitfs_fallback, any name is served. One that has no list yet has no old one.
    by_fallback = any(remote.fallback for remote in gitfs.remotes)
    if saltenv not in gitfs.envs() and not (by_fallback and _list_path("gitfs", saltenv).exists()):
        return []
    clones = [remote.gitdir for remote in gitfs.remotes]
    return [*_contents(f"{clone}/{name}" for clone in clones for name in ("refs", "reftable"))]


def _contents(folders: Iterable[str]) -> Iterator[object]:
    for folder in folders:
        for path, _, names in os.walk(folder, followlinks=__opts__["fileserver_followsymlinks"]):
            # The names show a change within one tick of the clock. The version shows a file that
            # has gone and come back, which a list from in between lacks.
            yield path, sorted(names), _version(path)


def _version(folder: str) -> object:
    try:
        status = os.stat(folder)
    except FileNotFoundError:  # A deploy has just removed it.
        return None
    return status.st_ino, status.st_ctime_ns


def _renew(backend: str, saltenv: str, state: str) -> None:
    """Have a backend list its files anew, unless it has done so since they got into *state*."""
    cached = _list_path(backend, saltenv)
    folder, name = cached.parent, cached.stem
    folder.mkdir(parents=True, exist_ok=True)
    list_files = _function(f"{backend}.file_list")
    # The other workers wait at this lock, and then find the work done.
    with salt.utils.files.flopen(str(folder / f".{name}.saltutil-wait"), "a+") as note:
        note.seek(0)
        if note.read() == state:
            return
        # A rebuild that is in flight may have passed the folder before the file came, and would
        # save its list after ours. Salt's function waits for it.
        if (folder / f".{name}.w").exists():
            list_files({"saltenv": saltenv})
        with contextlib.suppress(FileNotFoundError):
            cached.unlink()
        list_files({"saltenv": saltenv})
        note.truncate(0)
        note.write(state)
        note.flush()


def _list_path(backend: str, saltenv: str) -> pathlib.Path:
    name = salt.utils.files.safe_filename_leaf(saltenv)
    if backend == "gitfs":
        name = saltenv.replace(os.sep, "_|-")
    return pathlib.Path(__opts__["cachedir"], "file_lists", backend, f"{name}.p")


def _function(name: str) -> Any:
    """Look a backend's function up in the loader that has called us. No dunder offers them."""
    return __utils__.loader()[name]
