"""Opens Tapster to the home network, behind a key that it makes."""

import asyncio
import ipaddress
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import psutil

from tapster.proxy.config import Config
from tapster.proxy.http.callers import is_loopback
from tapster.proxy.http.errors import HttpError
from tapster.proxy.remembered import Remembered

log = logging.getLogger(__name__)

# The likeliest first. The last is often a virtual machine's.
_HOME_NETWORKS = [
    ipaddress.ip_network(network) for network in ("192.168.0.0/16", "10.0.0.0/8", "172.16.0.0/12")
]
# Serves these sockets in place of those that it was given before.
Serve = Callable[[list[socket.socket]], Awaitable[None]]


def home_addresses() -> list[str]:
    """Never one that the internet can reach."""
    cards = psutil.net_if_stats()
    own = [
        ipaddress.ip_address(address.address)
        for card, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and card in cards and cards[card].isup
    ]
    private = [a for a in own if not (a.is_global or a.is_loopback or a.is_link_local)]
    likely = [address for network in _HOME_NETWORKS for address in private if address in network]
    return list(map(str, dict.fromkeys([*likely, *private])))


def listen(address: tuple[object, ...], family: socket.AddressFamily) -> socket.socket:
    listener = socket.create_server(address, family=family)
    # Connections inherit it; without it each token could wait 40 ms for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Phone:
    def __init__(self, config: Config, remembered: Remembered, port: int, serve: Serve) -> None:
        self._config, self._remembered, self._port, self._serve = config, remembered, port, serve
        self._switching = asyncio.Lock()
        self.urls: list[str] = []

    @property
    def key(self) -> str | None:
        return self._remembered.now.phone_key

    async def restore(self) -> None:
        """The network may not be there at this start."""
        try:
            if self.key:
                await self.open()
        except HttpError as error:
            log.warning("%s", error)

    async def open(self) -> None:
        async with self._switching:
            if self.urls:
                return
            addresses, listeners = await asyncio.to_thread(self._listen)
            try:
                await asyncio.to_thread(self._set_key, self.key or secrets.token_urlsafe(16))
            except BaseException:
                for listener in listeners:
                    listener.close()
                raise
            await self._serve(listeners)
            scheme = "https" if self._config.ssl_cert_file else "http"
            self.urls = [f"{scheme}://{address}:{self._port}" for address in addresses]
            log.info("Tapster is open to phones at %s, with its key.", ", ".join(self.urls))

    def _listen(self) -> tuple[list[str], list[socket.socket]]:
        host, addresses, listeners = self._config.host, [], []
        if "host" in self._config.model_fields_set and is_loopback(host):
            raise HttpError(409, f"Your flags or config set the host {host}. Remove that first.")
        for address in home_addresses():
            with suppress(OSError):
                if host not in (address, "0.0.0.0"):
                    listeners.append(listen((address, self._port), socket.AF_INET))
                addresses.append(address)
        if not addresses:
            raise HttpError(
                409,
                "No phone can reach Tapster, as this machine is on no home network, or another "
                f"program has port {self._port} there.",
            )
        return addresses, listeners

    async def close(self) -> None:
        """Its key is void from now on."""
        async with self._switching:
            await asyncio.to_thread(self._set_key, None)
            self.urls = []
            await self._serve([])

    def _set_key(self, key: str | None) -> None:
        with self._remembered.changing() as remembered:
            remembered.phone_key = key
