"""To which of its earlier positions a model's sequence can return. The ledger and the scheduler ask here."""

from abc import ABC, abstractmethod


class StatePolicy(ABC):
    # Whether each position has state of its own, so that a sequence can be shared and stored in blocks.
    is_paged: bool
    # Whether tokens that a step computed can be taken back, as wrong guesses and interrupted chunks must be.
    can_undo: bool
    # Whether it has state at all. Without, a job must be computed in one step.
    keeps_state = True

    @abstractmethod
    def nearest(self, held: int, length: int) -> int:
        """The most of its first `length` tokens that a sequence of `held` tokens can go on from."""

    @abstractmethod
    def snapshot_at(self, history_length: int) -> int:
        """Where a job that runs past its owner's history must leave a copy behind, or 0 if nowhere."""

    def reaches(self, held: int, length: int) -> bool:
        return self.nearest(held, length) == length


class _CutAnywhere(StatePolicy):
    """Plain attention."""

    is_paged = can_undo = True

    def nearest(self, held: int, length: int) -> int:
        return length

    def snapshot_at(self, history_length: int) -> int:
        return 0


class _ReturnToSnapshot(StatePolicy):
    """Recurrent, hybrid and sliding-window state. Its only snapshots are the ends of sequences."""

    is_paged = can_undo = False

    def nearest(self, held: int, length: int) -> int:
        return length if length == held else 0

    def snapshot_at(self, history_length: int) -> int:
        return history_length


class _Stateless(_ReturnToSnapshot):
    """An encoder."""

    can_undo = True
    keeps_state = False


STATELESS = _Stateless()
CUT_ANYWHERE = _CutAnywhere()
RETURN_TO_SNAPSHOT = _ReturnToSnapshot()
