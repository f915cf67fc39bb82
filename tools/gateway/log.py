"""Keeps the gateway's log short, whatever callers do."""

import logging
import time
import traceback
from typing import TextIO

from aiohttp import web
from aiohttp.http import HttpProcessingError

_QUIET_S = 60
_MAX_FRAMES = 8
# Their sender has had a 400 or has left, and their messages quote what it sent.
_CALLERS_FAULTS = (HttpProcessingError, web.RequestPayloadError, ConnectionError)


class QuietHandler(logging.StreamHandler[TextIO]):
    """Writes at most one record a minute, and counts the rest."""

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until = 0.0
        self._num_skipped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and isinstance(record.exc_info[1], _CALLERS_FAULTS):
            return
        if time.monotonic() < self._quiet_until:
            self._num_skipped += 1
            return
        super().emit(record)
        self._quiet_until, self._num_skipped = time.monotonic() + _QUIET_S, 0

    def format(self, record: logging.LogRecord) -> str:
        text = "llmuxctl gateway: " + record.getMessage().partition("\n")[0][:200]
        if self._num_skipped:
            text += f" ({self._num_skipped} earlier messages were left out)"
        if record.exc_info and (error := record.exc_info[1]):
            # Only the system's messages are sure to hold no text of a user's.
            cause = error.strerror if isinstance(error, OSError) else type(error).__name__
            text += f": {cause}\n" + "".join(traceback.format_tb(error.__traceback__, -_MAX_FRAMES))
        return text.rstrip()
