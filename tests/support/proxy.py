"""A loopback TCP proxy that counts bytes, and does something to a connection in the middle of a transfer."""

import socket
import threading
import time
from collections import Counter
from contextlib import suppress


class Wire:
    """One connection. A stalled one swallows everything, its end included, as a dead route does."""

    def __init__(self, client, server):
        self.ends, self.stalled = (client, server), False

    def stall(self):
        self.stalled = True

    def cut(self):
        for end in self.ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    def __init__(self, port, target, bytes_a_second=None):
        """`bytes_a_second` limits each connection on its way down from the broker."""
        self._rate = bytes_a_second
        self._listener, self._target = socket.create_server(("127.0.0.1", port)), target
        self.bytes, self._wires, self._trap = Counter(), [], None
        self._lock, self.sprung = threading.Lock(), threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def after(self, direction, count, action):
        """Call `action(wire)` once, when `count` more bytes have gone "up" to the broker or "down" from it."""
        self.sprung.clear()
        self._trap = direction, self.bytes[direction] + count, action

    def cut(self):
        for wire in list(self._wires):
            wire.cut()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                try:
                    wire = Wire(client, socket.create_connection(("127.0.0.1", self._target)))
                except OSError:
                    client.close()
                    continue
                self._wires.append(wire)
                for direction, ends in (("up", wire.ends), ("down", wire.ends[::-1])):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=[wire, direction, *ends], daemon=True).start()

    def _pump(self, wire, direction, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if not wire.stalled:
                    self._count(wire, direction, len(data))
                if not wire.stalled:
                    sink.sendall(data)
                if self._rate and direction == "down":
                    time.sleep(len(data) / self._rate)
        if not wire.stalled:
            wire.cut()

    def _count(self, wire, direction, size):
        with self._lock:
            self.bytes[direction] += size
            trap = self._trap
            if not trap or trap[0] != direction or self.bytes[direction] < trap[1]:
                return
            self._trap = None
        trap[2](wire)
        self.sprung.set()
