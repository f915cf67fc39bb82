"""The allowance of bytes that may be written, which spares the board's flash."""

from collections.abc import Callable

from llmuxd.protocol.limits import MIB, Limits

_DAY_SECONDS = 86_400
# The stored balance runs this far below the true one, so a power cut can lose allowance but never gain it.
_PREPAID_BYTES = 16 * MIB
# Temporary blocks leave this share of the burst to system prompts and named sessions.
_DURABLE_SHARE = 0.25


class WriteAllowance:
    def __init__(
        self, limits: Limits, stored: int | None, clock: Callable[[], float], store: Callable[[int], None]
    ) -> None:
        self._burst = limits.kv_write_burst_bytes
        self._rate = limits.kv_write_daily_bytes / _DAY_SECONDS
        self._clock = clock
        self._store = store
        self._stored = self._burst if stored is None else min(stored, self._burst)
        self._balance = float(self._stored)
        self._refilled_at = clock()

    def balance(self) -> int:
        now = self._clock()
        self._balance = min(self._burst, self._balance + (now - self._refilled_at) * self._rate)
        self._refilled_at = now
        return int(self._balance)

    def allows(self, size: int, durable: bool) -> bool:
        return self.balance() - size >= (0 if durable else self._burst * _DURABLE_SHARE)

    def spend(self, size: int) -> None:
        self._balance -= size
        if not 0 <= self._balance - self._stored <= 2 * _PREPAID_BYTES:
            self._record(max(0, int(self._balance) - min(_PREPAID_BYTES, self._burst // 64)))

    def settle(self) -> None:
        """Stores the true balance, at a clean stop."""
        if self.balance() != self._stored:
            self._record(self.balance())

    def _record(self, balance: int) -> None:
        self._stored = balance
        self._store(balance)
