"""The bounds on what clients may ask for. Each is a configuration key, and `hello` reports them."""

from dataclasses import dataclass

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB


@dataclass(frozen=True)
class Limits:
    message_bytes: int = MIB
    history_bytes: int = 128 * KIB
    schema_bytes: int = 32 * KIB
    schema_depth: int = 32
    sessions: int = 256
    sessions_per_client: int = 128
    connections: int = 256
    connections_per_client: int = 128
    waiting_turns_per_session: int = 4
    queued_turns: int = 256
    buffer_bytes: int = 24 * MIB
    unread_output_bytes: int = 256 * KIB
    unread_output_timeout_ms: int = 30_000
    kv_disk_bytes: int = 2 * GIB
    kv_write_burst_bytes: int = 2 * GIB
    kv_write_daily_bytes: int = GIB
    collections: int = 128
    collection_items: int = 20_000
    collection_text_bytes: int = 16 * KIB
    collection_disk_bytes: int = 128 * MIB

    @property
    def stored_names(self) -> int:
        return 2 * self.sessions
