"""What a waiting call returns: the stock result, its ``details``, or what a dry run foresees."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from salt.exceptions import CommandExecutionError

from . import _saltutil_protocol as protocol
from ._saltutil_child import Tree
from ._saltutil_data import Changes, Snapshot, changed_keys, dropped_keys, snapshot
from ._saltutil_grains import volatile_grains
from ._saltutil_job import Job
from ._saltutil_preview import Compiled
from ._saltutil_protocol import Done

if TYPE_CHECKING:
    from .saltutil import Settings

log = logging.getLogger(__name__)

_RENDERED_BEFORE = (
    "This run was rendered before the change, so the Jinja in its SLS files has had the old data. "
    "To render the states anew, use the saltutil.apply state."
)
# These differ between the daemon and a salt-call in somebody's shell.
_SHELL_GRAINS = "cwd gid groupname locale_info path pythonexecutable shell systempath uid username"


class Report:
    """All that the attempts of one call have done. *tree* is the live code."""

    def __init__(self, settings: Settings, job: Job, tree: Tree) -> None:
        self.answers: list[Done] = []  # Those of the latest refresh, one for each master.
        # A sync fills these in.
        self.has_installed = False
        self.synced: list[str] = []
        self.removed: list[str] = []
        self.about_code: dict[str, object] = {}  # Further keys of the result, such as not_loaded.
        self._settings = settings
        self._job = job
        self._tree = tree
        self._result: object = None
        self._prediction: dict[str, object] = {}
        self._changes: list[Changes] = []
        self._changes_in_run: list[Changes] = []
        self._dropped: list[Changes] = []
        self._volatile: list[str] | None = None

    def add_result(self, result: object) -> None:
        self._result = joined(self._result, result)

    def add_answers(self, answers: list[Done]) -> None:
        self.answers = answers
        for answer in answers:
            self._changes.append(answer["changed"])
            self._dropped.append(answer.get("dropped", {}))
            if answer["outcome"] != protocol.FRESH:
                log.warning("Master %s was left out: %s", answer["name"], answer["cause"])

    def add_switch(self, changes: list[Changes]) -> None:
        """Take what has changed for each scope of the job, the innermost first."""
        self._changes += changes
        if self._job.running_state:
            self._changes_in_run += changes[:1]

    def add_prediction(
        self, data: Compiled, unmet: Sequence[str], tree: Tree, held: Snapshot, key: bytes
    ) -> None:
        """Name what *data* would change in a daemon whose snapshot, by *key*, is *held*."""
        future: dict[str, object] = {"grains": data.grains}
        future["schedule"] = tree.opts.get("schedule")  # Pillar's jobs take defaults from it.
        if data.pillars:
            future["pillar"] = data.pillars[-1]
        predicted = snapshot(future, key)
        changed = changed_keys(held, predicted)
        if not data.pillars:
            changed["pillar"] = []
        self._dropped.append(dropped_keys(changed, predicted))
        grains = changed["grains"]
        if not self._job.in_daemon:
            grains = [name for name in grains if name not in _SHELL_GRAINS.split()]
        self._prediction = {
            "pillar": changed["pillar"],
            "grains": self._steady(grains, tree),
            "modules": sorted({*self.synced, *self.removed}),
        }
        if self._settings.expect:
            self._prediction["unmet"] = list(unmet)

    def result(self) -> object:
        more = dict(self.about_code)
        if self._settings.served is not None:  # A rollout names the keys that are lost.
            more["dropped"] = {kind: _keys(kind, self._dropped) for kind in ("pillar", "grains")}
        if self._settings.dry_run:
            return {**self._prediction, **more}

        if self._run_was_rendered_with_other_data():
            more["warning"] = _RENDERED_BEFORE
            # Our own states put it in their comment.
            if not str(self._job.running_state).startswith("saltutil.refresh_"):
                self._job.warn(_RENDERED_BEFORE)
        if not self._settings.details:
            return self._result
        grains = self._steady_after_refresh(_keys("grains", self._changes))
        return {
            # Not "result": Salt would take an empty list of synced modules for a failure.
            "return": self._result,
            "seconds": round(self._tree.deadline.elapsed, 3),
            "changed": {"pillar": _keys("pillar", self._changes), "grains": grains},
            "synced": self.synced,
            "removed": self.removed,
            "masters": {
                answer["name"]: {"outcome": answer["outcome"], "cause": answer["cause"]}
                for answer in self.answers
            },
            **more,
        }

    def _run_was_rendered_with_other_data(self) -> bool:
        if not self._settings.is_explicit or self._job.running_state == "saltutil.apply":
            return False
        if _keys("pillar", self._changes_in_run):
            return True
        return bool(self._steady_after_refresh(_keys("grains", self._changes_in_run)))

    def _steady_after_refresh(self, grains: list[str]) -> list[str]:
        try:
            return self._steady(grains, self._tree)
        except CommandExecutionError as exc:  # The refresh itself is live.
            log.warning("Reporting all grains that differ, volatile ones too: %s", exc)
            return grains

    def _steady(self, grains: list[str], tree: Tree) -> list[str]:
        """Leave out the grains that differ on every read. Finding those takes a second."""
        if not grains or not self._settings.names_grains:
            return []
        if self._volatile is None:
            self._volatile = tree.run_with_proxy(volatile_grains, waiting_for="the grains")
        return [name for name in grains if name not in self._volatile]


def joined(earlier: object, later: object) -> object:
    """Join two results of a stock function, so that neither's synced modules go unreported."""
    if isinstance(earlier, list) and isinstance(later, list):
        return [*earlier, *(name for name in later if name not in earlier)]
    if isinstance(earlier, dict) and isinstance(later, dict):
        return {key: joined(earlier.get(key), value) for key, value in later.items()}
    return later


def _keys(kind: str, changes: list[Changes]) -> list[str]:
    return sorted({key for each in changes for key in each.get(kind, ())})
