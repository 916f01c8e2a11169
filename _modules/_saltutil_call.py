"""One call of any ``refresh_*`` or ``sync_*`` function, from start to end.

The stock function does the deciding. It runs with our sync in place of Salt's, and the events
that it would fire are held back. Then they are fired as they are, or handed to the hook.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import salt.state
import salt.utils.extmods
from salt.exceptions import CommandExecutionError, SaltException, SaltInvocationError

from . import _saltutil_protocol as protocol
from ._saltutil_bus import NoDaemon, fire
from ._saltutil_deadline import Deadline
from ._saltutil_job import Job
from ._saltutil_link import Link, stamped
from ._saltutil_protocol import Message
from ._saltutil_report import changed_keys, snapshot
from ._saltutil_salt import TOP_ENVS_KEY, Overlay
from ._saltutil_sync import Sync
from ._saltutil_top import BROKEN_PILLAR, checked_highstate, second_opinion

log = logging.getLogger(__name__)


def run(
    name: str,
    stock: Callable[..., Any],
    dunders: Mapping[str, Any],
    *,
    wait: bool,
    timeout: float,
    details: bool,
    notify: bool,
    on_loop: bool,
    files_only: bool,
) -> Any:
    """Run ``saltutil.<name>``. *stock* runs the stock function with some globals replaced."""
    call = _Call(name, stock, dunders, Deadline(timeout), wait or notify, files_only)
    try:
        with call.cleanup:
            if not wait:
                return call.start(notify, on_loop)
            result = call.wait(details)
    except SaltInvocationError:
        raise
    except Exception as exc:
        # Whatever was synced should still get loaded, as it would be with stock Salt.
        call.fire_held_events()
        expected = isinstance(exc, SaltException)
        if notify:
            call.notify(str(exc) if expected else f"an unexpected {type(exc).__name__}")
        if wait and expected and not isinstance(exc, CommandExecutionError):
            raise CommandExecutionError(f"{call.sync.source}: {exc}") from exc
        raise
    if notify:
        call.notify(None)
    return result


class _Call:
    def __init__(
        self,
        name: str,
        stock: Callable[..., Any],
        dunders: Mapping[str, Any],
        deadline: Deadline,
        strict: bool,
        files_only: bool,
    ) -> None:
        self._name, self._stock, self._deadline = name, stock, deadline
        self._files_only = files_only
        self._opts, self._functions = dunders["__opts__"], dunders["__salt__"]
        self._pillar, self._context = dunders["__pillar__"], dunders["__context__"]
        self._job = Job(
            self._opts, dunders["__proxy__"].value() if "__proxy__" in dunders else None
        )
        self._held: dict[str, Message] = {}
        self._link: Link | None = None
        self._no_daemon = False
        self.sync = Sync(self._opts, strict)
        if self._job.in_second_opinion:
            # A sync in the top file has run once already, and our caller holds the lock.
            self.sync.close()
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(self.sync.close)

    def start(self, notify: bool, on_loop: bool) -> Any:
        """Sync, set the refresh off, and return as stock does."""
        # On 3008 a file client hangs at its second request if it is used from the daemon's loop.
        result = Deadline(0).run(self._run_stock, "the sync") if on_loop else self._run_stock()
        self._finish_sync()
        cause = "; ".join(self.sync.errors) or self.sync.withheld
        if cause:
            log.error("saltutil.%s deleted nothing: %s", self._name, cause)
        elif notify and self._steps():
            self._deadline.restart()  # without wait, the sync has no limit and uses up none
            try:
                if self._hand_over(on_loop):
                    return result
            except CommandExecutionError as exc:
                cause = str(exc)
                log.error("saltutil.%s cannot follow the refresh: %s", self._name, cause)
        self.fire_held_events()
        if notify:
            self.notify(cause)
        return result

    def wait(self, details: bool) -> Any:
        """Sync, refresh, and return once the change is live."""
        self._borrow_master()
        if self._name.startswith("sync_"):
            waiting_for = (
                f"the sync from {self.sync.source}, which is slow or down, or for another sync "
                "on this minion. Nothing was deleted"
            )
            result = self._deadline.run(self._run_stock, waiting_for)
        else:
            result = self._run_stock()
        # Reach the hook while its files exist. Otherwise, never make the daemon wait for our lock.
        if self._steps() and self.sync.uninstalls:
            self._connect()
        self._finish_sync()
        if self.sync.errors:
            raise CommandExecutionError("; ".join(self.sync.errors) + ". Nothing was deleted")
        answers: list[Message] = []
        changes: list[Message] = []
        if self._steps():
            answers, changes = self._refresh(self._connect(), details)
        # Only now, so that the next call starts from the pillar that this one has refreshed.
        if self.sync.withheld:
            raise CommandExecutionError(self.sync.withheld)
        if not details:
            return result
        changed = self._changed(changes)
        return {
            # Not "result": Salt would take an empty list of synced modules for a failure.
            "return": result,
            "seconds": round(self._deadline.elapsed, 3),
            "changed": changed,
            "synced": self.sync.synced,
            "removed": self.sync.removed,
            "masters": {a["name"]: {k: a[k] for k in ("outcome", "cause")} for a in answers},
        }

    def fire_held_events(self) -> None:
        held, self._held = self._held, {}
        if held and not self._no_daemon and not fire(self._opts, held.items()):
            log.debug("No minion daemon took the events of saltutil.%s", self._name)

    def notify(self, cause: str | None) -> None:
        event = protocol.master_event(self._opts["id"], f"saltutil.{self._name}", cause)
        if self._job.in_daemon:
            sent = fire(self._opts, [("fire_master", event)])
        else:
            send = functools.partial(self._send_to_master, event)
            try:
                sent = Deadline(max(self._deadline.left, 1)).run(send, "the master")
            except SaltException as exc:
                log.error("Sending %s: %s", event["tag"], exc)
                return
        if not sent:
            log.error("Could not send %s to the master", event["tag"])

    def _send_to_master(self, event: Message) -> bool:
        if "event.fire_master" not in self._functions:
            return False
        return bool(self._functions["event.fire_master"](event["data"], event["tag"]))

    def _run_stock(self) -> Any:
        def hold(data: Message, tag: str) -> bool:
            self._held[tag] = data
            return True

        def highstate(*args: Any, **kwargs: Any) -> Any:
            if self._pillar.get("_errors"):
                self.sync.doubt = BROKEN_PILLAR
            return checked_highstate(
                self.sync.source.client, self.sync.errors.append, *args, **kwargs
            )

        extmods = Overlay(salt.utils.extmods, sync=self.sync.sync_form)
        try:
            return self._stock(
                __salt__=collections.ChainMap({"event.fire": hold}, self._functions),
                salt=Overlay(
                    salt,
                    utils=Overlay(salt.utils, extmods=extmods),
                    state=Overlay(salt.state, HighState=highstate),
                ),
            )
        finally:
            self.sync.source.close()
            if self.sync.errors or self.sync.doubt:
                # Or this job's next sync would trust these environments, and delete by them.
                self._context.pop(TOP_ENVS_KEY, None)

    def _finish_sync(self) -> None:
        if self._job.highstate is not None and not self.sync.errors and self.sync.has_surplus:
            self.sync.doubt = second_opinion(self._job.highstate)
        self.sync.prune()
        self.sync.close()

    def _steps(self) -> list[str]:
        steps = list(self._held)
        # Some stock syncs refresh nothing, or too little to make their files live.
        if self.sync.forms and not self._files_only and protocol.MODULES not in steps:
            steps.append(protocol.MODULES)
        return steps

    def _request(self, **extra: Any) -> Message:
        return {
            "steps": self._steps(),
            "clean_cache": bool(self._held.get(protocol.PILLAR, {}).get("clean_cache")),
            # Stock only deletes the grains cache, which another process can write again.
            "force_refresh": self._name == "refresh_grains" or "grains" in self.sync.forms,
            # Even if this sync changed nothing: an earlier one may have, without waiting.
            "new_code": self._name == "refresh_modules" or bool(self.sync.forms),
            **extra,
        }

    def _borrow_master(self) -> None:
        """An engine starts before the minion connects, so its options hold no master's address."""
        opts = self._opts
        if (
            "master_uri" not in opts
            and opts["file_client"] != "local"
            and (link := self._connect())
        ):
            opts.update(link.master_address())

    def _connect(self) -> Link | None:
        if self._link is not None:
            return self._link
        try:
            link = Link(self._opts, self._deadline)
        except NoDaemon as exc:
            self._no_daemon = True
            if self._job.in_daemon:
                raise CommandExecutionError(
                    "the minion daemon that started this job is gone, or its sockets in "
                    f"{self._opts['sock_dir']} are; restart the minion"
                ) from exc
            return None
        self.cleanup.callback(link.close)
        link.knock()
        self._link = link
        return link

    def _hand_over(self, on_loop: bool) -> bool:
        """Leave the refresh, and telling the master, to the hook. False without a daemon."""
        request = self._request(notify=f"saltutil.{self._name}")
        if on_loop:  # loading saltutil.py here has installed the hook
            return fire(self._opts, [(protocol.REQUEST, stamped(request))])
        link = self._connect()
        if link is not None:
            link.request(request)
        return link is not None

    def _refresh(self, link: Link | None, details: bool) -> tuple[list[Message], list[Message]]:
        request, job = self._request(details=details), self._job
        pillar = protocol.PILLAR in request["steps"]
        if link is None and pillar and not job.goes_on and self._pillar.get("_errors"):
            # A lone salt-call compiled its pillar as it started. This sync may have mended it.
            job.go_on()
        # Ahead of the daemon: the master targets by the pillar that it compiled last.
        if job.goes_on or (link is None and request["force_refresh"]):
            self._fetch_grains(request)
        if job.goes_on and pillar:
            self._fetch_pillar(request, link)
        answers = []
        if link is not None:
            link.request(request)
            self._held = {}
            answers = link.outcomes(job.origin)
        for answer in answers:
            if answer["outcome"] != protocol.FRESH:
                log.warning("Master %s was left out: %s", answer["name"], answer["cause"])
        changes = job.apply()
        if answers:  # the daemon annotates its schedule, so only it can tell a real change
            changes = [
                {**c, "pillar": [k for k in c["pillar"] if k != "schedule"]} for c in changes
            ]
        return answers, [*changes, *(answer["changed"] for answer in answers)]

    def _fetch_grains(self, request: Message) -> None:
        self._deadline.run_here(
            functools.partial(self._job.fetch_grains, request),
            "this job's grains. The minion's refresh may still land",
        )

    def _fetch_pillar(self, request: Message, link: Link | None) -> None:
        self._deadline.run(
            functools.partial(self._job.fetch_pillar, request["clean_cache"]),
            f"this job's pillar from {self.sync.source}, which is slow or down. The minion's "
            "refresh may still land",
            link.check if link else None,
        )

    def _changed(self, changes: list[Message]) -> dict[str, list[str]]:
        pillar, grains = (
            {key for change in changes for key in change.get(kind, ())}
            for kind in ("pillar", "grains")
        )
        if grains:
            try:
                grains -= self._deadline.run_here(self._volatile_grains, "the grains")
            except CommandExecutionError as exc:  # the refresh itself is live
                log.warning("Reporting all grains that differ, volatile ones too: %s", exc)
        return {"pillar": sorted(pillar), "grains": sorted(grains)}

    def _volatile_grains(self) -> set[str]:
        """Name the grains that differ on every read: a second apart, so that clocks show."""
        first = snapshot({"grains": self._job.read_grains(force=True)})
        time.sleep(1)
        second = snapshot({"grains": self._job.read_grains(force=True)})
        return set(changed_keys(first, second)["grains"])
