"""Writes the log to stderr, with the journal's priorities when that is where it goes."""

import logging

from llmuxd.board import service_manager
from llmuxd.daemon.common.escaping import harmless

_JOURNAL_PRIORITIES = {logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6}


class _LineFormat(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self._to_journal = service_manager.logs_to_journal()

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_JOURNAL_PRIORITIES.get(record.levelno, 7)}>" if self._to_journal else "llmuxd: "
        return "\n".join(prefix + line for line in harmless(record.getMessage()).splitlines())


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_LineFormat())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
