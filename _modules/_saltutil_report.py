"""Describe pillar and grains without giving a pillar value away."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

# The daemon is the reader of its own events, so one that overfills the socket would block it.
_MAX_KEYS, _MAX_KEY_LENGTH = 500, 100
_MAX_ERRORS, _MAX_ERROR_LENGTH = 10, 400
# These describe the process that reads them, not the machine.
_PROCESS_GRAINS = ("pid", "pythonpath")


def snapshot(opts: Mapping[str, Any]) -> dict[str, dict[Any, Any]]:
    """Copy pillar and grains deeply enough to compare them after a refresh."""
    pillar = dict((opts.get("pillar") or {}).items())
    # A refresh edits the old schedule in place, and adds an empty one where there was none.
    schedule = pillar.pop("schedule", None)
    if schedule:
        pillar["schedule"] = dict(schedule) if isinstance(schedule, Mapping) else schedule
    grains = opts.get("grains") or {}
    return {
        "pillar": pillar,
        "grains": {key: value for key, value in grains.items() if key not in _PROCESS_GRAINS},
    }


def changed_keys(
    before: Mapping[str, Mapping[Any, Any]], after: Mapping[str, Mapping[Any, Any]]
) -> dict[str, list[str]]:
    """Name the top-level keys that were added, removed or changed between two snapshots."""
    changed = {}
    for kind, new in after.items():
        old = before[kind]
        keys = (k for k in {*old, *new} if k not in old or k not in new or old[k] != new[k])
        changed[kind] = sorted(str(key)[:_MAX_KEY_LENGTH] for key in keys)[:_MAX_KEYS]
    return changed


def render_errors(pillar: Mapping[str, Any]) -> str | None:
    """Return the errors that came with *pillar*, if any, each up to its first colon.

    With ``pillar_safe_render_error: False``, and from external pillars, what follows is an
    exception's own text, which may quote any value.
    """
    errors = pillar.get("_errors")
    if not errors:
        return None
    lines = []
    for error in list(errors if isinstance(errors, list) else [errors])[:_MAX_ERRORS]:
        head, *rest = re.split(r":\s|\n", str(error), maxsplit=1)
        lines.append(head[:_MAX_ERROR_LENGTH] + (" (details in the master's log)" if rest else ""))
    return "the pillar failed to render: " + "; ".join(lines)
