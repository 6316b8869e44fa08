"""Keys and TLS contexts.

The host has a key of its own, which the invite pins. Joiners share a key derived from the invite's secret, and
present it as a client certificate. So TLS authenticates both ends before Potluck reads a byte.
"""

import datetime
import hashlib
import os
import secrets
import ssl
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.x509.oid import NameOID

from potluck.distributed.pool.invite import FINGERPRINT_SIZE, PREFIX, SECRET_SIZE, Invite
from potluck.utils.errors import PotluckError

_KEY_SIZE = 32
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class HostIdentity:
    key: bytes = field(default_factory=lambda: secrets.token_bytes(_KEY_SIZE), repr=False)
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(SECRET_SIZE), repr=False)

    def invite(self, url: str) -> Invite:
        certificate = _certificate(Ed25519PrivateKey.from_private_bytes(self.key))
        return Invite(url, fingerprint_of(certificate.public_bytes(serialization.Encoding.DER)), self.secret)

    def context(self) -> ssl.SSLContext:
        context = _context(ssl.PROTOCOL_TLS_SERVER, Ed25519PrivateKey.from_private_bytes(self.key))
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=_certificate(_joiner_key(self.secret)).public_bytes(_PEM).decode())
        context.num_tickets = 0
        return context

    @classmethod
    def for_file(cls, invite_file: Path | None) -> "HostIdentity":
        """The identity behind the invite in this file, so that a restarted host keeps it; else a new one."""
        if invite_file is None or not invite_file.is_file():
            return cls()
        try:
            text = invite_file.read_text(encoding="utf-8-sig", errors="replace").strip()
            if text and not text.startswith(PREFIX):
                raise FileExistsError
            invite = Invite.decode(text)
            identity = cls(bytes.fromhex(_key_file(invite_file).read_text()), invite.secret)
            return identity if identity.invite(invite.url) == invite else cls()
        except FileExistsError:
            raise PotluckError(f"{invite_file} exists and is not an invite. Give --invite-file a new name.") from None
        except (OSError, ValueError, PotluckError):
            return cls()

    def write(self, invite_file: Path, url: str) -> None:
        try:
            invite_file.parent.mkdir(parents=True, exist_ok=True)
            _write_privately(_key_file(invite_file), self.key.hex())
            _write_privately(invite_file, self.invite(url).encode() + "\n")
        except OSError as error:
            raise PotluckError(f"cannot write {invite_file}: {error.strerror}. Choose another --invite-file.") from None


def joiner_context(invite: Invite) -> ssl.SSLContext:
    """No authority vouches for the host: the caller must compare its fingerprint with the invite's."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT, _joiner_key(invite.secret))
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def fingerprint_of(der_certificate: bytes) -> bytes:
    key = x509.load_der_x509_certificate(der_certificate).public_key()
    encoded = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).digest()[:FINGERPRINT_SIZE]


def _key_file(invite_file: Path) -> Path:
    return invite_file.with_name(f".{invite_file.name}.key")


def _write_privately(path: Path, text: str) -> None:
    """Whole or not at all, since a joiner may be waiting to read it; and for this user alone."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".potluck-")
    try:
        with os.fdopen(descriptor, "w") as file:
            file.write(text)
        os.replace(temporary, path)
    except OSError:
        os.unlink(temporary)
        raise


def _joiner_key(secret: bytes) -> Ed25519PrivateKey:
    seed = HKDF(hashes.SHA256(), _KEY_SIZE, salt=None, info=b"potluck joiner key").derive(secret)
    return Ed25519PrivateKey.from_private_bytes(seed)


def _certificate(key: Ed25519PrivateKey) -> x509.Certificate:
    """The same bytes for the same key on every machine, and valid whatever its clock says."""
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "potluck")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime.datetime(1970, 1, 2),
        not_valid_after=datetime.datetime(2999, 1, 1),
    )
    return builder.sign(key, None)


def _context(side: "ssl._SSLMethod", key: Ed25519PrivateKey) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # The ssl module loads keys only from files, so the key touches the disk under a throwaway password.
    password = secrets.token_hex(32).encode()
    locked = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "identity.pem")
        path.write_bytes(locked + _certificate(key).public_bytes(_PEM))
        context.load_cert_chain(path, password=password)
    return context
