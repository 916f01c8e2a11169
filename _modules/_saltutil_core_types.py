"""Names for the plain data that Salt hands us."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

Opts = MutableMapping[str, Any]
Grains = dict[str, object]
Pillar = dict[str, object]
