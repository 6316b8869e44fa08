"""The invite: one pasteable string with the address, the host's key fingerprint and a secret."""

import base64
import hashlib
import re
import zlib
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from websockets.exceptions import InvalidURI
from websockets.uri import parse_uri

from potluck.utils.errors import PotluckError

PREFIX = "potluck1-"
FINGERPRINT_SIZE = 16
SECRET_SIZE = 16
_CHECKSUM_SIZE = 4
#: Further addresses stand in the first one's path, so that an older Potluck can dial it and be told to upgrade.
_OTHERS = "/or/"
_IPV4 = re.compile(r"\d{1,3}(\.\d{1,3}){3}")


@dataclass(frozen=True)
class Invite:
    url: str
    fingerprint: bytes
    secret: bytes = field(repr=False)

    @property
    def room(self) -> str:
        """The pool's name at a relay. It reveals nothing of the secret."""
        return hashlib.sha256(b"potluck room" + self.fingerprint).hexdigest()[:32]

    @property
    def urls(self) -> list[str]:
        """Each address at which the host may be found."""
        first, _, others = self.url.partition(_OTHERS)
        return [
            first,
            *(url_of(host, urlsplit(first).port or 80) for host in others.split(",") if _IPV4.fullmatch(host)),
        ]

    def encode(self) -> str:
        body = self.fingerprint + self.secret + self.url.encode()
        return PREFIX + _base32(body + _checksum(body))

    @classmethod
    def decode(cls, text: str) -> "Invite":
        # Mail and chat programs wrap lines, add quotes and change case.
        text = "".join(text.split()).strip("'\"`\ufeff").lower()
        # People save the whole command that the host printed.
        text = text.removeprefix("potluckjoin").strip("'\"")
        if not text.startswith(PREFIX):
            raise PotluckError(
                f"that is not an invite: an invite starts with {PREFIX}. Copy the one that `potluck host` printed."
            )
        letters = text.removeprefix(PREFIX)
        try:
            raw = base64.b32decode(letters.upper() + "=" * (-len(letters) % 8))
            body = raw[:-_CHECKSUM_SIZE]
            if raw[-_CHECKSUM_SIZE:] != _checksum(body) or _base32(raw) != letters:
                raise ValueError("wrong checksum")
            keys = FINGERPRINT_SIZE + SECRET_SIZE
            return cls(check_url(body[keys:].decode(), "it"), body[:FINGERPRINT_SIZE], body[FINGERPRINT_SIZE:keys])
        except (ValueError, PotluckError):
            raise PotluckError(
                "the invite is damaged: part of it is missing or changed. Copy all of it again from the host."
            ) from None


def _base32(raw: bytes) -> str:
    return base64.b32encode(raw).decode().rstrip("=").lower()


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_SIZE)


def check_url(url: str, name: str) -> str:
    """A ws:// or wss:// URL without a closing slash, from that, an http(s) URL or HOST:PORT."""
    try:
        parts = urlsplit(url if "://" in url else f"ws://{url}")
        scheme = {"http": "ws", "https": "wss"}.get(parts.scheme, parts.scheme)
        checked = f"{scheme}://{parts.netloc}{parts.path}".rstrip("/")
        # It is printed, so it must hold nothing that a terminal would obey.
        if url.isprintable() and " " not in checked and parts.port != 0 and not (parts.query or parts.fragment):
            parse_uri(checked).host.encode("idna")
            return checked
    except (ValueError, InvalidURI):
        pass
    raise PotluckError(f"{name} is {url!r}; use ws://HOST:PORT or wss://HOST.")


def split_address(address: str, name: str) -> tuple[str, int]:
    host, colon, port = address.removeprefix("ws://").rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise PotluckError(f"{name} is {address!r}; use ADDRESS:PORT, such as 0.0.0.0:8765.")
    return host.strip("[]") or "0.0.0.0", int(port)


def url_of_any(hosts: list[str], port: int) -> str:
    return url_of(hosts[0], port) + (_OTHERS + ",".join(hosts[1:]) if hosts[1:] else "")


def url_of(host: str, port: int) -> str:
    return f"ws://[{host}]:{port}" if ":" in host else f"ws://{host}:{port}"
