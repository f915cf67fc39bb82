"""The allowance of bytes that may be written, which spares the board's flash."""

from collections.abc import Callable

from llmuxd.daemon.memory.shares import Charge, Shares
from llmuxd.daemon.runtime.kv.owners import NOBODY, Payer
from llmuxd.protocol.limits import MIB, Limits

_DAY_SECONDS = 86_400
# The stored balance runs this far below the true one, so a power cut can lose allowance but never gain it.
_PREPAID_BYTES = 16 * MIB
# Other blocks leave this share of the burst to named sessions and to system prompts that are reused.
_PRIVILEGED_SHARE = 0.25
_MOST_DEBTORS = 256


class WriteAllowance:
    """What a client has written counts against its share until the refill has paid it off."""

    def __init__(
        self, limits: Limits, stored: int | None, clock: Callable[[], float], store: Callable[[int], None]
    ) -> None:
        self._burst = limits.kv_write_burst_bytes
        self._rate = limits.kv_write_daily_bytes / _DAY_SECONDS
        self._clock = clock
        self._store = store
        self._stored = self._burst if stored is None else min(stored, self._burst)
        self._whole = Shares(self._burst)
        self._common = Shares(int(self._burst * (1 - _PRIVILEGED_SHARE)))
        self._debts: dict[Payer, Charge] = {}
        self._charge(NOBODY, self._burst - self._stored)
        self._refill = 0.0
        self._refilled_at = clock()

    def balance(self) -> int:
        now = self._clock()
        due, self._refill = divmod(self._refill + (now - self._refilled_at) * self._rate, 1)
        self._refilled_at = now
        while due and self._debts:
            payer = self._least_debtor()
            paid = min(int(due), self._debts[payer].size)
            self._charge(payer, -paid)
            due -= paid
        return self._burst - self._whole.used

    def allows(self, size: int, payer: Payer, privileged: bool) -> bool:
        self.balance()
        return size <= (self._whole if privileged else self._common).room(*payer)

    def is_spent(self, size: int) -> bool:
        """Whether the client that has written most can write nothing more of this size."""
        payer = max(self._debts, key=lambda payer: self._debts[payer].size, default=NOBODY)
        return not self.allows(size, payer, privileged=True)

    def spend(self, size: int, payer: Payer) -> None:
        if payer not in self._debts and len(self._debts) >= _MOST_DEBTORS:
            least = self._least_debtor()
            debt = self._debts[least].size
            self._charge(least, -debt)
            self._charge(NOBODY, debt)
        self._charge(payer, size)
        balance = self.balance()
        if not 0 <= balance - self._stored <= 2 * _PREPAID_BYTES:
            self._record(max(0, balance - min(_PREPAID_BYTES, self._burst // 64)))

    def settle(self) -> None:
        """Stores the true balance, at a clean stop."""
        if self.balance() != self._stored:
            self._record(self.balance())

    def _least_debtor(self) -> Payer:
        return min(self._debts, key=lambda payer: (payer == NOBODY, self._debts[payer].size))

    def _charge(self, payer: Payer, size: int) -> None:
        debt = self._debts.setdefault(payer, Charge((self._whole, self._common), *payer))
        debt.resize(debt.size + size)
        if not debt.size:
            del self._debts[payer]

    def _record(self, balance: int) -> None:
        self._stored = balance
        self._store(balance)
