"""Divides the memory budget before anything large is allocated."""

from dataclasses import dataclass

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.runtime.kv.arena import slot_bytes
from llmuxd.daemon.runtime.kv.disk import MAX_BLOCKS
from llmuxd.protocol.limits import KIB, MIB, Limits

DEFAULT_POOL_TOKENS = 8192
ROOMY_POOL_TOKENS = 2048
POOL_STEP = 256  # the engine rounds its cache up to this
MIN_POOL_TOKENS = 512

_STAGING_BYTES = 6 * MIB
# What a block's saved state adds to its K and V rows: a header for each layer, and a position for each cell.
_STATE_HEADER_BYTES = 8 * KIB
_STATE_CELL_BYTES = 24
GRAMMAR_CACHE_BYTES = 2 * MIB
# Histories that hold only a system prompt, kept so that the usual session opens at once.
BLANK_HISTORIES = 8
BLANK_HISTORY_BYTES = 24 * KIB
# Thread stacks, the engine's graph and scratch space, tokenizer caches, SQLite, and slack for the allocator.
_WORKING_BYTES = 7 * MIB
_DECODED_GROWTH = 4  # one emoji makes Python hold every character of a text in four bytes
_INDEX_BLOCK_BYTES = 600
_SAMPLER_TOKEN_BYTES = 28  # the candidate array and the token index
_CONNECTION_BYTES = 12 * KIB
_SESSION_BYTES = 2 * KIB  # with no history loaded
_REHEARSAL_ERROR = 6 * MIB  # a real load takes a few MiB more than its rehearsal


@dataclass(frozen=True)
class Needs:
    """What is fixed by the model and the options, in bytes."""

    program: int  # the interpreter, the libraries and the vocabulary
    weights: int
    compute: int
    compute_per_token: int  # the attention mask grows with the pool
    recurrent_state: int
    token: int  # KV for one token
    vocab_size: int
    block_tokens: int
    uses_disk: bool


@dataclass(frozen=True)
class MemoryPlan:
    budget: int
    needs: Needs
    limits: Limits
    pool_tokens: int

    @property
    def block_bytes(self) -> int:
        return _STATE_HEADER_BYTES + self.needs.block_tokens * (self.needs.token + _STATE_CELL_BYTES)

    @property
    def staging_slots(self) -> int:
        share = min(_STAGING_BYTES, self.pool_tokens * self.needs.token // 12)
        return min(16, max(3, share // slot_bytes(self.block_bytes))) if self.needs.uses_disk else 0

    @property
    def rows(self) -> dict[str, int]:
        needs, limits = self.needs, self.limits
        sessions = limits.sessions + limits.stored_names
        bookkeeping = _CONNECTION_BYTES * limits.connections + _SESSION_BYTES * sessions
        working = (
            _WORKING_BYTES
            + GRAMMAR_CACHE_BYTES
            + BLANK_HISTORIES * BLANK_HISTORY_BYTES
            + _SAMPLER_TOKEN_BYTES * needs.vocab_size
            + (_DECODED_GROWTH + 1) * limits.message_bytes  # one being decoded, and one in the spare room
            + (_INDEX_BLOCK_BYTES * MAX_BLOCKS if needs.uses_disk else 0)
        )
        return {
            "program and vocabulary": needs.program,
            "weights": needs.weights,
            "compute and output": needs.compute + self.pool_tokens * needs.compute_per_token,
            "KV pool": self.pool_tokens * needs.token + needs.recurrent_state,
            "KV staging": self.staging_slots * slot_bytes(self.block_bytes),
            "histories and sockets": limits.buffer_bytes + bookkeeping,
            "working space": working,
        }

    @property
    def total(self) -> int:
        return sum(self.rows.values())

    @property
    def fits(self) -> bool:
        return self.total <= self.budget

    def table(self) -> list[str]:
        rows = self.rows | {"total": self.total, "budget": self.budget}
        return [f"  {name:<24}{size / MIB:8.1f} MiB" for name, size in rows.items()]

    def refusal(self, what_else_fits: str) -> StartupError:
        terms = " + ".join(f"{size / MIB:.0f} {name}" for name, size in self.rows.items() if size)
        return StartupError(
            f"the model does not fit in {self.budget / MIB:.0f} MiB. "
            f"With {self.pool_tokens} tokens of KV it needs {terms} = {self.total / MIB:.0f} MiB. "
            f"It would fit with --memory {(self.total + _REHEARSAL_ERROR) // MIB}M; {what_else_fits}"
        )


def largest_plan(
    budget: int, needs: Needs, limits: Limits, least_tokens: int, most_tokens: int
) -> MemoryPlan:
    """The plan with the largest pool that fits, or else the one with the smallest that is allowed."""
    for tokens in range(most_tokens, least_tokens, -POOL_STEP):
        if (plan := MemoryPlan(budget, needs, limits, tokens)).fits:
            return plan
    return MemoryPlan(budget, needs, limits, least_tokens)
