"""States that refresh pillar, grains or modules and wait until the change is live, and ``apply``.

They join Salt's ``saltutil.sync_*`` states under the same name, and hide none of them. Like
``saltutil.py``, this file is written for Python 3.6.
"""

from typing import TYPE_CHECKING, Any, Callable, Dict, List, Mapping, Optional, Tuple, Union

from salt.exceptions import SaltException

if TYPE_CHECKING:
    __opts__: Dict[str, object]
    __salt__: Dict[str, Callable[..., Any]]
    __low__: Mapping[str, str]
    __lowstate__: List[Mapping[str, str]]
    __running__: Mapping[str, object]

Result = Dict[str, Any]

__virtualname__ = "saltutil"

_NO_MODULES = "This state needs saltutil-wait's _modules of the same release; run saltutil.sync_all"
_ALWAYS_WAITS = "This state always waits, so wait can only be True. Not to wait, use module.run"
_SKIPPED = "Skipped: saltutil.apply does nothing inside a run that it has started"


def __virtual__() -> str:
    return __virtualname__


def refresh_pillar(
    name: str,
    timeout: Optional[float] = None,
    clean_cache: bool = True,
    notify_master: bool = False,
    expect: object = None,
    wait: object = None,
) -> Result:
    """
    Make the master's current pillar live, in the minion and in the rest of this run. The
    changes name the top-level pillar keys that changed.

    .. code-block:: yaml

        reload pillar:
          saltutil.refresh_pillar:
            - timeout: 60
    """
    stock = {"clean_cache": clean_cache}
    return _refresh(name, "pillar", ("pillar",), stock, timeout, notify_master, expect, wait)


def refresh_grains(
    name: str,
    timeout: Optional[float] = None,
    refresh_pillar: bool = True,
    clean_pillar_cache: bool = False,
    notify_master: bool = False,
    expect: object = None,
    wait: object = None,
) -> Result:
    """
    Make the current grains live, and the pillar that is compiled from them, in the minion and
    in the rest of this run. The changes name the top-level keys that changed.

    .. code-block:: yaml

        reload grains:
          saltutil.refresh_grains:
            - onchanges:
              - file: /etc/salt/grains
    """
    stock = {"refresh_pillar": refresh_pillar}
    if clean_pillar_cache:  # The first releases of 3006 reject that argument.
        stock["clean_pillar_cache"] = clean_pillar_cache
    return _refresh(
        name, "grains", ("grains", "pillar"), stock, timeout, notify_master, expect, wait
    )


def refresh_modules(
    name: str,
    timeout: Optional[float] = None,
    notify_master: bool = False,
    expect: object = None,
    wait: object = None,
) -> Result:
    """
    Reload the modules, in the minion and in the rest of this run. Reports no changes.

    .. code-block:: yaml

        reload modules:
          saltutil.refresh_modules: []
    """
    return _refresh(name, "modules", (), {}, timeout, notify_master, expect, wait)


def apply(
    name: str, mods: object = None, timeout: Optional[float] = None, expect: object = None
) -> Result:
    """
    Make code, grains and pillar live, then render and run the highstate anew, or the SLS named
    in ``mods``, with this run's saltenv, pillarenv, pillar override and test flag. Its states
    show in this run's output. Inside its own run it does nothing.

    .. code-block:: yaml

        again:
          saltutil.apply:
            - onchanges:
              - grains: role
            - order: last
    """
    if "saltutil.rerun" not in __salt__:
        return _result(name, False, _NO_MODULES)
    # These are read first, because the inner run uses this module's globals too.
    own_id = __low__["__id__"]
    taken = {_key(low) for low in __lowstate__} | {_key(_low(tag)) for tag in __running__}
    try:
        answer = __salt__["saltutil.rerun"](mods, timeout, expect, test=__opts__["test"])
    except SaltException as exc:
        return _result(name, False, f"Could not apply the states anew: {exc}")
    if answer is None:
        return _result(name, True, _SKIPPED)

    changes = _refresh_changes(answer["refresh"])
    would_refresh = "changed" not in answer["refresh"] and any(changes.values())
    errors = _render_errors(answer["states"])
    if errors:
        return _result(name, False, "The states failed to render anew:\n" + errors, changes)
    inner = [_sub_state(tag, state) for tag, state in answer["states"].items()]
    inner.sort(key=lambda state: int(state.get("__run_num__", 0)))
    ran = [state for state in inner if _key(state["low"])[:2] != ("saltutil", "apply")]
    changes["states"] = [state["low"]["__id__"] for state in ran if state["changes"]]
    comment = _comment(inner, ran, own_id)

    success: Optional[bool] = True
    if any(state["result"] is False for state in ran):
        success = False
    elif would_refresh or any(state["result"] is None for state in ran):
        success = None
    for state in ran:
        # Under the same tag it would replace the outer run's result, or keep it from running.
        while _key(state["low"]) in taken:
            state["low"]["__id__"] = f"{own_id}: {state['low']['__id__']}"
    return {**_result(name, success, comment, changes), "sub_state_run": ran}


def _refresh_changes(refresh: Result) -> Dict[str, List[str]]:
    """Name what ``sync_all`` has changed, from its details, or would change, from a dry run."""
    if "changed" in refresh:
        return {**refresh["changed"], "modules": refresh["synced"] + refresh["removed"]}
    return {kind: refresh.get(kind, []) for kind in ("pillar", "grains", "modules", "unmet")}


def _comment(inner: List[Result], ran: List[Result], own_id: str) -> str:
    """Sum the inner run up. Under ``parallel`` and ``state.single``, Salt shows nothing else."""
    lines = [f"{len(ran)} states ran anew"]
    failed = [state for state in ran if state["result"] is False]
    if failed:
        lines[0] += "; these failed: " + ", ".join(state["low"]["__id__"] for state in failed)
    for state in failed:
        lines.append(f"{state['low']['__id__']}: {state.get('comment')}")
    for state in inner:
        if state.get("comment") == _SKIPPED and state["low"]["__id__"] != own_id:
            lines.append(f"{state['low']['__id__']}: {_SKIPPED}")
    return "\n".join(lines)


def _refresh(
    name: str,
    what: str,
    reported: Tuple[str, ...],
    stock: Mapping[str, object],
    timeout: Optional[float],
    notify_master: bool,
    expect: object,
    wait: object,
) -> Result:
    if wait is not None and str(wait).strip(" '\"").lower() not in ("true", "yes", "1"):
        return _result(name, False, _ALWAYS_WAITS)
    # The stock function would take wait=True too, and report success whatever happened.
    if "saltutil.pending" not in __salt__:
        return _result(name, False, _NO_MODULES)
    function = f"refresh_{what}"
    ours = {"timeout": timeout, "expect": expect}
    # Naming the changed grains can take a second, which a refresh of the pillar is spared.
    details = "pillar" if what == "pillar" else True
    try:
        if __opts__["test"]:
            pending = __salt__["saltutil.pending"](function=function, kwarg=stock, **ours)
            changes = {kind: pending[kind] for kind in (*reported, "unmet") if pending.get(kind)}
            if changes:
                return _result(name, None, f"The {what} would be refreshed", changes)
            return _result(name, True, f"Refreshing the {what} would change nothing")
        answer = __salt__[f"saltutil.{function}"](
            wait=True, details=details, notify_master=notify_master, **ours, **stock
        )
    except SaltException as exc:
        return _result(name, False, f"Could not refresh the {what}: {exc}")
    changes = {kind: answer["changed"][kind] for kind in reported}
    comment = f"Refreshed the {what}"
    if "warning" in answer:
        comment += f". {answer['warning']}"
    return _result(name, True, comment, changes)


def _result(
    name: str,
    success: Optional[bool],
    comment: str,
    changes: Optional[Mapping[str, List[str]]] = None,
) -> Result:
    listed = {kind: names for kind, names in (changes or {}).items() if names}
    return {"name": name, "result": success, "changes": listed, "comment": comment}


def _render_errors(states: Union[Result, List[object]]) -> str:
    """Return the errors of a run that never began. Salt reports those in three shapes."""
    if not isinstance(states, dict):
        return "\n".join(map(str, states))
    if "comment" in states:
        return str(states["comment"])
    return "\n".join(each["comment"] for tag, each in states.items() if tag.startswith("no_|-"))


def _sub_state(tag: str, state: Result) -> Result:
    return {"name": _low(tag)["name"], "changes": {}, **state, "low": _low(tag)}


def _low(tag: str) -> Dict[str, str]:
    module, state_id, rest = tag.split("_|-", 2)
    name, _, function = rest.rpartition("_|-")
    return {"state": module, "__id__": state_id, "name": name, "fun": function}


def _key(low: Mapping[str, str]) -> Tuple[str, ...]:
    return tuple(str(low[part]) for part in ("state", "fun", "__id__", "name"))
