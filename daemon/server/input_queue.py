"""Connections that wait for room to read a long message."""

import asyncio
from collections import Counter
from typing import Protocol

from llmuxd.daemon.common.origin import Client

_RETRY_SECONDS = 0.05


class Reader(Protocol):
    client: Client

    def serve(self) -> None: ...


class InputQueue:
    """A message cannot be answered, even with `busy`, until it is read, and others may keep the buffers full.

    So the plan has spare room for one message, which those that find no other take in turn.
    """

    def __init__(self) -> None:
        self._waiting: dict[Reader, None] = {}
        self._retry: asyncio.TimerHandle | None = None
        self._borrower: Reader | None = None
        self._spare_is_promised = False  # to whoever was waiting when it was given back

    def wait(self, reader: Reader) -> None:
        self._waiting[reader] = None
        if self._retry is None:
            self._retry_after(_RETRY_SECONDS)

    def offer_room(self) -> None:
        if self._retry:
            self._retry.cancel()
            self._retry_after(0)

    def has_spare(self, reader: Reader) -> bool:
        return self._borrower is reader

    def borrow_spare(self, reader: Reader) -> bool:
        if self._borrower is None and not self._spare_is_promised:
            self._borrower = reader
        return self._borrower is reader

    def return_spare(self, reader: Reader) -> None:
        if self._borrower is reader:
            self._borrower, self._spare_is_promised = None, bool(self._waiting)
            self.offer_room()

    def forget(self, reader: Reader) -> None:
        self._waiting.pop(reader, None)
        self.return_spare(reader)

    def _retry_after(self, seconds: float) -> None:
        self._retry = asyncio.get_running_loop().call_later(seconds, self._serve_waiting)

    def _serve_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        self._retry, self._spare_is_promised = None, False
        # A process with many messages waiting lets one with few go first.
        counts = Counter(reader.client for reader in waiting)
        for reader in sorted(waiting, key=lambda reader: counts[reader.client]):
            reader.serve()
