"""Refuse a malformed ``expect`` on the master, before anything is fetched.

The minions judge the conditions. This repeats their check of the syntax, because the master
need not have the execution modules.
"""

from __future__ import annotations

import re

from salt.exceptions import SaltInvocationError

_FORMS = (
    "beacons|clouds|engines|executors|grains|log_handlers|matchers|modules|output|pillar|proxy|"
    "renderers|resources|returners|sdb|serializers|states|thorium|tops|utils|wrapper"
)
_SYNCED_NAME = re.compile(rf"(?:{_FORMS})(?:\.[\w-]+)+")
_MATCH = re.compile(r"(?P<engine>[GPIJLNSERTM])(?P<delimiter>(?<=[GPIJ]).)?@(?P<pattern>.+)")


def conditions(value: object) -> list[str]:
    """Return the conditions in *value*, each of which is well formed."""
    given = list(value) if isinstance(value, (list, tuple)) else [value]
    texts = [each.strip() for each in given if isinstance(each, str) and each.strip()]
    if not texts or len(texts) != len(given):
        raise SaltInvocationError("expect must be a condition, or a list of conditions, as text")
    for number, text in enumerate(texts, 1):
        # The number stands in for the text, which may spell out a pillar value.
        if not _SYNCED_NAME.fullmatch(text) and (fault := _compound_fault(text.split())):
            raise SaltInvocationError(
                f"expect: condition {number} is neither a synced name, such as modules.fresh, nor "
                f"a compound match, such as I@db:host:*: {fault}"
            )
    return texts


def _compound_fault(words: list[str]) -> str | None:
    depth, needs_operand = 0, True
    for number, word in enumerate(words, 1):
        if word == "not":  # It may also follow an operand, where Salt reads it as "and not".
            if words[number : number + 1] == ["not"]:
                return f"word {number + 1} is out of place"
            needs_operand = True
            continue
        if needs_operand == (word in ("and", "or", ")")) or (word == ")" and not depth):
            return f"word {number} is out of place"
        depth += (word == "(") - (word == ")")
        needs_operand = word in ("and", "or", "(")
        if not needs_operand and word != ")" and (fault := _match_fault(word)):
            return f"word {number} {fault}"
    if needs_operand or depth:
        return "it is incomplete"
    return None if any("@" in word for word in words) else "it has no matcher such as G@ or I@"


def _match_fault(word: str) -> str | None:
    match = _MATCH.fullmatch(word)
    if _SYNCED_NAME.fullmatch(word):
        return "is a synced name, which has to be an item of its own in a list"
    if match is None:
        return "is neither a matcher nor a glob" if set(word) & set("@(),") else None
    engine, delimiter, pattern = match["engine"], match["delimiter"] or ":", match["pattern"]
    parts = pattern.split(delimiter)
    if engine in "GPIJ" and (len(parts) < 2 or not parts[0]):
        return f"needs a key and a value, as in key{delimiter}*"
    values = [delimiter.join(parts[start:]) for start in range(1, len(parts))]
    if engine in "PJE" and not any(map(_is_regex, [pattern] if engine == "E" else values)):
        return "is not a valid regular expression"
    return None


def _is_regex(text: str) -> bool:
    try:
        re.compile(text)
    except re.error:
        return False
    return True
