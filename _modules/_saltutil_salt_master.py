"""What a job asks of the master: pillars, the top file's environments, and answers about files."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import logging
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import salt.channel.client
import salt.fileclient
import salt.pillar
import salt.state
import salt.utils.dictupdate
import salt.utils.url
from salt.exceptions import CommandExecutionError, SaltException, SaltRenderError
from salt.utils.asynchronous import SyncWrapper

from ._saltutil_core_changes import PROCESS_GRAINS, differs
from ._saltutil_core_faults import Failure, pillar_fault
from ._saltutil_core_protocol import Grains, Opts, Pillar
from ._saltutil_core_timebox import with_com
from ._saltutil_salt_contract import RELEASE
from ._saltutil_salt_grains import Settling
from ._saltutil_salt_loader import Overlay, copy_opts
from ._saltutil_salt_minion import gen
from ._saltutil_salt_stack import Choice, View

log = logging.getLogger(__name__)

BROKEN_PILLAR = "the pillar had errors when the top file chose the environments"
SERVER_ERROR = "the file server reported an error; see its log"

# A master has no bulk request for hashes, and a channel carries one request at a time.
_MAX_CHANNELS = 4
_REQUESTS_PER_CHANNEL = 8
# It marks a thread, because the code that looks for it may be another tree's copy of this file.
_REREADING = "saltutil_wait_rereads_the_top_file"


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
            if last.get("_errors") and not clean_cache:
                # The master caches render errors too, so this one may have been mended.
                last = _compile(own, clean_cache=True)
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


# The top file. Salt takes one that fails to download or render for none at all, and a sync would
# then delete the modules of the environments that it names.


class Top(NamedTuple):
    """The environments that the top file chooses for a sync."""

    environments: list[str]
    fault: str | None = None  # If there is one, the environments may be too few.


def read_top(opts: Opts, pillar: Pillar, client: salt.fileclient.Client) -> Top:
    """Read the top file by *pillar* and by the grains in *opts*."""
    faults: list[str] = []
    checked = _checked(client, faults)
    arguments: dict[str, object] = {"initial_pillar": pillar}
    # Before 3006.5 it makes a client of its own, and ours has to take that one's place.
    if "file_client" in inspect.signature(salt.state.HighState).parameters:
        arguments["file_client"] = checked
    with (
        salt.state.HighState(copy_opts(opts), **arguments) as highstate,
        _using(highstate, checked),
    ):
        matches = _top_matches(highstate, faults, always=False)
    return Top(list(matches) or ["base"], "; ".join(faults) or None)


def recheck_top_file(choice: Choice) -> str | None:
    """Read a running highstate's top file again. Say why its environments may be too few."""
    highstate = choice.highstate
    if highstate.opts["pillar"].get("_errors"):
        return BROKEN_PILLAR
    faults: list[str] = []
    try:
        with _using(highstate, _checked(highstate.client, faults)), rereading():
            matches = _top_matches(highstate, faults, always=True)
    except SaltException as exc:
        return f"a second read of the top file raised {type(exc).__name__}"
    for saltenv in highstate.matches_whitelist(matches, choice.whitelist):
        if saltenv not in choice.environments:
            faults.append(f"the top file also names '{saltenv}'")
    return "; ".join(faults) or None


@contextlib.contextmanager
def _using(highstate: salt.state.HighState, client: Overlay) -> Iterator[None]:
    own = highstate.client
    highstate.client = client
    try:
        yield
    finally:
        highstate.client = own


@contextlib.contextmanager
def rereading() -> Iterator[None]:
    """Mark a second read of the top file. A sync that its Jinja calls has run already."""
    marks = vars(threading.current_thread())
    marks[_REREADING] = True
    try:
        yield
    finally:
        del marks[_REREADING]


def is_rereading() -> bool:
    return hasattr(threading.current_thread(), _REREADING)


def _top_matches(
    highstate: salt.state.HighState, faults: list[str], always: bool
) -> Mapping[str, object]:
    """Match the top file. A highstate *always* asks master_tops; a sync only if it has a top."""

    def get_tops(*args: object, **kwargs: object) -> object:
        try:
            return highstate.get_tops(*args, **kwargs)
        except SaltRenderError:
            # The error's own text is left out, because it may quote pillar. Salt logs it.
            faults.append("the top file failed to render; see the minion log")
            raise

    try:
        top = type(highstate).get_top(Overlay(highstate, get_tops=get_tops))
        if not top and not always:
            return {}
        matches: Mapping[str, object] = highstate.top_matches(top)
        return matches
    except (AttributeError, LookupError, TypeError, ValueError):
        # Salt does not check the top file's shape before it relies on it.
        log.exception("The top file is malformed")
        faults.append("the top file is malformed: each target needs a list of SLS names")
    return {}


def _checked(client: salt.fileclient.Client, faults: list[str]) -> Overlay:
    """Stand in for *client*, and add to *faults* each failure that it passes off as no file."""

    def cache_file(url: str, saltenv: str = "base", *args: object, **kwargs: object) -> object:
        cached = client.cache_file(url, saltenv, *args, **kwargs)
        if not cached and url.startswith("salt://"):
            path = salt.utils.url.parse(url)[0]
            if not confirms_absence(client, path, saltenv):
                faults.append(download_error(path, saltenv))
        return cached

    def envs() -> object:
        answer = client.envs()
        if not isinstance(answer, list):
            faults.append(SERVER_ERROR)
        return answer

    return Overlay(client, cache_file=cache_file, envs=envs)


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
