"""The far end of a pseudo-terminal: a serial cable, or a person at a keyboard."""

import os
import pty
import select
import time


class Terminal:
    def __init__(self):
        self.master, self.slave = pty.openpty()
        self.device = os.ttyname(self.slave)
        self.seen = b""
        self._consumed = 0

    def send(self, data):
        while data:
            data = data[os.write(self.master, data) :]

    def expect(self, wanted, seconds=60):
        """Returns what arrived since the last call, up to and including `wanted`."""
        deadline = time.monotonic() + seconds
        while (found := self.seen.find(wanted, self._consumed)) < 0:
            left = max(deadline - time.monotonic(), 0)
            assert select.select([self.master], [], [], left)[0], f"no {wanted!r} in {self.seen[-2000:]!r}"
            self.seen += os.read(self.master, 65536)
        start, self._consumed = self._consumed, found + len(wanted)
        return self.seen[start : self._consumed]

    def close(self):
        """To a program on the other end, this is the cable being pulled."""
        if self.master is not None:
            os.close(self.master)
            os.close(self.slave)
        self.master = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
