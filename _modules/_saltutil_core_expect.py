"""The conditions of ``expect``: what is well formed, and when to try again."""

from __future__ import annotations

import re
from collections.abc import Iterator

from salt.exceptions import SaltInvocationError

_FORMS = (
    "beacons|clouds|engines|executors|grains|log_handlers|matchers|modules|output|pillar|proxy|"
    "renderers|resources|returners|sdb|serializers|states|thorium|tops|utils|wrapper"
)
_SYNCED_NAME = re.compile(rf"(?:{_FORMS})(?:\.[\w-]+)+")
_TERM = re.compile(r"(?P<engine>[GPIJ](?P<delimiter>.)?|[LNSERTM])@(?P<pattern>.+)")
_GLOB = re.compile(r"[^@(),]+")
_LONGEST_PAUSE = 5.0


def parse(value: object) -> list[str]:
    """Return the conditions in an ``expect`` argument, or refuse it."""
    listed = list(value) if isinstance(value, (list, tuple)) else [value]
    conditions = [each.strip() for each in listed if isinstance(each, str)]
    if not listed or len(conditions) < len(listed):
        raise SaltInvocationError(
            "expect must be a condition or a list of conditions, such as modules.foo or "
            "'I@db:host:*'; in YAML, quote one that has a colon before a space"
        )
    for condition in conditions:
        fault = None if is_synced_name(condition) else _fault(condition.split())
        if fault:
            raise SaltInvocationError(
                "expect must be a synced name such as modules.foo, or a compound match such as "
                f"'I@db:host:*', but in {condition!r} {fault}"
            )
    return conditions


def is_synced_name(condition: str) -> bool:
    return bool(_SYNCED_NAME.fullmatch(condition))


def pauses() -> Iterator[float]:
    """Yield the seconds between attempts. Each attempt costs the master a compile or two."""
    pause = 2.0
    while True:
        yield pause
        pause = min(pause * 2, _LONGEST_PAUSE)


def _fault(words: list[str]) -> str | None:
    """Check a compound match. Salt takes a malformed one for one that does not match."""
    depth, wants_term = 0, True
    for word in words:
        if word == "not":  # After a term, Salt reads it as "and not".
            wants_term = True
        elif (word in ("and", "or", ")")) == wants_term or (word == ")" and not depth):
            return f"{word!r} is out of place"
        elif word in ("(", ")"):
            depth += 1 if word == "(" else -1
        elif word not in ("and", "or") and (fault := _term_fault(word)):
            return fault
        else:
            wants_term = word in ("and", "or")
    if wants_term or depth:
        return "the expression is incomplete"
    # A glob alone matches the minion's id, which no refresh changes. It is surely a typing error.
    return None if any("@" in word for word in words) else "there is no matcher such as G@ or I@"


def _term_fault(word: str) -> str | None:
    term = _TERM.fullmatch(word)
    if term is None:
        if is_synced_name(word):
            return f"{word!r} has to be an item of its own in a list"
        return None if _GLOB.fullmatch(word) else f"{word!r} is not a matcher"
    engine, pattern, delimiter = term["engine"][0], term["pattern"], term["delimiter"] or ":"
    if engine in "GPIJ" and not all(pattern.partition(delimiter)):
        return f"{word!r} needs a key and a value, as in key{delimiter}*"
    if engine in "PJE":
        try:
            re.compile(pattern if engine == "E" else pattern.partition(delimiter)[2])
        except re.error as exc:
            return f"{word!r} is no regular expression ({exc})"
    return None
