"""Opens what the state directory holds. The daemon serves without any part that cannot be used."""

import logging
from pathlib import Path

from llmuxd.daemon.storage.ids import SessionIds
from llmuxd.daemon.storage.state_dir import StoredCounters, lock_state_dir
from llmuxd.daemon.storage.transcripts import Record, TranscriptStore

log = logging.getLogger(__name__)


class Storage:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.transcripts = TranscriptStore(directory / "sessions.db")
        self.records: list[Record] = []
        try:
            lock_state_dir(directory)
            self.records = self.transcripts.open()
            self.is_ours = not self.transcripts.is_newer
        except OSError as error:
            self.transcripts.problem = f"{directory} cannot be used: {error.strerror}"
            self.is_ours = False
        if self.transcripts.problem:
            log.warning("named sessions are unavailable: %s", self.transcripts.problem)
        self.counters = StoredCounters(directory, writable=self.is_ours)
        self.ids = SessionIds(self.counters, max((record.id for record in self.records), default=0))
