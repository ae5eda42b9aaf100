"""Choose the network interface for gloo, which carries the host's collectives even in a run on GPUs."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

_ROUTES = Path("/proc/net/route")


def choose_gloo_interface() -> None:
    """Gloo listens on the address of the host's name. That is often loopback, which no other machine can reach."""
    spans_machines = os.environ.get("WORLD_SIZE", "1") != os.environ.get("LOCAL_WORLD_SIZE", "1")
    if spans_machines and "MASTER_ADDR" in os.environ and "GLOO_SOCKET_IFNAME" not in os.environ:
        interface = _interface_towards(os.environ["MASTER_ADDR"])
        if interface is not None:
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def _interface_towards(master: str) -> str | None:
    try:
        own = _own_address_towards(master)
    except OSError:  # The rendezvous will say what is wrong with the name.
        return None
    # On the first machine itself, its name can stand for loopback, while the others know it by its real address.
    if ipaddress.ip_address(own).is_loopback and master not in ("localhost", "::1") and not master.startswith("127."):
        return _default_interface()
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(entry.address == own for entry in addresses)), None)


def _own_address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # This sends nothing. It only looks the route up.
        return str(probe.getsockname()[0])


def _default_interface() -> str | None:
    """Return that of the default route, or else of the first route."""
    with suppress(OSError):
        routes = [line.split()[:2] for line in _ROUTES.read_text().splitlines()[1:]]
        for interface, _ in sorted(routes, key=lambda route: int(route[1], 16) != 0):
            return interface
    return None
