"""What all the steps of one call share: its deadline, its job, and its link to the daemon."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING

from salt.exceptions import CommandExecutionError

from ._saltutil_core_deadline import Deadline
from ._saltutil_job_bus import NoDaemon
from ._saltutil_job_link import Link
from ._saltutil_job_stock import StockRun
from ._saltutil_job_update import Job
from ._saltutil_sync_source import source_name

if TYPE_CHECKING:
    from .saltutil import Invocation


class Session(contextlib.ExitStack):
    def __init__(self, invocation: Invocation) -> None:
        super().__init__()
        self.invocation, self.settings, self.opts = invocation, invocation.settings, invocation.opts
        self.deadline = Deadline(self.settings.timeout)
        self.job = Job(self.opts, invocation.proxy, self.deadline)
        self._hooked = False

    @functools.cached_property
    def daemon(self) -> Link | None:
        """Return the link to the daemon, which may have no hook yet, or None without a daemon."""
        try:
            link = Link(self.opts, self.deadline)
        except NoDaemon as exc:
            if self.job.caller.in_daemon:
                raise CommandExecutionError(
                    "the minion daemon that started this job is gone, or its sockets in "
                    f"{self.opts['sock_dir']} are; restart the minion"
                ) from exc
            return None
        self.callback(link.close)
        return link

    def connect(self) -> Link | None:
        """Return a link that the hook has greeted, or None without a daemon."""
        if self.daemon is not None and not self._hooked:
            self.daemon.ensure_hook(self._check_grains)
            self._hooked = True
        return self.daemon

    def borrow_master(self) -> None:
        """Lend an engine a master's address. It starts before the minion connects, without one."""
        lacks_one = "master_uri" not in self.opts and self.opts["file_client"] != "local"
        if lacks_one and (link := self.connect()):
            self.opts.update(link.master_address())

    def stock_run(self, folder: str | None = None) -> StockRun:
        run = StockRun(self.invocation, folder)
        self.callback(run.sync.close)
        return run

    def in_time(self, run: StockRun) -> object:
        """Return the result of *run*, or raise at the deadline."""
        if not self.invocation.syncs:
            return run.run()
        return self.deadline.run(
            run.run,
            f"the sync from {source_name(self.opts)}, which is slow or down, or for another sync "
            "on this minion",
        )

    def _check_grains(self) -> None:
        # A daemon without the hook is about to reread its grains, and would take broken ones.
        if self.settings.wait and self.settings.keep is not False:
            self.job.read_grains(force=False)
