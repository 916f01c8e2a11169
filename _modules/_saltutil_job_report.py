"""What a waiting call returns: the stock result, its ``details``, or what a dry run foresees."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, TypedDict

from salt.exceptions import CommandExecutionError

from ._saltutil_core_changes import changed_keys, dropped_keys, snapshot
from ._saltutil_core_data import Changes, Snapshot
from ._saltutil_core_protocol import Done
from ._saltutil_job_plan import CallPlan, joined
from ._saltutil_job_refresh import Job, Refreshed
from ._saltutil_salt_grains import volatile_grains
from ._saltutil_salt_tree import Tree
from ._saltutil_sync_verdict import Verdict

if TYPE_CHECKING:
    from .saltutil import Settings

log = logging.getLogger(__name__)

_RENDERED_BEFORE = (
    "This run was rendered before the change, so the Jinja in its SLS files has had the old data. "
    "To render the states anew, use the saltutil.apply state."
)
# These differ between the daemon and a salt-call in somebody's shell.
_SHELL_GRAINS = "cwd gid groupname locale_info path pythonexecutable shell systempath uid username"


class SyncedCode(TypedDict):
    digests: dict[str, str]  # By saltenv, of the modules that the minion was served.
    saltenv: str | None  # These two are the minion's own options.
    pillarenv: str | None


class RolloutAnswer(TypedDict, total=False):
    """What a sync adds to its result for ``saltutil.rollout``. ``_rollout_answer.py`` reads it."""

    dropped: Changes  # The pillar keys and grains that are gone.
    broken: list[str]  # The modules that raise as they load, and did so before.
    code: SyncedCode  # Missing with the option saltutil.stock_sync.
    has_record: bool  # Only if False: it had no last good rollout to judge the push against.
    queues_jobs: bool


class CallReport:
    """All that the attempts of one call have done."""

    def __init__(self, settings: Settings, job: Job) -> None:
        self.answers: list[Done] = []  # Those of the latest refresh.
        self.has_installed = False
        self.needs_restart: list[str] = []
        self._settings = settings
        self._job = job
        self._result: object = None
        self._synced: list[str] = []
        self._removed: list[str] = []
        self._changes: list[Changes] = []
        self._changes_in_run: list[Changes] = []
        self._dropped: list[Changes] = []
        self._digests: dict[str, str] = {}
        self._not_loaded: dict[str, str] = {}
        self._newly_not_loaded: set[str] = set()
        self._broken: list[str] = []
        self._lacks_record = False
        self._volatile: list[str] | None = None

    def add_install(self, plan: CallPlan, verdict: Verdict) -> None:
        self.has_installed |= bool(plan.sync.changed_modules)
        self._result = joined(self._result, plan.result)
        self._synced += plan.sync.synced
        self._removed += plan.sync.removed
        self._add_code(plan, verdict)

    def add_refresh(self, refreshed: Refreshed) -> None:
        self.answers = refreshed.answers
        self._changes += refreshed.changes
        self._changes_in_run.append(refreshed.in_run)
        self._dropped += [answer.get("dropped", {}) for answer in refreshed.answers]

    def add_prediction(
        self, plan: CallPlan, verdict: Verdict, tree: Tree, held: Snapshot, key: bytes
    ) -> None:
        """Name what the call would change in a daemon whose snapshot, by *key*, is *held*."""
        assert verdict.data is not None  # A dry run always fetches it.
        future: dict[str, object] = {"grains": verdict.data.grains}
        future["schedule"] = tree.opts.get("schedule")  # Pillar's jobs take defaults from it.
        if verdict.data.pillars:
            future["pillar"] = verdict.data.pillars[-1]
        predicted = snapshot(future, key)
        changed = changed_keys(held, predicted)
        if not verdict.data.pillars:
            changed["pillar"] = []
        self._dropped.append(dropped_keys(changed, predicted))
        self._add_code(plan, verdict)
        grains = changed["grains"]
        if not self._job.caller.in_daemon:
            grains = [name for name in grains if name not in _SHELL_GRAINS.split()]
        prediction: dict[str, object] = {
            "pillar": changed["pillar"],
            "grains": self._steady(grains, tree),
            "modules": sorted({*plan.sync.synced, *plan.sync.changed_modules}),
        }
        if self._settings.expect:
            prediction["unmet"] = list(verdict.unmet)
        if verdict.newly_not_loaded or verdict.broken:
            prediction.update(self._loading())
        self._result = {**prediction, **self._restart(), **self._for_a_rollout()}

    def result(self) -> object:
        if self._settings.dry_run:
            return self._result
        warning = self._rendered_before()
        # Our own states put it in their comment.
        if warning and not str(self._job.caller.running_state).startswith("saltutil.refresh_"):
            self._job.caller.warn(warning)
        if not self._settings.details:
            return self._result
        pillar = _keys("pillar", self._changes)
        grains = self._steady_after_refresh(_keys("grains", self._changes))
        details: dict[str, object] = {
            # Not "result": Salt would take an empty list of synced modules for a failure.
            "return": self._result,
            "seconds": round(self._job.deadline.elapsed, 3),
            "changed": {"pillar": pillar, "grains": grains},
            "synced": self._synced,
            "removed": self._removed,
            "masters": {
                answer["name"]: {"outcome": answer["outcome"], "cause": answer["cause"]}
                for answer in self.answers
            },
        }
        if warning:
            details["warning"] = warning
        return {**details, **self._loading(), **self._restart(), **self._for_a_rollout()}

    def _rendered_before(self) -> str | None:
        """Say so if the Jinja of the calling run has had other data than are live now."""
        if not self._settings.is_explicit or self._job.caller.running_state == "saltutil.apply":
            return None
        if _keys("pillar", self._changes_in_run):
            return _RENDERED_BEFORE
        if self._steady_after_refresh(_keys("grains", self._changes_in_run)):
            return _RENDERED_BEFORE
        return None

    def _add_code(self, plan: CallPlan, verdict: Verdict) -> None:
        self._digests = plan.digests
        self._lacks_record |= plan.lacks_record
        self._not_loaded = verdict.not_loaded(plan.sync.forms)
        self._newly_not_loaded.update(verdict.newly_not_loaded)
        self._broken = verdict.broken

    def _loading(self) -> dict[str, object]:
        loading: dict[str, object] = {}
        if self._not_loaded:
            loading["not_loaded"] = self._not_loaded
        if new := sorted(self._newly_not_loaded.intersection(self._not_loaded)):
            loading["newly_not_loaded"] = new
        return loading

    def _restart(self) -> dict[str, object]:
        # One that does not load is not in use, and no restart would change that.
        names = [name for name in self.needs_restart if name not in self._not_loaded]
        return {"needs_restart": names} if names else {}

    def _for_a_rollout(self) -> RolloutAnswer:
        if self._settings.served is None:
            return RolloutAnswer()
        dropped = {kind: _keys(kind, self._dropped) for kind in ("pillar", "grains")}
        answer = RolloutAnswer(dropped=dropped, broken=self._broken)
        if self._lacks_record:
            answer["has_record"] = False
        # At this limit, the minion cannot say whether a job still runs: find_job queues behind it.
        if self._job.tree().opts.get("process_count_max", 0) > 0:
            answer["queues_jobs"] = True
        if self._digests:
            view = self._job.caller.outside.view()
            answer["code"] = SyncedCode(
                digests=self._digests, saltenv=view.saltenv, pillarenv=view.pillarenv
            )
        return answer

    def _steady_after_refresh(self, grains: list[str]) -> list[str]:
        try:
            return self._steady(grains, self._job.tree())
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


def _keys(kind: str, changes: list[Changes]) -> list[str]:
    return sorted({key for each in changes for key in each.get(kind, ())})
