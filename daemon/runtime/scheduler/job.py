"""One run of tokens through the engine: a reply, branches of a choice, or reading ahead."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from llmuxd.daemon.common.origin import Client, Rank
from llmuxd.daemon.common.tokens import Tokens
from llmuxd.daemon.runtime.engine.step import Picker
from llmuxd.daemon.runtime.kv.disk import StoredBlock
from llmuxd.daemon.runtime.kv.owners import Owner, Payer
from llmuxd.daemon.runtime.kv.pool import Lane
from llmuxd.daemon.runtime.kv.restore import Restore
from llmuxd.daemon.runtime.kv.spans import CacheKey
from llmuxd.daemon.runtime.scheduler.lookup import PromptLookup


class Listener:
    """Hears how a job goes. A cancelled job says nothing more."""

    def on_admitted(self) -> None: ...

    def on_restored(self) -> None: ...

    def on_progress(self, done: int, total: int) -> None: ...

    def on_tokens(self, tokens: list[int]) -> None: ...

    def on_end(self, outcome: str | Exception) -> None:
        """`outcome` is "stop", "length", or what went wrong."""


@dataclass(slots=True, eq=False)
class Job:
    """There are no prompt and reply phases: the lane catches up with `tokens`, and picking adds to them."""

    key: CacheKey
    client: int
    rank: Rank
    tokens: Tokens
    max_length: int
    picker: Picker | None  # None when reading ahead
    listener: Listener = field(default_factory=Listener)
    arrived: float = 0.0  # when its turn did
    owner: Owner | None = None
    keeps: bool = False  # whether the owner's history will hold these tokens
    scratch: bool = False  # whether its KV is useless afterwards
    top_up: bool = False  # worth reading ahead only while the rest of it is still resident
    system_length: int = 0
    likely: tuple[int, ...] = ()
    watched: bool = True  # each token is streamed, or may complete a stop string
    paused: bool = False  # its reader has stalled
    history_length: int = 0  # for a job that is not kept: how many tokens the owner's history holds already
    after: Job | None = None  # it starts once that job has computed their common prefix
    # When the picker is done, the job goes back to so many tokens, adds these, and asks it again.
    branches: deque[tuple[int, Tokens]] | None = None
    adapter: Any = None  # the `Adapter` in its key

    # The rest is the scheduler's.
    order: int = 0
    demoted: bool = False  # from `interactive`, as a part of a flood
    blocked_since: float | None = None  # since when eviction has been waiting for the disk
    moved_at: float = 0.0  # when it was admitted, or last loaded a block
    ended_at: float | None = None
    finish_tag: int = 0
    chunk_cap: int = 1 << 30
    lane: Lane | None = None
    stored: list[StoredBlock] = field(default_factory=list)  # what the disk can still add to the lane
    restore: Restore | None = None
    lookup: PromptLookup = field(default_factory=PromptLookup)
    has_picked: bool = False
    computed_prompt: int = 0
    restored_prompt: int = 0

    def end_here(self) -> None:
        """For its listener. The job ends as if out of room, which keeps its KV for the history."""
        self.max_length = len(self.tokens)

    @property
    def payer(self) -> Payer:
        is_interactive = self.rank in (Rank.INTERACTIVE, Rank.INTERACTIVE_READ_AHEAD)
        return Payer(Client(self.key.uid, self.client), is_interactive)

    @property
    def is_held(self) -> bool:
        return self.after is not None and self.after.ended_at is None

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: logits need the last one computed afresh."""
        return len(self.tokens) - (self.picker is not None)

    @property
    def computed(self) -> int:
        return len(self.lane.tokens) if self.lane else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def streaming(self) -> bool:
        """Writing its reply, rather than reading a prompt or catching up after losing its KV."""
        return self.has_picked and self.pending <= 32


def count_turns(jobs: Iterable[Job]) -> int:
    """Leaves out reading ahead, for which nobody is waiting."""
    return sum(job.picker is not None and not job.is_held for job in jobs)
