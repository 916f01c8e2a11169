"""Read what a minion has returned. It may be of any shape, and hold pillar values."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

Answer = Mapping[str, object]  # The details of a sync, or what is pending.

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
    # A minion of an earlier release repeats the start of each error, or all of it, and an external
    # pillar can put a value anywhere in that. So only Salt's own phrases and ours are passed on.
    sources = dict.fromkeys(_FAILED_SOURCE.findall(errors))
    cause = "; ".join([*sources, "see the master's log"])
    sequel = [sentence for sentence in _SEQUELS if sentence in errors]
    return ". ".join([f"{before}{marker}{cause}", *sequel])


def could_not_begin(cause: str) -> bool:
    """Tell whether a sync has failed before it looked at the push, which is then not to blame."""
    return "in blackout mode" in cause or "saltutil-wait needs Python" in cause


def is_unavailable(function: str, reply: Reply) -> bool:
    return str(reply.value).startswith(f"'{function}' is not available")


def met_a_state_run(reply: Reply) -> bool:
    """Tell whether Salt has refused to start a state run, because another one is going on."""
    if reply.ok or not isinstance(reply.value, list) or not reply.value:
        return False
    return all(
        re.match(r'The function "[^"]+" is running as PID', str(each)) for each in reply.value
    )


def may_sync(options: object, form: str, name: str) -> bool:
    """Tell whether the whitelist and the blacklist among a minion's *options* let a module in."""

    def names_it(rule: Mapping[str, object]) -> bool:
        names = rule.get(form)
        return isinstance(names, Container) and name in names

    whitelist = mapping_under(options, "extmod_whitelist")
    if form in whitelist and not names_it(whitelist):
        return False
    return not names_it(mapping_under(options, "extmod_blacklist"))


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


def is_fresh(master: object) -> bool:
    return isinstance(master, Mapping) and master.get("outcome") == "fresh"


class Changes:
    """The names of all that changed on one minion, over all of its jobs."""

    def __init__(self) -> None:
        self._changed: dict[str, set[str]] = {}
        self._dropped: dict[str, set[str]] = {"pillar": set(), "grains": set()}
        self._newly_not_loaded: set[str] = set()
        self._not_loaded: Mapping[str, object] = {}
        self._broken: list[str] = []
        self._needs_restart: set[str] = set()
        self._unreachable: list[str] = []

    def add_names(self, kind: str, names: object) -> None:
        self._changed.setdefault(kind, set()).update(names_under({kind: names}, kind))

    def add_pending(self, answer: Answer) -> None:
        self._add_data(answer, changed=answer)
        self.add_names("modules", answer["modules"])
        self._add_loading(answer)

    def add_sync(self, answer: Answer) -> None:
        self._add_data(answer, changed=mapping_under(answer, "changed"))
        self.add_names("synced", answer["synced"])
        self.add_names("removed", answer["removed"])
        self._add_loading(answer)
        masters = mapping_under(answer, "masters")
        self._unreachable = [name for name in masters if not is_fresh(masters[name])]

    def report(self) -> dict[str, object]:
        report: dict[str, object] = {kind: sorted(names) for kind, names in self._changed.items()}
        notes = {
            "not_loaded": self._not_loaded,
            "newly_not_loaded": sorted(self._newly_not_loaded.intersection(self._not_loaded)),
            "broken": self._broken,
            "needs_restart": sorted(self._needs_restart),
            "unreachable": self._unreachable,
        }
        report.update({key: note for key, note in notes.items() if note})
        if any(self._dropped.values()):
            report["dropped"] = {kind: sorted(keys) for kind, keys in self._dropped.items()}
        return report

    def _add_data(self, answer: Answer, changed: Mapping[str, object]) -> None:
        for kind, dropped in self._dropped.items():
            self.add_names(kind, changed.get(kind))
            # A key that an earlier job dropped is back if this one has changed it.
            dropped.difference_update(names_under(changed, kind))
            dropped.update(names_under(answer.get("dropped"), kind))

    def _add_loading(self, answer: Answer) -> None:
        self._not_loaded = mapping_under(answer, "not_loaded")
        self._broken = names_under(answer, "broken")
        self._needs_restart.update(names_under(answer, "needs_restart"))
        self._newly_not_loaded.update(names_under(answer, "newly_not_loaded"))


def some(names: Sequence[str], limit: int = 10) -> str:
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text
