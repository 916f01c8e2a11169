"""Requests to the master's file server for which Salt's client has no public method."""

from __future__ import annotations

from collections.abc import Mapping

import salt.channel.client
import salt.fileclient
from salt.utils.asynchronous import SyncWrapper

from ._saltutil_core_data import Opts
from ._saltutil_salt_release import gen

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
        # A channel takes the loop that is running, which here is the client's own. Salt keeps one
        # session for each loop, so these need not sign in or parse the minion's key again.
        extra = [salt.channel.client.AsyncReqChannel.factory(client.opts) for _ in range(width - 1)]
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
