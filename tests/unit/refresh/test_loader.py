"""Finding the loaders that a job uses, and leaving Salt's parts as they were."""

import copy
import gc
import weakref

import salt.config
import salt.state
from salt.loader.lazy import LazyLoader

from _modules._saltutil_job import _unload
from _modules._saltutil_overlay import WatchedData, linked_loaders
from _modules._saltutil_sync.apply import _as_inner_run


def test_a_weak_link_is_followed_while_its_loader_lives():
    inner, outer = (LazyLoader([], dict(salt.config.DEFAULT_MINION_OPTS)) for _ in range(2))
    inner.pack["__wire_salt__"] = weakref.proxy(outer)
    assert [id(loader) for loader in linked_loaders([inner])] == [id(inner), id(outer)]
    del outer
    gc.collect()
    assert [id(loader) for loader in linked_loaders([inner])] == [id(inner)]


def test_an_unloaded_loader_has_forgotten_why_a_module_declined(tmp_path):
    module = tmp_path / "impl.py"
    module.write_text("__virtualname__ = 'app'\ndef __virtual__(): return False, 'old reason'")
    loader = LazyLoader([str(tmp_path)], dict(salt.config.DEFAULT_MINION_OPTS))
    assert "app.v" not in loader
    module.unlink()
    _unload(loader)
    assert loader.missing_fun_string("app.v") == "'app.v' is not available."


def test_two_runs_that_end_out_of_order_leave_salt_unpatched():
    stock = salt.state.State.call_high
    uses = [_as_inner_run(None, jid, []) for jid in ("1", "2")]
    for use in uses:
        use.__enter__()
    for use in uses:
        assert salt.state.State.call_high is not stock
        use.__exit__(None, None, None)
    assert salt.state.State.call_high is stock


def test_all_loaders_share_one_copy_of_watched_data():
    pillar = {"users": ["ann"]}
    watched = WatchedData(pillar)
    first, second = copy.deepcopy(watched), copy.deepcopy(watched)
    third = copy.deepcopy(first)
    assert not watched.was_read()
    assert first["users"] is second["users"] is third["users"] is not pillar["users"]
    assert watched.was_read()
