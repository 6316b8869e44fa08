"""Text from outside: files as editors and shells save them, and other machines' words."""

import json


def decode(raw: bytes, errors: str = "strict") -> str:
    """Windows PowerShell's `>` writes UTF-16, and Notepad may add a byte order mark to UTF-8."""
    return raw.decode(json.detect_encoding(raw), errors)


def printable(text: object, limit: int = 2000) -> str:
    """Another machine's words, made safe for this one's terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text)[:limit])
