"""The conditions of ``expect``: what is well formed, whether it holds, and when to try again."""

from __future__ import annotations

import importlib.util
import ipaddress
import re
from collections.abc import Iterator

import salt.loader
import salt.utils
import salt.utils.minions
from salt.exceptions import SaltInvocationError

from ._saltutil_data import Opts
from ._saltutil_overlay import copy_opts

# The module types that a minion on any Salt line syncs.
FORMS = (
    "beacons|clouds|engines|executors|grains|log_handlers|matchers|modules|output|pillar|proxy|"
    "renderers|resources|returners|sdb|serializers|states|thorium|tops|utils|wrapper"
)
_SYNCED_NAME = re.compile(rf"(?:{FORMS})(?:\.[\w-]+)+")
_TERM = re.compile(r"(?P<engine>[GPIJ](?P<delimiter>.)?|[LNSERTM])@(?P<pattern>.+)")
_GLOB = re.compile(r"[^@(),]+")
_FIRST_PAUSE = 2.0
_LONGEST_PAUSE = 5.0


def parse(value: object) -> list[str]:
    """Return the conditions in an ``expect`` argument, or refuse it."""
    listed = value if isinstance(value, (list, tuple)) else [value]
    if not listed or not all(isinstance(each, str) for each in listed):
        raise SaltInvocationError(
            "expect must be a condition or a list of conditions, such as modules.foo or "
            "'I@db:host:*'; in YAML, quote one that has a colon before a space"
        )
    conditions = [str(each).strip() for each in listed]
    for condition in conditions:
        if is_synced_name(condition):
            continue
        fault = _fault(condition.split())
        if fault:
            raise SaltInvocationError(
                "expect must be a synced name such as modules.foo, or a compound match such as "
                f"'I@db:host:*', but in {condition!r} {fault}"
            )
    return conditions


def is_synced_name(condition: str) -> bool:
    return bool(_SYNCED_NAME.fullmatch(condition))


def synced_names(conditions: list[str]) -> list[str]:
    return [each for each in conditions if is_synced_name(each)]


def matches(conditions: list[str]) -> list[str]:
    return [each for each in conditions if not is_synced_name(each)]


def about_data(matches: list[str]) -> list[str]:
    """Leave out the matches about resources, which only the daemon's refresh discovers."""
    return [each for each in matches if engines(each).isdisjoint("TM")]


def engines(match: str) -> set[str]:
    """Return the letters of the matchers in a compound match, such as G for ``G@role:web``."""
    return {word[0] for word in match.split() if _TERM.fullmatch(word)}


def pauses() -> Iterator[float]:
    """Yield the seconds between attempts. Each attempt costs the master a compile or two."""
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(pause * 2, _LONGEST_PAUSE)


def unmet_matches(opts: Opts, matches: list[str]) -> list[str]:
    """Return the compound matches that Salt's own matchers deny for the data in *opts*."""
    if not matches:
        return []
    opts = copy_opts(opts)
    opts.setdefault("pillar", {})  # A masterless daemon has none.
    compound = salt.loader.matchers(opts)["compound_match.match"]
    return [match for match in matches if compound(match, opts=opts) is not True]


def why_hopeless(opts: Opts, match: str) -> str | None:
    """Say why no refresh can make a well-formed compound match hold on this minion, if none can."""
    for word in match.split():
        term = salt.utils.minions.parse_target(word)
        if "@" in word and not term["engine"]:
            return f"this Salt has no matcher for {word!r}"
        if term["engine"] == "R" and not importlib.util.find_spec("seco"):
            return f"{word!r} needs the range library, which this minion lacks"
        if term["engine"] == "N" and term["pattern"] not in (opts.get("nodegroups") or ()):
            return f"only the master knows the nodegroup in {word!r}; write its definition instead"
    if engines(match) <= {"E", "L"} and unmet_matches(opts, [match]):
        return "it is only about the minion's id, which does not match"
    return None


def _fault(words: list[str]) -> str | None:
    """Check a compound match. Salt takes a malformed one for one that does not match."""
    depth = 0
    previous = "("
    for word in words:
        follows_a_term = previous not in ("and", "or", "not", "(")
        if word == "not":
            fits = previous != "not"  # After a term, Salt reads it as "and not".
        elif word in ("and", "or"):
            fits = follows_a_term
        elif word == ")":
            fits = follows_a_term and depth > 0
            depth -= 1
        elif word == "(":
            fits = not follows_a_term
            depth += 1
        else:
            fits = not follows_a_term
            if fits and (fault := _term_fault(word)):
                return fault
        if not fits:
            return f"{word!r} is out of place"
        previous = word
    if depth or previous in ("and", "or", "not", "("):
        return "the expression is incomplete"
    # A glob alone matches the minion's id, which no refresh changes. It is surely a typing error.
    if not any("@" in word for word in words):
        return "there is no matcher such as G@ or I@"
    return None


def _term_fault(word: str) -> str | None:
    if is_synced_name(word):
        return f"{word!r} has to be an item of its own in a list"
    if _GLOB.fullmatch(word):
        return None
    term = _TERM.fullmatch(word)
    if term is None:
        return f"{word!r} is not a matcher"
    engine = word[0]
    pattern = term["pattern"]
    delimiter = term["delimiter"] or ":"
    parts = pattern.split(delimiter)
    if engine in "GPIJ" and (len(parts) < 2 or not parts[0]):
        return f"{word!r} needs a key and a value, as in key{delimiter}*"
    if engine == "E":
        return _regex_fault(word, [pattern])
    if engine in "PJ":
        # Salt tries each delimiter as the one that ends the key.
        values = [delimiter.join(parts[start:]) for start in range(1, len(parts))]
        return _regex_fault(word, values)
    if engine == "S":
        try:
            ipaddress.ip_network(pattern)
        except ValueError as exc:
            return f"{word!r} is no address or network ({exc})"
    return None


def _regex_fault(word: str, readings: list[str]) -> str | None:
    """Say what is wrong, unless one of the *readings* is a regular expression."""
    fault = None
    for reading in readings:
        try:
            re.compile(reading)
        except re.error as exc:
            fault = f"{word!r} is no regular expression ({exc})"
        else:
            return None
    return fault
