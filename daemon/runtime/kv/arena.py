"""The staging buffers through which KV moves between the engine and the disk."""

import mmap

from llmuxd.daemon.memory.allocator import whole_pages

# Slots that neither direction may take from the other, so that slow writes never stop reads, nor the reverse.
_KEPT_SLOTS = 1


class Arena:
    """One allocation, cut into page-aligned slots. It is freed with the last of them."""

    def __init__(self, slots: int, payload_bytes: int) -> None:
        self.slot_bytes = size = whole_pages(payload_bytes)
        memory = memoryview(mmap.mmap(-1, slots * size, flags=mmap.MAP_PRIVATE) if slots else b"")
        self._free = [memory[index * size : (index + 1) * size] for index in range(slots)]
        self._most = slots - _KEPT_SLOTS
        self._taken = {"read": 0, "write": 0}

    def take(self, purpose: str) -> memoryview | None:
        if not self._free or self._taken[purpose] >= self._most:
            return None
        self._taken[purpose] += 1
        return self._free.pop()

    def give_back(self, purpose: str, slot: memoryview) -> None:
        self._taken[purpose] -= 1
        self._free.append(slot)

    def in_use(self, purpose: str) -> int:
        return self._taken[purpose]
