"""Finding the loaders that a job uses."""

import gc
import weakref

import salt.config
from salt.loader.lazy import LazyLoader

from _modules._saltutil_salt_loader import linked_loaders


def test_a_weak_link_is_followed_while_its_loader_lives():
    inner, outer = (LazyLoader([], dict(salt.config.DEFAULT_MINION_OPTS)) for _ in range(2))
    inner.pack["__wire_salt__"] = weakref.proxy(outer)
    assert [id(loader) for loader in linked_loaders([inner])] == [id(inner), id(outer)]
    del outer
    gc.collect()
    assert [id(loader) for loader in linked_loaders([inner])] == [id(inner)]
