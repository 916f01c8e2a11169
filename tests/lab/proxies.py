"""Proxy minions whose plain calls wait."""

import shutil

from .daemons import REPO, SALT_LINE
from .routes import PIP_ROUTES


def started_proxy(lab, route, name, master, **config):
    proxy = lab.proxy(name, master, **{"saltutil.wait": True}, **config)
    # Stock 3008.4 hangs in a proxy's first sync, so there the override has to be in place already.
    if SALT_LINE >= 3008 and route.name not in PIP_ROUTES:
        shutil.copytree(REPO / "_modules", proxy.extmods / "modules")
    return proxy.start()
