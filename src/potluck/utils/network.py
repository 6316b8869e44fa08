"""Which of this machine's network interfaces Gloo should use.

Left alone, it takes the one that the host name resolves to, which is often loopback on a cluster node and may be a
public one on a laptop. On Windows, that also makes the firewall ask for permission.
"""

import socket

import psutil

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            # On Windows, Gloo reads the variable in the system's code page, and compares it with UTF-8.
            return name if name.isascii() and "," not in name else None
    return None


def address_towards(host: str) -> str | None:
    """This machine's own address on its route to `host`. Nothing is sent."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError:
        return None


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address in ("::1", "localhost")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
