"""The private parts of Salt that both sides rely on, and where its release lines differ."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import salt.loader
import salt.loader.lazy
import salt.minion
import salt.payload
import salt.transport
import salt.utils.event

# 3006 runs on its own copy of tornado, although the real one may be installed beside it.
gen: Any = sys.modules[
    "salt.ext.tornado.gen" if "salt.ext.tornado.gen" in sys.modules else "tornado.gen"
]

# Where stock saltutil remembers, for the rest of a job, which environments the top file chose.
TOP_ENVS_KEY = "saltutil._top_file_envs"

HOOKED_METHODS = ("handle_event", "pillar_refresh", "pillar_schedule_refresh")

for _name in (*HOOKED_METHODS, "module_refresh", "matchers_refresh", "beacons_refresh"):
    if not hasattr(salt.minion.Minion, _name):
        raise ImportError(f"this Salt has no Minion.{_name}")


class Overlay:
    """Stand in for an object, with some attributes replaced for this one user of it."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _overlaid=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._overlaid, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._overlaid, name, value)


def installed_hook() -> Any:
    """Return the hook in this process, of any release. A forked job has its daemon's."""
    return getattr(salt.minion.Minion.handle_event, "saltutil_wait", None)


def bus_address(opts: Any) -> str | tuple[str, int]:
    """Ask Salt where the minion publishes its events: a socket path, or a host and port."""
    if hasattr(salt.transport, "ipc_publish_server"):
        server = salt.transport.ipc_publish_server("minion", opts)
        server.close()
        address: str | tuple[str, int] = server.pub_path or (server.pub_host, server.pub_port)
        return address
    with salt.utils.event.get_event("minion", opts=opts, listen=False) as event:
        uri: str | int = event.puburi
    return ("127.0.0.1", uri) if isinstance(uri, int) else uri


def pack_event(tag: str, data: dict[str, Any]) -> bytes:
    """Serialise an event the way that ``Minion.handle_event`` receives it."""
    body: bytes = salt.payload.dumps(data, use_bin_type=True)
    return f"{tag}{salt.utils.event.TAGEND}".encode() + body


def publish_directly(manager: Any, tag: str, data: dict[str, Any]) -> bool:
    """Hand an event to the daemon's own publisher. False where Salt keeps that out of reach.

    Firing it would block the daemon's loop while it connects to itself.
    """
    stamp = datetime.datetime.now(datetime.timezone.utc).replace(tzinfo=None).isoformat()
    package = pack_event(tag, {**data, "_stamp": stamp})
    publisher: Any = getattr(manager, "event_publisher", None)
    if hasattr(publisher, "publish_payload"):
        gen.convert_yielded(publisher.publish_payload(package))
        return True
    return hasattr(publisher, "handle_publish") and bool(publisher.handle_publish(package, None))


def copy_opts(opts: Any) -> Any:
    """Copy options shallowly. 3008's own ``copy`` rebuilds all of pillar, and can fail at it."""
    return opts.from_parent(opts) if hasattr(opts, "from_parent") else dict(opts)


def is_loader(candidate: object) -> bool:
    return isinstance(candidate, salt.loader.lazy.LazyLoader)


def linked_loaders(roots: Iterable[Any]) -> Iterator[Any]:
    """Yield *roots* and the loaders behind their dunders, but for the proxy's live connection."""
    seen, pending = set(), list(roots)
    while pending:
        loader = pending.pop()
        if is_loader(loader) and loader.tag != "proxy" and id(loader) not in seen:
            seen.add(id(loader))
            pending.extend(loader.pack.values())
            yield loader


def rebind(loader: Any, data: dict[str, Any]) -> None:
    """Give a loader new ``pillar`` or ``grains``. The old dicts may be shared, so they stay."""
    for key, value in data.items():
        loader.opts[key] = loader.pack[f"__{key}__"] = value


def unload(loader: Any) -> None:
    """Make a loader read its modules from disk again, the next time each one is used."""

    class Functions(dict[str, Any]):
        # A caller may hold on to __salt__["x.y"], which reads this dict without loading.
        def __missing__(self, name: str) -> Any:
            loader._load(name)
            if name not in self:
                raise KeyError(name)
            return self[name]

    with loader._lock:
        # Salt puts this one and the providers in by hand, so no file would bring them back.
        kept = {name: func for name, func in loader._dict.items() if name == "sys.reload_modules"}
        loader._dict = Functions(kept)
        loader.loaded = False
        for record in (loader.loaded_files, loader.loaded_modules, loader.missing_modules):
            record.clear()
        loader._refresh_file_mapping()
    providers = loader.opts.get("providers")
    if loader.tag == "module" and isinstance(providers, Mapping):
        for alias, module in providers.items():
            for name, function in salt.loader.raw_mod(loader.opts, str(module), loader).items():
                loader._dict[f"{alias}.{name.rpartition('.')[2]}"] = function
