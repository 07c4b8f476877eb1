"""Chooses among servers: a chat stays with its cache, and a new one goes to the least busy."""

from collections.abc import Sequence

from tapster.proxy.backends.affinity import Affinity
from tapster.proxy.backends.server import RemoteServer


def in_order(
    servers: Sequence[RemoteServer], home: RemoteServer | None = None
) -> list[RemoteServer]:
    return sorted(servers, key=lambda s: (s.is_resting, s is not home, s.running, s.chats))


class Routing:
    """The servers that one request tries, the best first."""

    def __init__(
        self, servers: Sequence[RemoteServer], affinity: Affinity[RemoteServer], marks: list[int]
    ) -> None:
        self._affinity, self._marks = affinity, marks
        self._home = affinity.place_of(marks)
        self.servers = in_order(servers, self._home)

    def settle_on(self, server: RemoteServer) -> None:
        if server is not self._home:
            server.chats += 1
        self._affinity.remember(self._marks, server)
