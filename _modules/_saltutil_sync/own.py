"""Which synced files are saltutil-wait's own.

Salt's loader loads ``saltutil.py`` and the states. The other files are *helpers*, which it passes
over because their names start with an underscore. ``saltutil.py`` has to work without its helpers,
so it repeats the little of this that it needs.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

# These are paths on the file server.
SALTUTIL = "_modules/saltutil.py"
_STATES = "_states/saltutil_refresh.py"
LISTS_MODULE = "_fileserver/saltutil_lists.py"  # It is for the master alone.

# Shows that our files are on a minion without a sync having brought them: a rollout has copied
# them there, or clear_cache has spared them. The next sync deletes it, as it is not served.
UNSYNCED_MARK = "modules/.unsynced"


def is_own(path: str) -> bool:
    """Tell whether a path on the file server is one of the files that minions get from us."""
    return path in (SALTUTIL, _STATES) or is_helper(path)


def comes_with_install(path: str) -> bool:
    """Tell whether the installer puts a served file on the master, as it does the runner."""
    return path in (SALTUTIL, LISTS_MODULE) or is_helper(path)


def is_helper(path: str) -> bool:
    return path.startswith("_modules/_saltutil_") and path.endswith(".py")


def helpers_digest(helpers: Mapping[str, bytes]) -> str:
    """Digest the content of all helpers, which are given by their paths below ``_modules``."""
    digest = hashlib.sha256()
    for name in sorted(helpers):
        digest.update(name.encode() + hashlib.sha256(helpers[name]).digest())
    return digest.hexdigest()


def stated_digest(saltutil: bytes) -> str | None:
    """Return the digest of the helpers that the source of a ``saltutil.py`` was released with."""
    found = re.search(rb'^_HELPERS_DIGEST = "(\w+)"', saltutil, re.MULTILINE)
    return found[1].decode() if found else None
