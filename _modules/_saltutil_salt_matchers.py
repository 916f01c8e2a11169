"""Ask Salt's own matchers about the compound matches in ``expect``."""

from __future__ import annotations

import importlib.util

import salt.loader
import salt.utils.minions

from ._saltutil_core_data import Opts
from ._saltutil_core_expect import engines
from ._saltutil_salt_overlay import copy_opts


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
