"""``install`` and ``uninstall``. Each looks at everything before it changes anything.

Our files are in two places on a master. Minions get them from the roots of ``base``, which are
changed as whoever runs the command. The master loads its own copies from ``extension_modules``,
which is changed as the master's user.
"""

from __future__ import annotations

import os
import pathlib
from collections.abc import Iterable, Sequence

import salt.syspaths
from salt.exceptions import SaltException

from . import _disk as disk
from ._files import KINDS, MAIN_FILES, Folder, content_of, is_our_main_file, shipped
from ._master import LocalMaster

_SYNC = "salt '*' saltutil.sync_all"


class Refusal(SaltException):  # type: ignore[misc]
    def __str__(self) -> str:
        return f"{super().__str__()}. Nothing was changed"


def install(config_dir: str | None) -> None:
    master = LocalMaster(config_dir)
    _refuse_relative_roots(master)
    backends = {name: master.main_files_of(name) for name in master.other_backends}
    served = _folders_to_serve_from(master, _those_with_a_copy(backends))
    # Not the states, unless they are there. They would tell the first rollout that the master has
    # synced before, and that every old broken module in base is a new push.
    synced = [each for each in master.synced_folders() if each.kind != "states" or each.ours()]

    _refuse_namesakes([*_folders_in(master.base_roots()), *master.synced_folders()], backends)
    _refuse_unreadable(master, served)
    to_serve, retired = _changes(master, served)
    to_sync, retired_copies = _changes(master, synced)
    _refuse_changes_to_a_source(served, [*to_serve, *retired])
    _refuse_unwritable(master, [*to_serve, *retired], [*to_sync, *retired_copies])

    disk.write(to_serve)
    if retired:
        # A sync fails on a file that is listed and gone, and misses one that is not listed yet.
        master.clear_file_lists()
        disk.remove(retired)
    master.clear_file_lists()
    disk.remove_foreign_bytecode(master.extension_modules)
    master.as_user(disk.write, to_sync)
    master.as_user(disk.remove, retired_copies)
    if not (to_serve or retired or to_sync or retired_copies):
        print("The files were up to date.")
    print("Cleared the file list cache.")

    if served:
        _confirm_that_it_serves(master)
    _say_what_install_has_left(master, bool(served), backends)
    is_new = any(path.name == MAIN_FILES["fileserver"] for path in to_sync)
    if is_new and not master.finds_new_file_servers():
        print("Left to do: restart salt-master. Until then, a waiting sync may miss a new file.")
    print(f"To deliver it to the minions, run: {_SYNC}")


def uninstall(config_dir: str | None) -> None:
    master = LocalMaster(config_dir)
    _refuse_relative_roots(master)
    elsewhere = {name: master.environments_with_a_copy(name) for name in master.other_backends}
    in_base = _folders_in(master.base_roots())
    sources = [folder for folder in in_base if folder.is_a_source()]
    own = [*master.synced_folders(), *master.cached_folders()]
    # Each main file goes before its helpers, so a sync in between leaves a stock minion.
    served = [path for folder in in_base if folder not in sources for path in folder.ours()]
    copies = [path for folder in own if not folder.is_a_source() for path in folder.ours()]
    _refuse_unwritable(master, served, copies)

    disk.remove(served)
    master.clear_file_lists()
    disk.remove_foreign_bytecode(master.extension_modules)
    master.as_user(disk.remove, copies)
    if not (served or copies):
        print("There was no file to remove.")
    print("Cleared the file list cache.")

    for folder in (*in_base, *master.synced_folders()):
        for path in folder.namesakes():
            print(f"Kept {path}, which is not a file of saltutil-wait.")
    for folder in sources:
        print(f"Left to do: stop serving {folder.path}, which is saltutil-wait's own source.")
    for folder in _folders_in(master.other_roots()):
        if folder.ours():
            print(f"Left to do: another environment has a copy in {folder.path}.")
    for backend, saltenvs in elsewhere.items():
        if saltenvs:
            print(
                f"Left to do: take saltutil-wait out of {backend}, which still serves it in "
                f"saltenv {', '.join(saltenvs)}. Minions keep it until then. To hide an old tag or "
                "branch, use gitfs_saltenv_blacklist."
            )
    # A guarded minion would refuse a plain sync if anything else in base is broken.
    print(f"To take it off the minions, run: {_SYNC} wait=False")
    print("A minion that rejects wait=False has stock Salt's saltutil already.")


def _folders_in(roots: Iterable[pathlib.Path]) -> list[Folder]:
    return [Folder(kind, root / f"_{kind}") for root in roots for kind in KINDS]


def _those_with_a_copy(backends: dict[str, dict[str, bytes]]) -> list[str]:
    return [
        name
        for name, main_files in backends.items()
        if is_our_main_file("modules", main_files.get("modules", b""))
    ]


def _folders_to_serve_from(
    master: LocalMaster, backends_with_a_copy: Sequence[str]
) -> list[Folder]:
    """Choose the folders in the roots of base that are to hold this release."""
    roots = master.base_roots()
    # Every copy is upgraded. An old one would hide ours, or add its retired helpers.
    copies = [folder for folder in _folders_in(roots) if folder.ours()]
    if copies:
        home = copies[0].path.parent
        return list(dict.fromkeys([*_folders_in([home]), *copies]))
    if backends_with_a_copy:
        return []  # A new copy would hide that one, and every upgrade that is pushed to it.
    return _folders_in(_own_root(master))


def _own_root(master: LocalMaster) -> list[pathlib.Path]:
    """Choose the site's own root of base, or none if another backend has the site's files."""
    named = [root for root in master.named_base_roots() if not _is_for_formulas(root)]
    present = [root for root in named if root.is_dir()]
    if with_top_file := [root for root in present if (root / master.top_file).is_file()]:
        return with_top_file[:1]
    # Salt has default roots even on a master that keeps everything in git.
    candidates = present if master.other_backends else named
    if len(candidates) > 1:
        raise Refusal(
            f"cannot tell which root of base is your own: {', '.join(map(str, candidates))}. Put "
            f"{master.top_file} into that one, even if it is empty"
        )
    if not candidates and not master.other_backends:
        raise Refusal(
            "the master's file_roots names no folder for base. A glob or a formula does not count"
        )
    return candidates


def _is_for_formulas(root: pathlib.Path) -> bool:
    """Know a formula's checkout, and the second of Salt's default roots, which spm fills."""
    return (root / "FORMULA").exists() or root == pathlib.Path(salt.syspaths.SPM_FORMULA_PATH)


def _changes(
    master: LocalMaster, folders: Iterable[Folder]
) -> tuple[dict[pathlib.Path, bytes], list[pathlib.Path]]:
    """Return the files to write, and the retired ones to remove."""
    writes = {}
    retired = []
    for folder in folders:
        ours = folder.ours()
        unreadable = master.as_user(disk.inaccessible, ours, os.R_OK)
        wanted = folder.wanted()
        for path, content in wanted.items():
            if content_of(path) != content or path in unreadable:
                writes[path] = content
        retired += [path for path in ours if path not in wanted]
    return writes, retired


def _refuse_relative_roots(master: LocalMaster) -> None:
    for root in master.base_roots():
        if not root.is_absolute():
            raise Refusal(
                f"'{root}' is a relative path, so it depends on where the master was started. "
                "Make it absolute in file_roots"
            )


def _refuse_namesakes(folders: Iterable[Folder], backends: dict[str, dict[str, bytes]]) -> None:
    names = [str(path) for folder in folders for path in folder.namesakes()]
    for backend, main_files in backends.items():
        for kind, content in main_files.items():
            if not is_our_main_file(kind, content):
                names.append(f"salt://_{kind}/{MAIN_FILES[kind]} in {backend}")
    if names:
        raise Refusal(
            f"not a file of saltutil-wait, but with the name of one: {', '.join(names)}. Rename "
            "it or move it away, and install again"
        )


def _refuse_unreadable(master: LocalMaster, folders: Iterable[Folder]) -> None:
    paths = [path.parent for folder in folders for path in folder.wanted()]
    if denied := master.as_user(disk.inaccessible, paths, os.R_OK | os.X_OK):
        raise Refusal(f"the master's user '{master.user}' cannot read {denied[0]}")


def _refuse_changes_to_a_source(folders: Iterable[Folder], paths: Sequence[pathlib.Path]) -> None:
    for folder in folders:
        if folder.is_a_source() and any(path.is_relative_to(folder.path) for path in paths):
            raise Refusal(
                f"{folder.path} is part of a clone or a pip install of saltutil-wait, and base is "
                "served from it. Upgrade that one and make it readable, or stop serving it"
            )


def _refuse_unwritable(
    master: LocalMaster, served: Iterable[pathlib.Path], copies: Iterable[pathlib.Path]
) -> None:
    mode = os.W_OK | os.X_OK
    if denied := disk.inaccessible([path.parent for path in served], mode):
        raise Refusal(f"you cannot write to {denied[0]}")
    if denied := master.as_user(disk.inaccessible, [path.parent for path in copies], mode):
        raise Refusal(f"the master's user '{master.user}' cannot write to {denied[0]}")


def _confirm_that_it_serves(master: LocalMaster) -> None:
    paths = [f"_{kind}/{name}" for kind in KINDS for name in shipped(kind)]
    if missing := master.not_served(paths):
        raise SaltException(
            f"the files are in place, but the master does not serve {missing[0]} "
            f"({len(missing)} in all). Check file_ignore_glob, file_ignore_regex, "
            "fileserver_followsymlinks and fileserver_ignoresymlinks"
        )


def _say_what_install_has_left(
    master: LocalMaster, in_roots: bool, backends: dict[str, dict[str, bytes]]
) -> None:
    with_a_copy = _those_with_a_copy(backends)
    if not in_roots and not with_a_copy:
        print(
            "Left to do: serve _modules, _states, _runners and _fileserver of this release in "
            f"base, through {' or '.join(backends)}; see docs/install.rst. Then run: "
            "salt-run fileserver.update"
        )
    elif not in_roots and not any("fileserver" in backends[name] for name in with_a_copy):
        print(
            f"Left to do: serve _fileserver through {with_a_copy[0]} too, as in "
            "examples/master.d/gitfs.conf, or 'salt-run saltutil.sync_all' takes it off the master."
        )
    main_files = {kind: shipped(kind)[MAIN_FILES[kind]] for kind in KINDS}
    for backend in with_a_copy:
        if backends[backend].items() <= main_files.items():
            print(f"Left {backend} as it is, which serves saltutil-wait already.")
        else:
            print(
                f"Left to do: {backend} serves another release. Push this one there, and run: "
                "salt-run fileserver.update"
            )
    for folder in _folders_in(master.other_roots()):
        wanted = folder.wanted()
        if any(content_of(path) != wanted.get(path) for path in folder.ours()):
            print(f"Left to do: another environment has another release in {folder.path}.")
