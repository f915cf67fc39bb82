"""Divides the memory budget before anything large is allocated: the daemon's part, and each model's lease."""

from collections import Counter
from dataclasses import dataclass, replace

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.memory.allocator import whole_pages
from llmuxd.protocol.limits import KIB, MIB, Limits

DEFAULT_POOL_TOKENS = 8192
ROOMY_POOL_TOKENS = 2048
CRAMPED_POOL_TOKENS = 1024
MIN_POOL_TOKENS = 512
POOL_STEP = 256  # the engine rounds its cache up to this
MAX_STORED_BLOCKS = 4096  # bounds the disk index's own memory

_STAGING_BYTES = 6 * MIB
# What a block's saved state adds to its K and V rows: a header for each layer, and a position for each cell.
_STATE_HEADER_BYTES = 8 * KIB
_STATE_CELL_BYTES = 24
GRAMMAR_CACHE_BYTES = 2 * MIB
# Histories that hold only a system prompt, kept so that the usual session opens at once.
BLANK_HISTORIES = 8
BLANK_HISTORY_BYTES = 24 * KIB
# Thread stacks, the engine's graph and scratch space, tokenizer caches, SQLite, and slack for the allocator.
_WORKING_BYTES = 3 * MIB
_DECODED_GROWTH = 4  # one emoji makes Python hold every character of a text in four bytes
_INDEX_BLOCK_BYTES = 600
_SAMPLER_TOKEN_BYTES = 28  # the candidate array and the token index
_LEAST_MODEL_WORKING_BYTES = 5 * MIB // 2  # a small vocabulary's estimates have less slack
_CONNECTION_BYTES = 12 * KIB
_SESSION_BYTES = 2 * KIB  # with no history loaded
_MEASURING_ERROR = 2 * MIB  # between two starts

_PROGRAM, _WEIGHTS, _COMPUTE, _POOL, _STAGING, _BUFFERS, _WORKING = _ROWS = (
    "program and vocabulary",
    "weights",
    "compute and output",
    "KV pool",
    "KV staging",
    "histories and sockets",
    "working space",
)


class DoesNotFitError(StartupError):
    """A model needs more than the budget has."""


@dataclass(frozen=True)
class Needs:
    """What is fixed by a model and the options, in bytes."""

    vocabulary: int
    weights: int = 0
    compute: int = 0
    compute_per_token: int = 0  # the attention mask grows with the pool
    recurrent_state: int = 0
    token: int = 0  # KV for one token
    vocab_size: int = 0
    block_tokens: int = 0
    uses_disk: bool = False


@dataclass(frozen=True)
class Lease:
    """One model's part of the budget: its tokenizer, then its weights, then a context with a pool."""

    needs: Needs
    pool_tokens: int = 0
    has_weights: bool = True
    adapter_bytes: int = 0  # adapters come and go with the pool

    @property
    def block_bytes(self) -> int:
        return _STATE_HEADER_BYTES + self.needs.block_tokens * (self.needs.token + _STATE_CELL_BYTES)

    @property
    def staging_slots(self) -> int:
        share = min(_STAGING_BYTES, self.pool_tokens * self.needs.token // 12)
        return min(16, max(3, share // whole_pages(self.block_bytes))) if self.needs.uses_disk else 0

    @property
    def rows(self) -> dict[str, int]:
        needs = self.needs
        rows = {_PROGRAM: needs.vocabulary, _WEIGHTS: needs.weights * self.has_weights}
        if self.pool_tokens:
            rows[_WEIGHTS] += self.adapter_bytes
            rows[_COMPUTE] = needs.compute + self.pool_tokens * needs.compute_per_token
            rows[_POOL] = self.pool_tokens * needs.token + needs.recurrent_state
            rows[_STAGING] = self.staging_slots * whole_pages(self.block_bytes)
            rows[_WORKING] = max(_LEAST_MODEL_WORKING_BYTES, _SAMPLER_TOKEN_BYTES * needs.vocab_size)
        return rows

    @property
    def total(self) -> int:
        return sum(self.rows.values())

    def with_pool(self, tokens: int) -> Lease:
        return replace(self, pool_tokens=tokens)

    def grown(self, room: int, most_tokens: int) -> Lease:
        """With the largest pool that fits in `room`, or else as it is."""
        larger = map(self.with_pool, range(most_tokens, self.pool_tokens, -POOL_STEP))
        return next((lease for lease in larger if lease.total <= room), self)


@dataclass(frozen=True)
class MemoryPlan:
    budget: int
    program: int  # the interpreter and the libraries
    limits: Limits
    leases: tuple[Lease, ...] = ()

    def with_leases(self, *leases: Lease) -> MemoryPlan:
        return replace(self, leases=leases)

    @property
    def rows(self) -> dict[str, int]:
        limits = self.limits
        sessions = limits.sessions + limits.stored_names
        rows = Counter(dict.fromkeys(_ROWS, 0))
        rows[_PROGRAM] = self.program
        rows[_BUFFERS] = (
            limits.buffer_bytes + _CONNECTION_BYTES * limits.connections + _SESSION_BYTES * sessions
        )
        rows[_WORKING] = (
            _WORKING_BYTES
            + GRAMMAR_CACHE_BYTES
            + BLANK_HISTORIES * BLANK_HISTORY_BYTES
            + (_DECODED_GROWTH + 1) * limits.message_bytes  # one being decoded, and one in the spare room
            + (_INDEX_BLOCK_BYTES * MAX_STORED_BLOCKS if limits.kv_disk_bytes else 0)
        )
        for lease in self.leases:
            rows.update(lease.rows)
        return dict(rows)

    @property
    def total(self) -> int:
        return sum(self.rows.values())

    @property
    def room(self) -> int:
        """What is left for leases."""
        return self.budget - self.total

    def table(self) -> list[str]:
        rows = self.rows | {"total": self.total, "budget": self.budget}
        return [f"  {name:<24}{size / MIB:8.1f} MiB" for name, size in rows.items()]

    def require_fit(self, advice: str = "") -> None:
        """For a plan with one model."""
        if self.room >= 0:
            return
        (lease,) = self.leases
        terms = " + ".join(f"{size / MIB:.0f} {name}" for name, size in self.rows.items() if size)
        most_weights = self.room + lease.needs.weights
        other = (
            f"so would a model file of up to {most_weights // MIB} MiB"
            if most_weights > MIB
            else "no model fits in this budget"
        )
        raise DoesNotFitError(
            f"the model does not fit in {self.budget / MIB:.0f} MiB. "
            f"With {lease.pool_tokens} tokens of KV it needs {terms} = {self.total / MIB:.0f} MiB. "
            f"It would fit with --memory {(self.total + _MEASURING_ERROR) // MIB}M{advice}; {other}"
        )
