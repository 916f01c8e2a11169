"""Spare Salt some work whose result cannot change while a test runs. It is half of the time."""

import functools
import gc
import os
import types

import salt.loader.lazy
import salt.utils.entrypoints
from cryptography.hazmat.primitives import serialization

_INSTALLED = os.path.dirname(salt.__file__) + os.sep


def spare_needless_work():
    _skip_salts_bytecode()
    _reuse_file_mappings()

    # Salt reads every installed package's entry points again after half a second.
    entrypoints = salt.utils.entrypoints
    entrypoints.iter_entry_points = functools.cache(entrypoints.iter_entry_points)

    # 3008 loads its private key for each request, and every load tests the key's primes again.
    serialization.load_pem_private_key = functools.partial(
        serialization.load_pem_private_key, unsafe_skip_rsa_key_validation=True
    )

    # By default Python looks for garbage so often that a forked job copies most of its daemon.
    gc.set_threshold(50_000)


def _skip_salts_bytecode():
    """Each loader goes through the bytecode of Salt's own modules, which all have their source."""
    listdir = os.listdir

    def listdir_without_salts_bytecode(path="."):
        if str(path).startswith(_INSTALLED) and str(path).endswith("__pycache__"):
            return []
        return listdir(path)

    os.listdir = listdir_without_salts_bytecode


def _reuse_file_mappings():
    """Each loader sorts through Salt's hundreds of own files, twice, and always to one result.

    All other folders are still read every time, so a loader sees what it would have seen.
    """
    refresh = salt.loader.lazy.LazyLoader._refresh_file_mapping
    known = {}

    def mapping_of(loader, folders):
        stand_in = types.SimpleNamespace(**{**vars(loader), "module_dirs": folders})
        refresh(stand_in)
        return stand_in.file_mapping

    def refresh_the_others(loader):
        salts = [folder for folder in loader.module_dirs if str(folder).startswith(_INSTALLED)]
        others = [folder for folder in loader.module_dirs if folder not in salts]
        key = (*salts, frozenset(loader.disabled), tuple(loader.static_modules))
        if key not in known:
            known[key] = mapping_of(loader, salts)
        mapping = mapping_of(loader, others)
        # Source in an earlier folder hides Salt's own module. Any other contest is Salt's to judge.
        contested = mapping.keys() & known[key].keys()
        suffixes = {side[name][1] for side in (mapping, known[key]) for name in contested}
        if suffixes <= {".py"} and list(loader.module_dirs) == others + salts:
            loader.file_mapping = mapping | known[key] | mapping
        else:
            refresh(loader)

    salt.loader.lazy.LazyLoader._refresh_file_mapping = refresh_the_others
