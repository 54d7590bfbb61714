"""A loopback proxy whose connections can be cut, stalled or left half open."""

import select
import socket
import struct
import threading
from contextlib import suppress

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_TICK = 0.05


class _Link(threading.Thread):
    """One connection. Only its own thread touches its sockets."""

    def __init__(self, client, server, flowing):
        super().__init__(daemon=True)
        self.ends = {"client": client, "server": server}
        self.to_reset = set()
        self._flowing = flowing

    def run(self):
        client, server = self.ends.values()
        try:
            self._relay({client: server, server: client})
        except OSError:
            self.to_reset.update(self.ends)
        while self.ends:
            for side in self.to_reset & self.ends.keys():
                with self.ends.pop(side) as end, suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self._swallow()

    def _relay(self, peers):
        unsent = dict.fromkeys(peers, b"")
        for end in peers:
            end.setblocking(False)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while not self.to_reset:
            if not self._flowing.wait(_TICK):
                continue
            sources = [end for end, peer in peers.items() if not unsent[peer]]
            readable, _, _ = select.select(sources, filter(unsent.get, peers), [], _TICK)
            if self.to_reset or not self._flowing.is_set():
                continue
            for end in readable:
                unsent[peers[end]] = end.recv(1 << 18)
                if not unsent[peers[end]]:
                    for side in list(self.ends):
                        self.ends.pop(side).close()
                    return
            for end in filter(unsent.get, peers):
                with suppress(BlockingIOError):
                    unsent[end] = unsent[end][end.send(unsent[end]) :]

    def _swallow(self):
        """What is left of a half-open connection hears nothing, until it gives up by itself."""
        for side, end in list(self.ends.items()):
            with suppress(OSError):
                if not select.select([end], [], [], _TICK)[0] or end.recv(1 << 18):
                    continue
            self.to_reset.add(side)


class Proxy:
    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(_TICK)
        self.port = self._listener.getsockname()[1]
        self.refusing = False
        self.flowing = threading.Event()  # while it is clear, bytes wait, and none is dropped
        self.flowing.set()
        self._links = []
        self._closed = False
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed = True
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def cut(self, sides=("client", "server")):
        """Reset these sides of each connection. A side that is left is told nothing."""
        for link in self._links:
            link.to_reset.update(sides)

    def _accept(self):
        while not self._closed:
            try:
                client, _ = self._listener.accept()
            except OSError:
                continue
            try:
                if self.refusing:
                    raise ConnectionRefusedError
                link = _Link(client, socket.create_connection(self._target), self.flowing)
            except OSError:
                client.close()
            else:
                link.start()
                self._links = [*filter(_Link.is_alive, self._links), link]
