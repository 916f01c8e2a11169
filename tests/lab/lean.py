"""Spare Salt some work whose result cannot change while a test runs. It is half of the time."""

import copy
import functools
import gc
import os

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
    """Each loader sorts through Salt's hundreds of files, twice, mostly to a known result.

    All other folders are still listed every time, so a loader sees what it would have seen.
    """
    refresh = salt.loader.lazy.LazyLoader._refresh_file_mapping
    known = {}

    def refresh_unless_known(loader):
        inputs = _inputs_of_file_mapping(loader)
        if inputs in known:
            vars(loader).update({name: copy.copy(each) for name, each in known[inputs].items()})
            return
        refresh(loader)
        # If a sync came between, the mapping may be of other files than these.
        if _inputs_of_file_mapping(loader) == inputs:
            results = ("file_mapping", "suffix_map")
            known[inputs] = {name: copy.copy(getattr(loader, name)) for name in results}

    salt.loader.lazy.LazyLoader._refresh_file_mapping = refresh_unless_known


def _inputs_of_file_mapping(loader):
    folders = [str(folder) for folder in loader.module_dirs]
    files = [list(os.walk(folder)) for folder in folders if not folder.startswith(_INSTALLED)]
    options = ("cython_enable", "enable_zip_modules", "optimization_order")
    settings = [loader.opts.get(option) for option in options]
    return repr(
        [folders, files, settings, loader.disabled, loader.static_modules, loader.suffix_order]
    )
