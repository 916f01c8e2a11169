"""Judge the return of a function of ``then``, and say why it failed without a pillar value.

A state's ID, name, function and comment, and even the name of an included SLS, can all be built
from pillar. So a word is shown only if it stands in the served SLS file, and an SLS is named only
if the master serves it. Any minion can read those files anyway.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .arguments import Call
from .bus import Return

# Gives the source of an SLS by its name, or None if the master does not serve it.
Sources = Callable[[str], "str | None"]
States = Mapping[str, Mapping[str, Any]]  # By tag, in the order in which they ran.

_APPLY_STATES = (
    "state.apply",
    "state.high",
    "state.highstate",
    "state.pkg",
    "state.run_request",
    "state.single",
    "state.sls",
    "state.sls_id",
    "state.template",
    "state.template_str",
    "state.top",
)
# What Salt returns in place of states, if the top file has none for the minion.
_NO_STATES = "no_|-states_|-states_|-None"
_SLS = r"'?(?:[\w./-]+:)?(\w[\w.-]*)"  # Salt's errors may quote it, and put its saltenv in front.


class ThenFault(NamedTuple):
    text: str  # It follows the function's name.
    suspects_push: bool = True


def fault_of(call: Call, reply: Return, sources: Sources) -> ThenFault | None:
    """Say how *call* has failed, or give None if it has passed."""
    if reason := _why_it_did_not_start(call.function, reply):
        return ThenFault(reason, suspects_push=False)
    states = _states(reply.value)
    if failed := _failed(states):
        return ThenFault(_failed_in(failed[0], states, sources))
    if reply.value is False:
        return ThenFault("returned False")
    if call.function in _APPLY_STATES:
        return _why_not_applied(call, reply, states, sources)
    return None if reply.ok else ThenFault("failed")


def count_states(value: object, sources: Sources) -> dict[str, object] | None:
    """Sum up the return of a state run. None if *value* is anything else."""
    states = _states(value)
    if not states:
        return None
    failed = _failed(states)
    ids = [_literal_id(tag, states[tag], sources) for tag in failed]
    return {
        "succeeded": len(states) - len(failed),
        "changed": sum(bool(state.get("changes")) for state in states.values()),
        "failed": len(failed),
        "failed_ids": list(dict.fromkeys(filter(None, ids))),
    }


def is_unavailable(function: str, reply: Return) -> bool:
    return str(reply.value).startswith(f"'{function}' is not available")


def met_a_state_run(reply: Return) -> bool:
    """Tell whether Salt has refused to start a state run, because another one is going on."""
    errors = _errors(reply)
    return bool(errors) and all(
        re.match(r'The function "[^"]+" is running as PID', error) for error in errors
    )


def _why_it_did_not_start(function: str, reply: Return) -> str | None:
    """Recognise Salt's own refusals to run a function. None if it may have run."""
    if is_unavailable(function, reply):
        return "is not available: check its name"
    if met_a_state_run(reply):
        return "did not start, because another state run was going on"
    if "lock_saltenv is enabled" in str(reply.value) and isinstance(reply.value, str):
        return "cannot take that saltenv, because the minion has lock_saltenv"
    if _is_disabled(reply):
        return "applied nothing, because state.disable has turned that off"
    # Salt says "Passed invalid arguments" of any TypeError, so that alone is no sign of a typo.
    keywords = f"ERROR executing '{function}': The following keyword arguments are not valid"
    if str(reply.value).startswith(keywords):
        return "does not take these arguments"
    return None


def _is_disabled(reply: Return) -> bool:
    # A disabled highstate has return code 0, and its result is the text "False".
    if isinstance(reply.value, Mapping):
        return (reply.value.get("result"), reply.value.get("comment")) == ("False", "Disabled")
    return any("to re-enable, run state.enable" in error for error in _errors(reply))


def _why_not_applied(
    call: Call, reply: Return, states: States, sources: Sources
) -> ThenFault | None:
    """A state run passes only on the results of its states. Its return code is no evidence."""
    if errors := _errors(reply):
        return ThenFault(f"failed: {_compile_error(errors, sources)}")
    if not states and (reply.ok or not reply.value):
        return ThenFault("applied no state")
    if not reply.ok:
        return ThenFault("failed")
    is_a_test = any(state.get("result") is None for state in states.values())
    if is_a_test and not call.kwargs.get("test"):
        return ThenFault("left changes unmade, as it does with the minion option test", False)
    return None


def _errors(reply: Return) -> list[str]:
    """Give the list that a state run returns if it does not get as far as its first state."""
    if reply.ok or not isinstance(reply.value, list):
        return []
    return [str(error) for error in reply.value]


def _compile_error(errors: list[str], sources: Sources) -> str:
    if errors[0].startswith("Pillar failed to render"):
        return "the pillar did not render"
    for error in errors:
        if (found := re.match(f"Rendering SLS {_SLS}", error)) and sources(found[1]) is not None:
            return f"SLS {found[1]} did not render"
        if re.match("No matching sls found|(Unknown include: )?Specified SLS", error):
            return "it names or includes an SLS that the master does not serve"
        for name in re.findall(f"SLS {_SLS}", error):
            if sources(name) is not None:
                return f"SLS {name} did not compile"
    return "its states did not compile"


def _states(value: object) -> States:
    if not isinstance(value, Mapping):
        return {}
    if not all("_|-" in str(tag) and isinstance(value[tag], Mapping) for tag in value):
        return {}
    in_order = sorted(value, key=lambda tag: value[tag].get("__run_num__", 0))
    return {tag: value[tag] for tag in in_order}


def _failed(states: States) -> list[str]:
    return [tag for tag, state in states.items() if state.get("result") is False]


def _failed_in(tag: str, states: States, sources: Sources) -> str:
    """Point to one failed state, as closely as its SLS file vouches for."""
    if tag == _NO_STATES:
        return "failed: the top file has no states for it"
    sls = str(states[tag].get("__sls__"))
    source = sources(sls)
    if source is None:
        return f"failed in state {list(states).index(tag) + 1} of the run"
    # Counted within the SLS, so that minions with different top files share a cause.
    siblings = [each for each in states if states[each].get("__sls__") == sls]
    state = _literal_id(tag, states[tag], sources) or f"state {siblings.index(tag) + 1}"
    module, *_, function = tag.split("_|-")
    if {module, function} <= set(re.findall(r"\w+", source)):
        state += f" ({module}.{function})"
    return f"failed in {state} of SLS {sls}"


def _literal_id(tag: str, state: Mapping[str, Any], sources: Sources) -> str | None:
    """Give a state's ID, if a line of its SLS file begins with it."""
    state_id = str(state.get("__id__") or tag.split("_|-")[1])
    source = sources(str(state.get("__sls__"))) or ""
    if re.search(rf"""^[ \t]*['"]?{re.escape(state_id)}['"]?[ \t]*:""", source, re.MULTILINE):
        return state_id
    return None
