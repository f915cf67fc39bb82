"""Divides a limit, of things or of bytes, so that no client can shut another out. No I/O.

Most of a limit goes to whoever asks first. The rest is held back, in three reserves:

    | anyone's                           | for quiet processes | for quiet users | for interactive work |

From a reserve, one may hold a quarter of what the others have left of it. So each greedy client leaves three
quarters to the next, and nothing ever has to be taken back.
"""

from enum import Enum

from llmuxd.daemon.common.origin import Client
from llmuxd.protocol.errors import Code, LlmuxdError

_RESERVE_DIVISOR = 5
_INTERACTIVE_DIVISOR = 32
_LEAST_DIVISIBLE = 8
# Where nothing tells when there will be room, this only keeps a retrying client from spinning.
_RETRY_MS = 1000


class Scope(Enum):
    """Whose share is full."""

    PROCESS = "this process"
    FAMILY = "names that begin like this one"
    USER = "this user"
    DAEMON = "the whole daemon"

    def refusal(self, what: str, retry_after_ms: int = _RETRY_MS, **details: int) -> LlmuxdError:
        why = "" if self is Scope.DAEMON else "; the rest is kept for others"
        message = f"{what} are full for {self.value}{why}"
        return LlmuxdError(
            Code.BUSY, message, share=self.name.lower(), retry_after_ms=retry_after_ms, **details
        )


def _quarter(free: int, held: int) -> int:
    """What may be added to `held`, for a quarter of it and `free` together, or for a first place."""
    return min(free, max(1, (free + held) // 4) - held)


def _count(held: dict[Client | int, int], client: Client, amount: int) -> None:
    for holder in (client, client.uid):
        if total := held.pop(holder, 0) + amount:
            held[holder] = total


class Shares:
    def __init__(
        self,
        capacity: int,
        *,
        per_process: int | None = None,
        reserve: int | None = None,
        interactive_reserve: int | None = None,
    ) -> None:
        """`reserve` is for quiet processes and users. Both reserves are parts of `capacity`."""
        if interactive_reserve is None:
            interactive_reserve = capacity // _INTERACTIVE_DIVISOR
        self.capacity = capacity
        self.per_process = capacity if per_process is None else per_process
        self.used = 0
        self._interactive_reserve = interactive_reserve
        self._reserve = default_reserve(capacity - interactive_reserve) if reserve is None else reserve
        self._common = capacity - interactive_reserve - self._reserve
        # More than the interactive reserve, whose use comes out of it, but leaving half to quiet processes.
        self._user_reserve = min(self._reserve // 2, max(self._reserve // 4, interactive_reserve + 1))
        # By client and by uid. Only those that hold something have an entry.
        self._held: dict[Client | int, int] = {}
        self._held_interactive: dict[Client | int, int] = {}

    def held(self, holder: Client | int) -> int:
        """What a process holds, or a uid."""
        return self._held.get(holder, 0)

    def limit_for(self, client: Client) -> int:
        """The configured limit that a refused client has met."""
        return (
            min(self.per_process, self.capacity) if self.held(client) >= self.per_process else self.capacity
        )

    def add(self, client: Client, amount: int, interactive: bool = False) -> None:
        """Records what is taken, whether or not there is room. A negative amount gives it back."""
        self.used += amount
        _count(self._held, client, amount)
        if interactive:
            _count(self._held_interactive, client, amount)

    def room(self, client: Client, interactive: bool = False) -> int:
        """How much more the client may take."""
        return max(0, self._rooms(client, interactive)[2])

    def full_scope(self, client: Client, amount: int, interactive: bool = False) -> Scope | None:
        """The widest share that has no room for `amount` more, or None if the client may take it."""
        if self.used + amount <= self._common and self._held.get(client, 0) + amount <= self.per_process:
            return None
        daemon, user, process = self._rooms(client, interactive)
        if amount <= process:
            return None
        return Scope.DAEMON if amount > daemon else Scope.USER if amount > user else Scope.PROCESS

    def _rooms(self, client: Client, interactive: bool) -> tuple[int, int, int]:
        """What is left for the daemon, for the user and for the process. None exceeds the one before."""
        # An app's backlog does not count against its own interactive work.
        held = self._held_interactive if interactive else self._held
        extra = self._interactive_reserve if interactive else 0
        daemon = self.capacity - self._interactive_reserve - self.used + extra
        user = max(daemon - self._user_reserve, _quarter(daemon, held.get(client.uid, 0)))
        # The interactive reserve comes last, so that calling everything interactive gains an app little.
        divisible = max(user - extra, min(user, extra))
        process = max(self._common - self.used, _quarter(divisible, held.get(client, 0)))
        return daemon, user, min(process, self.per_process - self.held(client))


def default_reserve(capacity: int) -> int:
    return capacity // _RESERVE_DIVISOR if capacity >= _LEAST_DIVISIBLE else 0


def promising(capacity: int, per_process: int) -> Shares:
    """Shares whose reserves give way, as far as they must for one process alone to reach `per_process`."""
    spare = max(0, capacity - per_process)
    interactive = min(spare // 2, capacity // _INTERACTIVE_DIVISOR)
    reserve = min(spare - interactive, default_reserve(capacity - interactive))
    return Shares(capacity, per_process=per_process, reserve=reserve, interactive_reserve=interactive)


class Charge:
    """What one holder, such as a turn or a session, has taken of one or more limits."""

    __slots__ = ("_client", "_interactive", "_limits", "size")

    def __init__(self, limits: tuple[Shares, ...], client: Client, interactive: bool = False) -> None:
        self._limits = limits
        self._client = client
        self._interactive = interactive
        self.size = 0

    @property
    def client(self) -> Client:
        return self._client

    @property
    def room(self) -> int:
        return min(shares.room(self._client, self._interactive) for shares in self._limits)

    def full_scope(self, size: int) -> Scope | None:
        """Whose share keeps it from growing to `size`, or None if it may."""
        if size > self.size:
            for shares in self._limits:
                if scope := shares.full_scope(self._client, size - self.size, self._interactive):
                    return scope
        return None

    def try_resize(self, size: int) -> bool:
        fits = self.full_scope(size) is None
        if fits:
            self.resize(size)
        return fits

    def resize(self, size: int) -> None:
        """For what is already held, and for giving back."""
        if size != self.size:
            for shares in self._limits:
                shares.add(self._client, size - self.size, self._interactive)
            self.size = size

    def transfer(self, client: Client, interactive: bool) -> None:
        if client != self._client or interactive != self._interactive:
            size = self.size
            self.resize(0)
            self._client, self._interactive = client, interactive
            self.resize(size)
