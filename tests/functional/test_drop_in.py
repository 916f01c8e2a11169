"""The override against stock saltutil, function by function."""

import inspect

import pytest
import salt.loader
import salt.modules.saltutil
import salt.states.saltutil
import salt.utils.args
import salt.utils.event

NEW = ["wait", "timeout", "details", "notify_master", "expect"]


def public(module):
    return sorted(n for n, f in vars(module).items() if inspect.isfunction(f) and n[0] != "_")


WRITTEN_OUT = ["refresh_pillar", "refresh_grains", "sync_all"]
STOCK = public(salt.modules.saltutil)
WAITABLE = [name for name in STOCK if "refresh" in name or "sync" in name]


@pytest.fixture(scope="module")
def ours(load):
    return load()


@pytest.fixture(scope="module")
def stock(load):
    return load(stock=True)


def test_it_offers_the_stock_functions_and_three_more(ours):
    assert "saltutil.hook_status" in ours
    offered = {name.partition(".")[2] for name in ours._dict if name.startswith("saltutil.")}
    assert offered == {*STOCK, "hook_status", "pending", "rerun"}
    assert "CLI Example:" in ours["saltutil.hook_status"].__doc__


@pytest.mark.parametrize("name", STOCK)
def test_arguments_and_documentation(ours, stock, name):
    mine, theirs = ours[f"saltutil.{name}"], stock[f"saltutil.{name}"]
    new, old = map(salt.utils.args.get_function_argspec, (mine, theirs))
    if name not in WAITABLE:
        assert (new, mine.__doc__) == (old, theirs.__doc__)
        return
    added = [argument for argument in NEW if argument not in old.args]
    if name == "sync_all":
        added.append("served")
    assert new.args == old.args + added
    assert (new.varargs, new.keywords) == (old.varargs, old.keywords)
    for argument, mine_default, default in zip(old.args, new.defaults, old.defaults or ()):  # noqa: B905
        assert mine_default == (None if argument in NEW else default)
    assert f"saltutil.{name} wait=True" in mine.__doc__
    if name in WRITTEN_OUT:
        assert [argument for argument in new.args if argument not in mine.__doc__] == []
        assert "rubric" not in mine.__doc__
        return
    replaced = (":param wait:", ":type wait:", ":param timeout:", ":type timeout:", ":return:")
    lines = inspect.cleandoc(theirs.__doc__).splitlines()
    kept = [line for line in lines if not line.lstrip().startswith(replaced)]
    assert mine.__doc__.startswith("\n".join(kept))
    # Indented, our part would belong to the last example of stock's.
    assert "\n.. rubric:: Added by saltutil-wait\n" in mine.__doc__


def test_sys_doc(ours):
    (text,) = ours["sys.doc"]("saltutil.sync_grains").values()
    assert "Added by saltutil-wait" in text
    (text,) = ours["sys.doc"]("saltutil.pillar_refresh").values()
    assert ":param clean_cache:" in text and ":param wait:" not in text


def test_an_argument_that_a_later_salt_adds_is_taken(load, monkeypatch):
    source = "def sync_all(saltenv=None, refresh=True, later=None): return later"
    stock = vars(salt.modules.saltutil)
    monkeypatch.setitem(stock, "sync_all", stock["sync_all"])
    exec(source, stock)
    assert load()["saltutil.sync_all"](later="taken") == "taken"


@pytest.mark.parametrize("name", WAITABLE)
def test_without_wait_the_result_and_events_are_stocks(ours, stock, monkeypatch, name):
    fired = []

    def record(self, data, tag, timeout=None):
        fired.append((tag, data))
        return True

    monkeypatch.setattr(salt.utils.event.SaltEvent, "fire_event", record)
    args = ["base", True][: 1 if name == "sync_sdb" else 2] if name.startswith("sync") else []

    def observe(loader):
        fired.clear()
        return loader[f"saltutil.{name}"](*args), list(fired)

    assert observe(ours) == observe(stock)


def test_the_other_functions_work_in_our_namespace(ours, stock):
    for name, args in (("running", []), ("find_job", ["1"]), ("find_cached_job", ["1"])):
        assert ours[f"saltutil.{name}"](*args) == stock[f"saltutil.{name}"](*args)


def test_no_name_in_a_later_salt_replaces_one_of_ours(load, monkeypatch):
    for name in ("_dispatch", "_helper", "Settings", "os"):
        monkeypatch.setattr(salt.modules.saltutil, name, None, raising=False)
    assert load()["saltutil.refresh_matchers"](wait=True) is True


def test_the_states_join_the_stock_ones(ours):
    states = salt.loader.states(ours.opts, ours, {}, {})
    for name in ("refresh_pillar", "refresh_grains", "refresh_modules"):
        assert f"saltutil.{name}" in states
    for name in public(salt.states.saltutil):
        assert states[f"saltutil.{name}"].__code__.co_filename == salt.states.saltutil.__file__


def test_the_states_refuse_to_run_on_the_stock_module(ours, stock):
    result = salt.loader.states(ours.opts, stock, {}, {})["saltutil.refresh_pillar"]("x")
    assert result["result"] is False
    assert "needs saltutil-wait's _modules" in result["comment"]
