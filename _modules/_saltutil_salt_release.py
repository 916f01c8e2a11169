"""Which release of Salt this is, and which tornado it runs on."""

from __future__ import annotations

import sys

import salt.minion  # It has imported the tornado that Salt runs on.
import salt.version

RELEASE: tuple[int, int] = tuple(salt.version.__saltstack_version__.info[:2])

# 3006 runs on its own copy of tornado, although the real one may be installed beside it.
gen = sys.modules.get("salt.ext.tornado.gen") or sys.modules["tornado.gen"]
