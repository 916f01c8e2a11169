"""Adds ``rollout`` to Salt's ``saltutil`` runner.

The file has a name of its own, because one called ``saltutil.py`` would hide the stock runner.
The work is done by the package ``_saltutil_rollout`` beside it, which Salt's loader passes over.
"""

from __future__ import annotations

import hashlib
import importlib
import logging
import pathlib
import sys
import types
from typing import TYPE_CHECKING, Any

from salt.exceptions import SaltRunnerError

if TYPE_CHECKING:
    __opts__: dict[str, Any]
    __context__: dict[str, object]
    __salt__: dict[str, types.FunctionType]

__virtualname__ = "saltutil"

log = logging.getLogger(__name__)


def __virtual__() -> str:
    return __virtualname__


# The signature names nothing, for two reasons. salt-run exits 0 when an argument does not fit
# it. And a salt.runner state fills in any "saltenv" that it finds there, so the minions would
# ignore their top file and lose the modules of other environments.
def rollout(*args: object, **kwargs: object) -> dict[str, object]:
    """
    Make what was just pushed live on every targeted minion, or fail and say where it is not.

    Updates the file server and git_pillar, clears the file lists, syncs the master's own
    modules, and has each minion run a waiting ``saltutil.sync_all``.

    A caller other than ``salt-run`` or the master's reactor must be named in the master option
    ``saltutil.rollout_callers`` or ``saltutil.then_callers``.

    target
        The minions. Required; it can be given without its name.

    tgt_type : compound
        How to read the target.

    saltenv
        The environments whose modules the minions sync. By default, those of the top file. A state
        run in ``then`` takes it too, unless it names its own.

    batch : 50
        How many minions work at a time: a number, or a percentage of those that answer, such
        as ``10%``.

    timeout : 120
        Seconds for each minion's sync, or 0 for no limit.

    max_failures
        Start no more minions once this many have failed. By default, go on to the end.

    max_down : 0
        How many minions may miss the ping without failing the rollout: a number, or a percentage
        of those that are targeted.

    commit
        A commit's hash, or a list of them. A minion that takes an environment from that commit's
        repository, through gitfs or git_pillar, fails unless it is served the commit.

    expect
        One condition or a list, as for ``saltutil.sync_all``, that must hold on each minion.

    then
        A function, or a list with arguments as for ``module.run``, to run on each minion once
        it is live. One that fails or returns False fails the minion. A state run waits for
        one that is going on. Outside ``salt-run``, the master option ``saltutil.then_callers``
        must name the caller. Listing the master's own user there admits every caller whose name
        Salt has lost: schedules, ``peer_run`` and nested orchestrations.

    then_timeout : 0
        Seconds for each minion's ``then`` functions, or 0 for no limit.

    test : False
        Only report the pillar, grains and modules that would change. The master fetches, and has
        the pushed modules until the dry run ends.

    CLI Example:

    .. code-block:: bash

        salt-run saltutil.rollout 'web*' batch=50 max_failures=3
        salt-run saltutil.rollout 'web*' then=state.apply batch=10% max_failures=1
    """
    # Salt gives a job's tag and user only to the file that holds the first function of each runner.
    names = [name for name in __salt__ if name.startswith("saltutil.")]
    job = __salt__[names[0]].__globals__
    tag = job.get("__tag__")
    caller = str(job.get("__user__", "UNKNOWN"))
    opts = dict(__opts__)
    runner = _import("run")
    result: dict[str, object] = runner.run(opts, names, tag, args, kwargs, caller)
    # salt-run takes its exit code from the result, but a salt.runner state looks here.
    __context__["retcode"] = result["retcode"]
    if opts.get("__cli") == "salt-run" and "__jid_event__" in job:
        _outlive_the_master(job["__jid_event__"].event)
        _print_instead(job["__jid_event__"], runner.for_the_terminal(opts, result))
    return result


def _print_instead(events: Any, shown: dict[str, object]) -> None:
    """Salt stores, fires and prints one and the same result. Change only what it prints."""
    print_event = events.print_func
    if print_event:
        events.print_func = lambda tag, data: print_event(tag, {**data, "return": shown})


def _outlive_the_master(events: Any) -> None:
    """Salt fires the result before it prints it, and prints nothing if the master has died."""
    fire = events.fire_event

    def try_to_fire(data: object, tag: str) -> None:
        try:
            fire(data, tag)
        except Exception as exc:  # Each transport raises its own library's errors.
            log.warning("Could not fire %s: %s: %s", tag, type(exc).__name__, exc)

    events.fire_event = try_to_fire


def _import(name: str) -> types.ModuleType:
    """Import a file of the package, which goes by a name made from the files now on disk.

    Python never imports a name twice. An upgrade changes this one, so a process that lives on, such
    as the reactor, never runs stale code.
    """
    folder = pathlib.Path(__file__).with_name("_saltutil_rollout")
    files = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in folder.glob("*.py")]
    build = "_saltutil_rollout_" + hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()[:12]
    if build not in sys.modules:
        package = types.ModuleType(build)
        package.__path__ = [str(folder)]
        # Python remembers what the folder held, and would not find a file that is new.
        sys.path_importer_cache.pop(str(folder), None)
        sys.modules.setdefault(build, package)
    try:
        return importlib.import_module(f"{build}.{name}")
    except ImportError as exc:
        raise SaltRunnerError(
            f"saltutil.rollout in {folder} is incomplete or does not support this Salt ({exc}). "
            "Run 'python -m saltutil_wait install' on the master. If its extmod_whitelist has a "
            "list of runners, name each file of that folder there, as in _saltutil_rollout.run."
        ) from exc
