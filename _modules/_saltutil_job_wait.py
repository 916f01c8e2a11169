"""A waiting call: sync, see the code load, refresh, and repeat that while ``expect`` is unmet."""

from __future__ import annotations

import functools
import logging
import time

from salt.exceptions import CommandExecutionError

from . import _saltutil_core_expect as expect
from . import _saltutil_core_protocol as protocol
from ._saltutil_core_protocol import Changes, Request
from ._saltutil_job_refresh import Refreshed, fetch, refresh
from ._saltutil_job_session import Session
from ._saltutil_job_stock import StockRun
from ._saltutil_job_update import volatile_grains
from ._saltutil_salt_imports import forget_imports
from ._saltutil_salt_loader import unmet_matches
from ._saltutil_salt_trial import NotLoaded, try_loading
from ._saltutil_sync_engine import SyncResult
from ._saltutil_sync_loading import Loading

log = logging.getLogger(__name__)


class Wait:
    def __init__(self, session: Session) -> None:
        self._session, self._job, self._deadline = session, session.job, session.deadline
        conditions = session.settings.expect
        self._names = [each for each in conditions if expect.is_synced_name(each)]
        self._matches = [each for each in conditions if each not in self._names]
        # What all the attempts have done, and what the latest one found.
        self._result: object = None
        self._syncs: list[SyncResult] = []
        self._changes: list[Changes] = []
        self._answers: list[protocol.Done] = []
        self._not_loaded: dict[str, NotLoaded] = {}

    def run(self) -> object:
        """Return once the change is live and every condition holds."""
        began, unmet = self._deadline.elapsed, self._attempt(repeat=False)
        for pause in expect.pauses():
            if not unmet:
                break
            waiting_for = f"expect; still unmet: {'; '.join(unmet)}"
            # The last attempt begins just early enough to end in time.
            room = self._deadline.left - 1.5 * (self._deadline.elapsed - began)
            time.sleep(min(pause, room) if room > 0 else self._deadline.left)
            if not self._deadline.left:
                raise self._deadline.expired(waiting_for)
            try:
                began, unmet = self._deadline.elapsed, self._attempt(repeat=True)
            except CommandExecutionError as exc:
                if self._deadline.left:
                    raise
                raise self._deadline.expired(waiting_for) from exc
        return self._details() if self._session.settings.details else self._result

    def _attempt(self, repeat: bool) -> list[str]:
        """Do the call's work once. Return the conditions that are unmet."""
        session, stock = self._session, self._session.stock_run()
        self._result = _joined(self._result, session.in_time(stock))
        stock.confirm()
        request = self._request(stock, repeat)
        # Reach the hook while its files exist. Otherwise, never make the daemon wait for our lock.
        if request["steps"] and stock.sync.uninstalls:
            session.connect()
        synced = stock.finish(self._job.caller.choice)
        self._syncs.append(synced)
        loading = self._see_it_load(stock, synced, request)
        request["details"] = session.settings.details or bool(loading.depends_on_data())
        if repeat and session.daemon is None:  # Only the job's own data can be judged.
            self._job.take_part()
        refreshed = refresh(session, request) if request["steps"] else Refreshed([], [])
        self._answers = refreshed.answers
        self._changes += refreshed.changes
        self._recheck(loading, request, refreshed.changes)
        self._not_loaded = loading.not_loaded
        # The kept modules fail the call only now, so that the next one starts from the new pillar.
        if cause := "; ".join(loading.errors(by_data=True)) or synced.kept_because:
            raise CommandExecutionError(cause)
        return [*loading.unmet(), *self._unmet_matches()]

    def _request(self, stock: StockRun, repeat: bool) -> Request:
        request: Request = {**stock.request(), "expect": self._matches, "details": False}
        request["keep"] = self._session.settings.keep is not False
        request["clean_cache"] |= repeat
        return request

    def _see_it_load(self, stock: StockRun, synced: SyncResult, request: Request) -> Loading:
        """End the sync. If it has failed or a module raises, take it back and refresh nothing."""
        opts = self._session.opts
        try:
            if synced.errors:
                raise CommandExecutionError("; ".join(synced.errors) + ". Nothing was deleted")
            loading = Loading(opts["extension_modules"], synced.forms, self._names)
            loading.check(opts, self._try_loading)
            if errors := loading.errors(by_data=False):
                raise CommandExecutionError("; ".join(errors))
        except CommandExecutionError as exc:
            # A top file that is at fault may need this sync's grains, or a new pillar.
            if request["keep"] and not stock.chose_badly:
                stock.sync.undo()
            elif request["steps"]:
                stock.sync.close()
                try:
                    refresh(self._session, request)
                except CommandExecutionError as second:
                    raise CommandExecutionError(f"{exc}. The refresh failed too: {second}") from exc
            raise
        stock.sync.close()
        return loading

    def _try_loading(self, names: list[str]) -> dict[str, NotLoaded]:
        opts = self._session.opts
        forget_imports(opts)
        work = functools.partial(try_loading, opts, self._job.proxy, names)
        return self._deadline.run_apart(work, "the synced modules to load")

    def _recheck(self, loading: Loading, request: Request, changes: list[Changes]) -> None:
        """Try again the modules that were judged by grains or pillar that have since changed."""
        kinds = {kind for change in changes for kind, keys in change.items() if keys}
        if not kinds or not loading.depends_on_data():
            return
        if not self._job.continues_after_call:
            # A lone call still has the old data. Only a verdict that fails it is worth a compile.
            if "pillar" in kinds and (loading.errors(by_data=True) or loading.declines_expected()):
                self._job.take_part()
                fetch(self._session, {**request, "clean_cache": False})
                self._job.apply(report=False)
            elif "grains" in kinds:
                self._session.opts["grains"] = self._job.read_grains(force=False)
            else:
                return
        loading.recheck(self._try_loading)

    def _unmet_matches(self) -> list[str]:
        """Judge the compound matches wherever the call has promised that the change is live."""
        fresh = [each for each in self._answers if each["outcome"] == protocol.FRESH]
        unmet: set[str] = set()
        if self._job.continues_after_call or not fresh:
            unmet.update(unmet_matches(self._session.opts, self._matches))
        # The daemon never gets the pillar of a run that has its own pillarenv or an override.
        if not self._job.has_own_pillarenv and not any(
            run.override for run in self._job.caller.runs
        ):
            # A hook of the first release does not judge, which is no sign that they hold.
            unmet.update(*(answer.get("unmet", self._matches) for answer in fresh))
        return [each for each in self._matches if each in unmet]

    def _details(self) -> dict[str, object]:
        pillar, grains = (
            {key for change in self._changes for key in change.get(kind, ())}
            for kind in ("pillar", "grains")
        )
        if grains:
            work = functools.partial(volatile_grains, self._session.opts, self._job.proxy)
            try:
                grains -= self._deadline.run_apart(work, "the grains")
            except CommandExecutionError as exc:  # The refresh itself is live.
                log.warning("Reporting all grains that differ, volatile ones too: %s", exc)
        not_loaded = {name: failure.reason for name, failure in self._not_loaded.items()}
        return {
            # Not "result": Salt would take an empty list of synced modules for a failure.
            "return": self._result,
            "seconds": round(self._deadline.elapsed, 3),
            "changed": {"pillar": sorted(pillar), "grains": sorted(grains)},
            "synced": [name for each in self._syncs for name in each.synced],
            "removed": [name for each in self._syncs for name in each.removed],
            "masters": {
                each["name"]: {"outcome": each["outcome"], "cause": each["cause"]}
                for each in self._answers
            },
            **({"not_loaded": not_loaded} if not_loaded else {}),
        }


def _joined(earlier: object, later: object) -> object:
    """Join the stock results of two attempts, so that neither's synced modules go unreported."""
    if isinstance(earlier, list) and isinstance(later, list):
        return [*earlier, *(name for name in later if name not in earlier)]
    if isinstance(earlier, dict) and isinstance(later, dict):
        return {key: _joined(earlier.get(key), value) for key, value in later.items()}
    return later
