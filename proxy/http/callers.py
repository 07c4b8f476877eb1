"""Where a request comes from."""

import ipaddress
from contextlib import suppress

from starlette.requests import HTTPConnection

# A tunnel or a reverse proxy makes every caller look local.
_RELAYED = ("forwarded", "x-forwarded-for", "x-real-ip")


def host_name(host: str) -> str:
    host = host.rpartition("://")[2]
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(name)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return name.lower() == "localhost"


def is_on_this_machine(connection: HTTPConnection) -> bool:
    is_local = connection.client is not None and is_loopback(connection.client.host)
    return is_local and not any(name in connection.headers for name in _RELAYED)


def is_browser_here(connection: HTTPConnection) -> bool:
    """A proxy that adds no header still passes on the name that its caller used."""
    host = host_name(connection.headers.get("host", ""))
    return is_on_this_machine(connection) and is_loopback(host)
