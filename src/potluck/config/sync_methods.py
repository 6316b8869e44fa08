"""The sync methods by name. The table holds import paths, so that a launcher can read it without torch."""

import pkgutil
from typing import Any

SYNC_METHODS = {
    "exact": "potluck.parallel.sync.exact:ExactSync",
    "compressed": "potluck.parallel.sync.compressed:CompressedSync",
    "local": "potluck.parallel.sync.local.method:LocalSync",
}
#: A run starts with this method unless it names another, and a single device always uses it.
DEFAULT_SYNC = "exact"


def load_sync_method(name: str) -> Any:
    """The subclass of `SyncMethod` with that name."""
    return pkgutil.resolve_name(SYNC_METHODS[name])
