"""A file's SHA-256, as checkpoints and a host's list of files state it."""

import hashlib
from pathlib import Path


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
