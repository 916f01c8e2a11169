"""Read what a minion has returned. It may be of any shape, and hold pillar values."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_RENDER_FAILED = "the pillar failed to render: "
# How Salt's own entries in a pillar's _errors begin. These parts hold names only.
_FAILED_SOURCE = re.compile(
    r"Rendering (?:SLS '\S+'|Primary Top file|Top file \S+) failed"
    r"|Failed to load ext_pillar [\w-]+"
    r"|Failed to decrypt pillar key '[\w.:-]+'"
    r"|Error encountered while rendering pillar top file"
    r"|Specified SLS '\S+' in environment '\S+' (?:is not available|was not found)"
    r"|SLS '\S+' does not render to a dictionary"
    r"|Include Declaration in SLS '\S+' is not formed as a list"
    r"|No matching pillar environment"
    r'|(?:The "ext_pillar"|decrypt_pillar config) option is malformed'
)
_SEQUELS = ("So nothing was installed", "The new files are installed")


class Reply(NamedTuple):
    jid: str
    ok: bool
    value: object = None
    silence: str | None = None  # Why there is no return, if there is none.


def cause_of(reply: Reply) -> str:
    # Only an error's text is passed on. Data of an unknown shape could hold anything.
    if reply.ok or not isinstance(reply.value, str):
        return f"it returned an unexpected {type(reply.value).__name__}"
    first_line = reply.value.strip().partition("\n")[0]
    text = re.sub(r"^ERROR( executing '[\w.]+')?: ", "", first_line)
    before, marker, errors = text.partition(_RENDER_FAILED)
    if not marker:
        return text
    # A rollout's first sync on a minion of release 3.0 is run by that release, which repeats whole
    # errors. An external pillar can put a value anywhere in one, so only known phrases pass.
    sources = dict.fromkeys(_FAILED_SOURCE.findall(errors))
    cause = "; ".join([*sources, "see the master's log"])
    sequel = [sentence for sentence in _SEQUELS if sentence in errors]
    return ". ".join([f"{before}{marker}{cause}", *sequel])


def may_reject_arguments(reply: Reply) -> bool:
    """Tell whether a job has failed in any other way than by a function that ran and refused.

    Salt puts these words only before the error of such a function. Asking that minion for the
    function's arguments would load all of its modules, and a bad push can end that job.
    """
    return not reply.ok and not str(reply.value).startswith("ERROR: ")


def could_not_begin(cause: str) -> bool:
    """Tell whether a sync has failed before it looked at the push, which is then not to blame."""
    return "in blackout mode" in cause or "saltutil-wait needs Python" in cause


def refused_modules(cause: str) -> bool:
    """Tell whether a sync has failed by refusing modules: each such fault starts with its file."""
    return bool(re.search(r"(^|; )_\w+/\S+\.\w+ ", cause))


def is_unavailable(function: str, reply: Reply) -> bool:
    return str(reply.value).startswith(f"'{function}' is not available")


def met_a_state_run(reply: Reply) -> bool:
    """Tell whether Salt has refused to start a state run, because another one is going on."""
    if reply.ok or not isinstance(reply.value, list) or not reply.value:
        return False
    return all(
        re.match(r'The function "[^"]+" is running as PID', str(each)) for each in reply.value
    )


def mapping_under(outer: object, key: str) -> Mapping[str, object]:
    if isinstance(outer, Mapping) and isinstance(inner := outer.get(key), Mapping):
        return inner
    return {}


def names_under(outer: object, key: str) -> list[str]:
    if isinstance(outer, Mapping) and isinstance(outer.get(key), (list, tuple)):
        return [str(name) for name in outer[key]]
    return []


def name_under(outer: object, key: str) -> str | None:
    if isinstance(outer, Mapping) and outer.get(key):
        return str(outer[key])
    return None


def some(names: Sequence[str], limit: int = 10) -> str:
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text
