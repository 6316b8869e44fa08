"""Which paths may travel between machines."""

import re

_RESERVED = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\..*)?", re.IGNORECASE)
#: Windows's short names can stand for a hidden one.
_SHORT_NAME = re.compile(r"[^.]{0,6}~\d+(\..{0,3})?")


def is_portable(path: str) -> bool:
    """Relative, with no hidden part, and a plain file's name on every system. It cannot lead out of a folder."""
    return len(path) <= 1024 and all(
        0 < len(part.encode(errors="replace")) <= 255
        and part.isprintable()
        and not part.startswith(".")
        and not part.endswith((".", " "))
        and not any(letter in part for letter in '\\:*?"<>|')
        and not _RESERVED.fullmatch(part)
        and not _SHORT_NAME.fullmatch(part)
        for part in path.split("/")
    )
