"""Requests to the master for which Salt's blocking clients have no public method."""

from __future__ import annotations

from collections.abc import Mapping

import salt.channel.client
import salt.fileclient
import salt.pillar
from salt.utils.asynchronous import SyncWrapper

from ._saltutil_core_types import Grains, Opts, Pillar
from ._saltutil_salt_loader import copy_opts
from ._saltutil_salt_minion import gen

# A master has no bulk request for hashes, and a channel carries one request at a time.
_MAX_CHANNELS, _REQUESTS_PER_CHANNEL = 4, 8


def compile_pillar(
    opts: Opts, grains: Grains, clean_cache: bool, override: Pillar | None = None
) -> Pillar:
    own = copy_opts(opts)
    # A masterless compile would merge the old pillar in, removed keys and all.
    own.update(grains=grains, pillar={})
    # Only the asynchronous client can ask the master to clear its pillar cache.
    client = SyncWrapper(
        salt.pillar.get_async_pillar,
        args=(own.copy(), grains, own["id"], own["saltenv"]),  # type: ignore[attr-defined]
        kwargs={
            "pillar_override": override,
            "pillarenv": own.get("pillarenv"),
            "clean_cache": clean_cache,
        },
        async_methods=["compile_pillar"],
        close_methods=["destroy"],
    )
    try:
        pillar: Pillar = client.compile_pillar()
    finally:
        client.close()
    return pillar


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
            while not errors and (item := next(pending, None)):
                answers[item[0]] = await channel.send(item[1])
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
