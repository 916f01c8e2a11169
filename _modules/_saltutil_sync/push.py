"""What one run of a stock ``sync_*`` function would change on this minion.

The stock function decides which module types to sync, and what to refresh afterwards. It runs with
our sync in place of ``salt.utils.extmods.sync``, and with our careful reading of the top file.

With the option ``saltutil.stock_sync``, Salt's sync stays in place. That changes the live files at
once, so nothing is left to judge beforehand, or to install.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection
from typing import Any

import salt.utils
import salt.utils.extmods

from .. import _saltutil_compat as compat
from .. import _saltutil_expect as expect
from .._saltutil_call import Call, Plan
from .._saltutil_child import Deadline
from .._saltutil_data import Opts
from .._saltutil_errors import Fault, source_name
from .._saltutil_imports import form_of
from .._saltutil_job import TOP_ENVS_KEY
from .._saltutil_overlay import Overlay, copy_opts
from .engine import Sync, environments
from .files import live_files, module_names
from .judge import Judge
from .record import (
    has_users_files,
    held_baseline,
    note_good_sync,
    note_guard,
    recorded_baseline,
    write_record,
)
from .server import FileServer, sees_file_server
from .top import BROKEN_PILLAR, Top, is_rereading, read_top, recheck_top_file
from .wanted import functions_to_come, wanted_paths
from .workspace import Workspace

log = logging.getLogger(__name__)


class Push(contextlib.ExitStack):
    """One plan of *call*. *environments*, if given, stand in for those of the top file."""

    def __init__(self, call: Call, environments: list[str] | None = None) -> None:
        super().__init__()
        settings = call.settings
        self.plan: Plan
        self.sync: Sync
        self.top = Top(environments) if environments else None  # If the top file chooses them.
        self.doubt: str | None = None  # Why they may be too few to delete by.
        self.digests: dict[str, str] = {}  # Of each synced environment, if a rollout has asked.
        self.is_undone = False  # It was installed, and the old files are back.
        self.lacks_record = False  # It is a rollout's sync, on a minion that should have one.
        self._call = call
        self._opts = call.opts
        self._is_stocks = settings.runs_stocks_sync
        self._is_ours = call.invocation.syncs and not self._is_stocks
        self._is_recorded = settings.served is not None and not settings.stock_sync
        self.is_guarded = settings.is_guarded and self._is_ours
        self._server = FileServer(call.opts, trusts_hashes=not settings.wait)
        self._server.trusts_helpers_digest = call.job.is_highstates_sync
        deadline = call.deadline if settings.wait else None
        self._workspace = Workspace(call.opts["extension_modules"], deadline)
        self._held: list[str] = []  # The synced files, as they were before the plan.

    def make_plan(self, is_repeat: bool = False) -> None:
        call = self._call
        settings = call.settings
        if call.invocation.syncs and not sees_file_server(self._opts):
            self._opts["clean_dynamic_modules"] = False
        if self._is_ours:
            note_guard(self._opts, bool(settings.keep))
            self.callback(self._workspace.close)
            self._workspace.open()
        if settings.wait or self.is_guarded:
            self._held = list(live_files(self._workspace.folder))
        if settings.served and not is_repeat:  # A repeat waits for something newer than those.
            self._server.known_digests = settings.served

        if settings.wait and call.invocation.syncs:
            call.invocation.context.pop(TOP_ENVS_KEY, None)
            source = f"the sync from {source_name(self._opts)}, which is slow or down"
            call.deadline.run(self._ask_the_server, source)
        elif settings.on_loop:
            # On 3008 a file client on the daemon's loop hangs at its second request.
            Deadline(0).run(self._ask_the_server, "the sync")
        else:
            self._ask_the_server()

        # No module type may mean a sync that went past us.
        compat.confirm(compat.SYNCS_ARE_OURS, self.sync.forms or not call.invocation.syncs)
        if settings.wait and any(path.startswith("resources/") for path in self.sync.writes):
            compat.require(compat.RESOURCES)
        if self._is_stocks:
            self.sync.removed = module_names(
                [*{*self._held} - {*live_files(self._workspace.folder)}]
            )
        if self._spares_by_doubt and settings.waits_by_option:
            log.warning("Modules that look stale are kept for now: %s", self.doubt)
        if self.top and not self.doubt and not self.sync.errors and not settings.wait:
            call.invocation.context[TOP_ENVS_KEY] = self.top.environments

    @property
    def faults(self) -> list[Fault]:
        """Say what keeps this sync from being whole."""
        faults = list(self.sync.errors)
        if self.top and self.top.fault:
            faults.insert(0, self.top.fault)
        elif self._spares_by_doubt and not self._call.settings.waits_by_option:
            faults.append(f"modules that look stale were kept: {self.doubt}. Call again")
        return [Fault(text) for text in faults]

    @property
    def _spares_by_doubt(self) -> bool:
        return bool(self.doubt and self.sync.surplus and not self.sync.errors)

    @property
    def suspects_top_file(self) -> bool:
        """Tell whether the top file may have chosen wrongly for lack of new grains or pillar."""
        return self.top is not None and bool(self.doubt or self.sync.unknown_saltenvs)

    @property
    def has_copied(self) -> bool:
        """Tell whether Salt's own sync has changed the live files already."""
        return self._is_stocks and bool(self.sync.synced or self.sync.removed)

    def judge(self) -> Judge:
        """Return a judge with the code as it would be, and with what that is measured against."""
        tree = self._call.tree.at(self.sync.build_tree())
        baseline = None
        if self._is_recorded:
            baseline = recorded_baseline(self._opts, self.sync, tree.folder)
            self.lacks_record = baseline is None and has_users_files(self._held)
        if baseline is None:
            arriving = self.sync.synced if self._is_stocks else self.sync.arriving
            baseline = held_baseline(self._opts, self.sync, arriving, self._held, "modules")
        return Judge(tree, self.sync.forms, baseline._replace(in_rollout=self._is_recorded))

    def install(self, whole_or_not_at_all: bool) -> list[Fault]:
        """Change the files. Return what has gone wrong in that."""
        if not self._is_ours:
            return []
        earlier = len(self.sync.errors)
        if whole_or_not_at_all:
            self.sync.back_up()
        self.sync.install()
        faults = [Fault(error) for error in self.sync.errors[earlier:]]
        # With a file missing from it, this is not the code that was judged.
        if faults and whole_or_not_at_all:
            self.undo()
        return faults

    def undo(self) -> None:
        self.is_undone = self.sync.undo() if self.sync.changed_modules else not self.has_copied

    def note_success(self, working: Collection[str] = ()) -> None:
        """Leave for later syncs what they need to know of this one, which has gone well."""
        if not self.sync.forms or self.sync.errors:
            return
        note_good_sync(self._opts, self.sync.forms, self._call.invocation.name == "sync_all")
        if self._is_recorded:
            write_record(self._opts, self.sync, working)

    def _ask_the_server(self) -> None:
        """Make the plan. This may run in a thread that is left behind, so it changes no live file.

        Only with ``saltutil.stock_sync`` does it, and that goes on copying after a timeout.
        """
        call = self._call
        settings = call.settings
        wanted: list[str] = []
        with contextlib.closing(self._server):
            if settings.wait and call.invocation.syncs:
                self._server.want_fresh_lists()
            self._run_stock(wanted)
            # Each file that comes by its name may in turn name others.
            while unlisted := self._unlisted(wanted):
                wanted += unlisted
                self._run_stock(wanted)
            if self._is_recorded and not self.sync.errors:
                self.digests = {env: self._server.digest(env) for env in self.sync.saltenvs}
        if call.job.choice and self.sync.removals:  # A highstate has chosen the environments.
            self.doubt = recheck_top_file(call.job.choice)
        self.sync.may_delete = not self.doubt

    def _run_stock(self, wanted: Collection[str]) -> None:
        settings = self._call.settings
        # A waiting call finds syntax errors, among all others, when it loads the modules.
        check_syntax = settings.notify and not settings.wait and not settings.forces
        self.sync = Sync(self._opts, self._server, self._workspace, wanted, check_syntax)
        extmods = Overlay(salt.utils.extmods, sync=self._sync_form)
        replaced: dict[str, object] = {
            "salt": Overlay(salt, utils=Overlay(salt.utils, extmods=extmods))
        }
        if self._is_ours:
            # It would delete that cache at once. It is for the install to do so.
            replaced["__opts__"] = copy_opts(self._opts, grains_cache=False)
            replaced["_get_top_file_envs"] = self._top_file_environments
        self.plan = self._call.run_stock(**replaced)

    def _sync_form(self, opts: Opts, form: str, **arguments: Any) -> tuple[list[str], bool]:
        """Stand in for ``salt.utils.extmods.sync``. It tells whether the files have changed."""
        if is_rereading():
            return [], False
        if self._is_ours:
            return self.sync.plan(form, **arguments), False
        if self._call.settings.wait:  # This renews the master's list, which Salt's sync then gets.
            for saltenv in environments(arguments.get("saltenv")):
                self._server.listing(saltenv)
        synced, touched = salt.utils.extmods.sync(opts, form, **arguments)
        self.sync.forms.append(form)
        self.sync.synced += synced
        return synced, touched

    def _unlisted(self, asked_for: Collection[str]) -> list[str]:
        """Name the files that a judged push refers to, and that the master serves unlisted."""
        call = self._call
        sync = self.sync
        is_judged = call.settings.wait or (self.is_guarded and sync.writes)
        if not self._is_ours or not is_judged or sync.errors:
            return []
        expected = expect.synced_names(call.settings.expect)
        used = functions_to_come(call.job)
        paths = wanted_paths(self._opts, sync.served, expected, used, sync.new_sources())
        new = [path for path in paths if path not in asked_for and form_of(path[1:]) in sync.forms]
        return [path for env in sync.saltenvs for path in self._server.serves_by_name(env, new)]

    def _top_file_environments(self) -> object:
        invocation = self._call.invocation
        if TOP_ENVS_KEY in invocation.context:
            return invocation.context[TOP_ENVS_KEY]
        if self.top is None:
            # By "get": at the first pillar[key], 3008 makes a deep copy of all of it.
            pillar = {key: invocation.pillar.get(key) for key in invocation.pillar}
            self.top = read_top(self._opts, pillar, self._server.client)
            self.doubt = BROKEN_PILLAR if pillar.get("_errors") else self.top.fault
            may_move = self._call.settings.wait and self.top.depends_on
            if may_move and self._server.environments() == ["base"]:
                self.top = self.top._replace(depends_on=frozenset())  # There is nowhere to go.
        return self.top.environments
