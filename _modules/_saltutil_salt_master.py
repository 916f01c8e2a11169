"""What a job asks of the master: pillars, and answers about files."""

from __future__ import annotations

import importlib
import logging
import types
from collections.abc import Callable, Mapping
from typing import NamedTuple

import salt.channel.client
import salt.fileclient
import salt.pillar
import salt.state
import salt.utils.dictupdate
import salt.utils.url
from salt.exceptions import CommandExecutionError, SaltException
from salt.utils.asynchronous import SyncWrapper

from ._saltutil_core_changes import PROCESS_GRAINS, differs
from ._saltutil_core_faults import Failure, pillar_fault
from ._saltutil_core_protocol import Grains, Opts, Pillar
from ._saltutil_core_timebox import with_com
from ._saltutil_salt_contract import RELEASE
from ._saltutil_salt_grains import Settling
from ._saltutil_salt_loader import copy_opts
from ._saltutil_salt_minion import gen
from ._saltutil_salt_stack import View

log = logging.getLogger(__name__)

SERVER_ERROR = "the file server reported an error; see its log"

# A master has no bulk request for hashes, and a channel carries one request at a time.
_MAX_CHANNELS = 4
_REQUESTS_PER_CHANNEL = 8


def has_master(opts: Opts) -> bool:
    return opts["file_client"] != "local" or bool(opts.get("use_master_when_local"))


def source_name(opts: Opts) -> str:
    if opts["file_client"] == "local":
        return "the local file server"
    return f"master {opts['master']}"


# Pillars.


class Compiled(NamedTuple):
    """The pillars that were compiled from one set of grains."""

    grains: Grains
    pillars: list[Pillar]  # One for each view.
    last: Pillar  # Before 3008.7 the master targets by this one, until it compiles again.


def grains_for_job(grains: Grains, opts: Opts) -> Grains:
    """Let the job keep the grains that describe its process.

    New ones would reach the master, and come back as a change in any pillar that echoes them.
    """
    held = opts.get("grains") or {}
    return {**grains, **{name: held[name] for name in PROCESS_GRAINS if name in held}}


def settle(
    opts: Opts, settling: Settling, compile_from: Callable[[Grains], Compiled], lenient: bool
) -> Compiled:
    """Compile until the grains agree with the first view's pillar. Raise unless all is whole."""
    compiled = compile_from(grains_for_job(settling.reading.grains, opts))
    while settling.needs_another_compile(compiled.pillars[0]):
        compiled = compile_from(grains_for_job(settling.reading.grains, opts))
    for pillar in compiled.pillars:
        if fault := pillar_fault(pillar, opts.get("pillar") or {}, lenient):
            raise Failure([fault])
    if settling.reading.fault:
        raise Failure([settling.reading.fault])
    return compiled._replace(grains=grains_for_job(settling.reading.grains, opts))


def compile_views(opts: Opts, grains: Grains, views: list[View], clean_cache: bool) -> Compiled:
    """Compile each view's pillar. Views with the same environments share one compile."""
    shared: dict[object, Pillar] = {}
    pillars = []
    last: Pillar = {}
    for view in views:
        own = copy_opts(opts, saltenv=view.saltenv, pillarenv=view.pillarenv)
        own["grains"] = {**grains, **view.roster_grains}
        environments = (view.saltenv, view.pillarenv)
        if environments not in shared:
            # Not with the override yet: a master that has no cached pillar would store it.
            last = _compile(own, clean_cache)
            shared[environments] = last
        pillar = _merged(own, shared[environments], view.override)
        if view.override and not pillar.get("_errors") and differs("pillar", view.held, pillar):
            # The difference may come of an external pillar, which reads the override. It is
            # safe to send now, because a master with a cache answers from that.
            last = _compile(own, clean_cache=False, override=view.override)
            pillar = _merged(own, last, view.override)
        pillars.append(pillar)
    return Compiled(grains, pillars, last)


def as_secret(opts: Opts, pillar: Pillar) -> Pillar:
    """Have 3008 guard a pillar that came from a child process, as it guards one from the master."""
    if (3008, 0) <= RELEASE < (3008, 7):
        # There it prints as asterisks.
        pillar = importlib.import_module("salt.utils.secret").hide(pillar)
    elif opts.get("pillar_mask_output") and RELEASE >= (3008, 7):
        # There it is kept out of the log.
        importlib.import_module("salt._logging.filters.pillar").register(pillar)
    return pillar


def _compile(opts: Opts, clean_cache: bool, override: Pillar | None = None) -> Pillar:
    # A masterless compile would merge the old pillar in, removed keys and all.
    own = copy_opts(opts, pillar={}).copy()  # type: ignore[attr-defined]

    async def compile_pillar() -> object:
        # Only the asynchronous client can ask the master to clear its pillar cache. It is made
        # on the running loop: in 3006.9 it would take up an earlier one, even if that is closed.
        with with_com():
            compiler = salt.pillar.get_async_pillar(
                own,
                opts["grains"],
                opts["id"],
                opts["saltenv"],
                pillar_override=override,
                pillarenv=opts["pillarenv"],
                clean_cache=clean_cache,
            )
            try:
                return await compiler.compile_pillar()
            finally:
                compiler.destroy()

    methods = {"compile_pillar": compile_pillar}
    client = SyncWrapper(types.SimpleNamespace, kwargs=methods, async_methods=[*methods])
    try:
        pillar: Pillar = client.compile_pillar()
    except SaltException as exc:
        raise CommandExecutionError(f"{source_name(opts)}: {exc}") from exc
    finally:
        client.close()
    return pillar


def _merged(opts: Opts, pillar: Pillar, override: Pillar | None) -> Pillar:
    """Merge a run's override in, as a state run does when it starts."""
    if not override:
        return pillar
    merged: Pillar = salt.utils.dictupdate.merge(
        pillar,
        override,
        strategy=opts.get("pillar_source_merging_strategy", "smart"),
        renderer=opts.get("renderer", "yaml"),
        merge_lists=opts.get("pillar_merge_lists", False),
    )
    return merged


# Requests about files for which Salt's client has no public method.


def download_error(path: str, saltenv: str) -> str:
    return f"{path} in saltenv '{saltenv}' failed to download intact"


def confirms_absence(client: salt.fileclient.Client, path: str, saltenv: str) -> bool:
    """Tell whether the file server says that it does not serve a file, as opposed to failing."""
    if isinstance(client, salt.fileclient.FSClient):
        found = client.channel.fs.find_file(path, saltenv)
    else:
        found = client.channel.send({"cmd": "_file_find", "path": path, "saltenv": saltenv})
    # After an exception, the master answers with an empty string.
    return isinstance(found, Mapping) and not found.get("path")


def send_all(client: salt.fileclient.Client, loads: list[dict[str, str]]) -> list[object]:
    """Send requests to the file server, several at a time. Return the answers in order."""
    wrapper = client.channel
    width = min(len(loads) // _REQUESTS_PER_CHANNEL, _MAX_CHANNELS)
    if width < 2 or not isinstance(wrapper, SyncWrapper):
        return [wrapper.send(load) for load in loads]
    answers: dict[int, object] = {}
    errors: list[Exception] = []
    pending = enumerate(loads)

    async def drain(channel: salt.channel.client.AsyncReqChannel) -> None:
        try:
            for index, load in pending:
                if errors:
                    return
                answers[index] = await channel.send(load)
        except Exception as exc:
            errors.append(exc)

    async def drain_all() -> None:
        # On the client's own loop they share its session, and its key is not parsed again.
        factory = salt.channel.client.AsyncReqChannel.factory
        extra = [factory(client.opts, io_loop=wrapper.io_loop) for _ in range(width - 1)]
        await gen.multi([drain(channel) for channel in (wrapper.obj, *extra)])
        for channel in extra:
            if hasattr(channel, "close_async"):
                await channel.close_async()
            else:
                channel.close()

    wrapper.obj.saltutil_wait = drain_all
    wrapper._wrap("saltutil_wait")()
    if errors:
        raise errors[0]
    return [answers[index] for index in range(len(loads))]
