"""Spare Salt some work whose result cannot change while a test runs. It is a third of the time."""

import functools
import gc
import os

import salt.utils.entrypoints


def spare_needless_work():
    # Each of Salt's many loaders goes through the bytecode of Salt's own modules, only to find
    # that it has the source of each. The folders of synced modules are listed as ever.
    listdir = os.listdir
    installed = os.path.dirname(salt.__file__) + os.sep

    def listdir_without_salts_bytecode(path="."):
        if str(path).startswith(installed) and str(path).endswith("__pycache__"):
            return []
        return listdir(path)

    os.listdir = listdir_without_salts_bytecode

    # Salt reads every installed package's entry points again after half a second.
    entrypoints = salt.utils.entrypoints
    entrypoints.iter_entry_points = functools.cache(entrypoints.iter_entry_points)

    # By default Python looks for garbage so often that a forked job copies most of its daemon.
    gc.set_threshold(50_000)
