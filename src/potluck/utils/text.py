"""Text files as editors and shells save them."""

import codecs


def decode(raw: bytes, errors: str = "strict") -> str:
    """Windows PowerShell's `>` writes UTF-16, and Notepad may add a mark to UTF-8."""
    is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return raw.decode("utf-16" if is_wide else "utf-8-sig", errors)
