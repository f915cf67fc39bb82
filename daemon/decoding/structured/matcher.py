"""Matches bytes against a program, with an automaton that is built as it is walked.

A stack holds return addresses, loop counters and registers, and on top the address of the next instruction.
A state is every stack that the text so far can have led to, each waiting for a byte.
"""

import codecs
from collections.abc import Iterator
from typing import Any

from llmuxd.daemon.decoding.structured.compilation import too_large
from llmuxd.daemon.decoding.structured.distinct import OPEN, OPENING, Reading
from llmuxd.daemon.decoding.structured.memo import Memo
from llmuxd.daemon.decoding.structured.program import (
    CALL,
    ENTER,
    LOOP,
    PEEK,
    RETURN,
    RUN,
    SET,
    START,
    UNBOUNDED,
    Program,
)
from llmuxd.protocol.errors import LlmuxdError

MAX_FORCED_BYTES = 256
MAX_STACK_DEPTH = 400
MAX_STATE_BYTES = 32 * 1024
# Work is counted in stacks handled, each under a microsecond.
_MAX_STATE_WORK = 4000
_MAX_CALL_WORK = 20_000
_WORK_PER_BYTE = 100
_MAX_SEARCH_WORK = 100_000

_AFTER_DIGITS = sum(1 << byte for byte in b".e,]}")

_GRAMMAR_BYTES = 600
_STATE_BYTES = 360
_REGISTER_BYTES = 160

_Stack = tuple[Any, ...]


def too_ambiguous() -> LlmuxdError:
    message = "the schema or grammar is too ambiguous: too many alternatives are open at once"
    return too_large(message, MAX_STATE_BYTES)


def _size_of(stacks: tuple[_Stack, ...]) -> int:
    return 88 * len(stacks) + 8 * sum(map(len, stacks))


class Grammar:
    def __init__(self, program: Program, memo: Memo) -> None:
        self.program = program
        self.memo = memo
        self.weight = _GRAMMAR_BYTES + program.num_bytes
        # Only ever rises. Callers bound their own work by how far it has moved.
        self.work = 0
        self._states: dict[tuple[_Stack, ...], State] = {}

    @property
    def start(self) -> State:
        return self.state_from(((0,),))

    def state_from(self, stacks: tuple[_Stack, ...]) -> State:
        state = self._states.get(stacks)
        if state is None:
            waiting, can_end = self._run_to_bytes(stacks)
            num_bytes = _size_of(waiting)
            if num_bytes > MAX_STATE_BYTES:
                raise too_ambiguous()
            state = State(self, waiting, can_end)
            num_bytes += _REGISTER_BYTES * sum(self.program.code[stack[-1]] == RUN for stack in stacks)
            self.memo.store(self._states, stacks, state, _STATE_BYTES + num_bytes + _size_of(stacks))
        return state

    def move(self, stacks: tuple[_Stack, ...], byte: int) -> list[_Stack]:
        """Those of the waiting stacks that match the byte, just after it."""
        code, masks = self.program.code, self.program.masks
        moved: list[_Stack] = []
        opened: list[_Stack] = []
        for stack in stacks:
            address = stack[-1]
            operation = code[address]
            if operation == byte:
                moved.append((*stack[:-1], address + 1))
            elif operation == RUN:
                machine = self.program.machines[code[address + 1]]
                self.work += machine.work
                steps = machine.steps(stack[-2])
                moved += [(*stack[:-2], register, address) for step, register in steps if step == byte]
            elif operation >= SET and masks[code[address + 1]] >> byte & 1:
                (moved if operation == SET else opened).append((*stack[:-1], address + 2))
        self.work += 4 + len(moved) + len(stacks) // 4
        for stack in opened:
            moved += self.move(self._run_to_bytes((stack,))[0], byte)
        return moved

    def _run_to_bytes(self, stacks: tuple[_Stack, ...]) -> tuple[tuple[_Stack, ...], bool]:
        """Runs each stack until it needs a byte. Also says whether one of them ran to the end."""
        code, counts = self.program.code, self.program.counts
        pending, seen, waiting = list(stacks), set(), []
        work = 0
        while pending:
            stack = pending.pop()
            work += 1 + len(stack) // 16
            if work > _MAX_STATE_WORK:
                raise too_ambiguous()
            if stack in seen:
                continue
            seen.add(stack)
            if not stack:
                continue
            if len(stack) > MAX_STACK_DEPTH:
                raise too_large("the reply nests too deeply in its schema or grammar", MAX_STACK_DEPTH)
            address = stack[-1]
            operation = code[address]
            if operation <= PEEK:
                waiting.append(stack)
            elif operation == RETURN:
                pending.append(stack[:-1])
            elif operation == ENTER:
                pending.append((*stack[:-1], 0, address + 1))
            elif operation == LOOP:
                below, count, index = stack[:-2], stack[-2], code[address + 1]
                least, most = counts[index], counts[index + 1]
                if count >= least:
                    pending.append((*below, address + 3))
                if count < most:
                    # Past the minimum of an open loop all counts are alike, so the same state comes round.
                    count = min(count + 1, least) if most == UNBOUNDED else count + 1
                    pending.append((*below, count, address, code[address + 2]))
            elif operation == START:
                pending.append((*stack[:-1], self.program.machines[code[address + 1]].start, address + 2))
            elif operation == RUN:
                machine, below, register = self.program.machines[code[address + 1]], stack[:-2], stack[-2]
                work += machine.work
                if any(machine.steps(register)):
                    waiting.append(stack)
                if machine.can_end(register):
                    pending.append((*below, address + 3 + code[address + 2]))
                for part, following in machine.calls(register):
                    pending.append((*below, following, address, code[address + 3 + part]))
            else:
                after = address + 1 + operation - CALL
                if after - address > _MAX_STATE_WORK:
                    raise too_ambiguous()
                # A call in last place needs no return address, so right recursion does not deepen the stack.
                below = stack[:-1] if code[after] == RETURN else (*stack[:-1], after)
                pending.extend([(*below, target) for target in code[address + 1 : after]])
        self.work += work
        return tuple(sorted(waiting, key=hash)), () in seen


class State:
    """A position in a grammar. It never changes, and some text always leads from it to an end."""

    __slots__ = ("_stacks", "_successors", "can_end", "grammar", "must_end", "next_bytes", "notes")

    def __init__(self, grammar: Grammar, stacks: tuple[_Stack, ...], can_end: bool) -> None:
        self.grammar = grammar
        self.can_end = can_end
        self.must_end = not stacks
        self._stacks = stacks
        self._successors: dict[int, State] = {}
        # Results worked out for this state, stored through the grammar's memo.
        self.notes: dict[object, Any] = {}
        # A mask of the bytes that may follow.
        self.next_bytes = 0
        code, masks = grammar.program.code, grammar.program.masks
        for stack in stacks:
            operation = code[stack[-1]]
            if operation < SET:
                self.next_bytes |= 1 << operation
            elif operation == RUN:
                for byte, _ in grammar.program.machines[code[stack[-1] + 1]].steps(stack[-2]):
                    self.next_bytes |= 1 << byte
            else:
                self.next_bytes |= masks[code[stack[-1] + 1]]

    def advance(self, data: bytes) -> State | None:
        """The state after `data`, or None if the grammar does not allow it."""
        state, num_matched = self.walk(data)
        return state if num_matched == len(data) else None

    def walk(self, data: bytes) -> tuple[State, int]:
        """Follows `data` as far as it is allowed: the state reached, and after how many bytes."""
        state, work_before = self, self.grammar.work
        for position, byte in enumerate(data):
            successor = state._successors.get(byte)
            if successor is None:
                if not state._allows(byte):
                    return state, position
                if self.grammar.work - work_before > _MAX_CALL_WORK + _WORK_PER_BYTE * position:
                    raise too_ambiguous()
                successor = state._build_successor(byte)
            state = successor
        return state, len(data)

    def forced(self) -> bytes:
        """The text that every continuation begins with, in whole characters."""
        if self.can_end or self.next_bytes.bit_count() != 1:
            return b""
        text: bytes | None = self.notes.get("forced")
        if text is None:
            text = self._find_forced()
            self.grammar.memo.store(self.notes, "forced", text, 40 + len(text))
        return text

    def digit_counts(self) -> int:
        """At or in a JSON number: bit n is set if its whole part can have exactly n more digits.

        Searching for that from outside may not end, since some numerals each have a state of their own.
        """
        counts: int | None = self.notes.get("digits")
        if counts is None:
            counts = self._find_digit_counts() | (self.can_end or bool(self.next_bytes & _AFTER_DIGITS))
            self.grammar.memo.store(self.notes, "digits", counts)
        return counts

    def _allows(self, byte: int) -> bool:
        return bool(self.next_bytes >> byte & 1)

    def _find_digit_counts(self) -> int:
        code, machines = self.grammar.program.code, self.grammar.program.machines
        counts, others = 0, []
        for stack in self._stacks:
            told = machines[code[stack[-1] + 1]].digit_counts(stack[-2]) if code[stack[-1]] == RUN else None
            counts |= told or 0
            others += [stack] * (told is None)
        for digit in b"0123456789":
            if moved := self.grammar.move(tuple(others), digit):
                counts |= self.grammar.state_from(tuple(moved)).digit_counts() << 1
        return counts

    def _find_forced(self) -> bytes:
        text, state = bytearray(), self
        work_limit = self.grammar.work + _MAX_CALL_WORK + _WORK_PER_BYTE * MAX_FORCED_BYTES
        while not state.can_end and state.next_bytes.bit_count() == 1 and len(text) < MAX_FORCED_BYTES:
            if self.grammar.work > work_limit:
                raise too_ambiguous()
            text.append(state.next_bytes.bit_length() - 1)
            state, _ = state.walk(bytes(text[-1:]))
        _, num_whole = codecs.utf_8_decode(text, "ignore", False)
        return bytes(text[:num_whole])

    def _build_successor(self, byte: int) -> State:
        successor = self.grammar.state_from(tuple(self.grammar.move(self._stacks, byte)))
        if byte in b"[{" and any(self._opens_distinct(stack, byte) for stack in self._stacks):
            successor = _DistinctState(successor, Reading().opened(byte))
        self.grammar.memo.store(self._successors, byte, successor)
        return successor

    def _opens_distinct(self, stack: _Stack, byte: int) -> bool:
        return stack[-2:-1] == (OPENING,) and bool(self.grammar.move((stack,), byte))


class _DistinctState(State):
    """A position within an array or object whose items must differ. It is never cached."""

    __slots__ = ("_plain", "_reading")

    def __init__(self, plain: State, reading: Reading) -> None:
        super().__init__(plain.grammar, (), can_end=False)
        self.must_end = False
        self._plain, self._reading = plain, reading
        del self.next_bytes

    def __getattr__(self, name: str) -> int:
        """Works out `next_bytes` on first use. It is dear, and most states are only passed through."""
        if name != "next_bytes":
            raise AttributeError(name)
        risky = self._plain.next_bytes & self._reading.risky_bytes()
        barred = sum(1 << byte for byte in _bytes_in(risky) if not self._has_way_out(byte))
        self.next_bytes = self._plain.next_bytes ^ barred
        return self.next_bytes

    def walk(self, data: bytes) -> tuple[State, int]:
        # Most tokens stay inside a string, and need no state for each byte.
        is_inside = self._reading.in_string and b'"' not in data
        if is_inside and len(data) > 1 and (plain := self._plain.advance(data)):
            reached = _DistinctState(plain, self._reading.extended(data))
            if not reached._reading.num_rivals or reached.next_bytes:
                return reached, len(data)
        return super().walk(data)

    def _allows(self, byte: int) -> bool:
        return self._plain._allows(byte) and self._has_way_out(byte)

    def digit_counts(self) -> int:
        return self._plain.digit_counts()

    def _build_successor(self, byte: int) -> State:
        plain, reading = self._step(self._plain, self._reading, byte)
        return _DistinctState(plain, reading) if reading and reading.collections else plain

    def _step(self, plain: State, reading: Reading, byte: int) -> tuple[State, Reading | None]:
        successor, after = plain._successors.get(byte) or plain._build_successor(byte), reading.after(byte)
        if isinstance(successor, _DistinctState):
            return successor._plain, after and after.opened(byte)
        # The branches of a union that wanted distinct items may all have been left.
        if not reading.in_string and not any(OPEN in stack for stack in plain._stacks):
            return successor, Reading()
        return successor, after

    def _has_way_out(self, first: int) -> bool:
        """Whether some text that begins with this byte gets clear of all earlier items."""
        pending = [(self._plain, self._reading, first)]
        work_limit = self.grammar.work + _MAX_SEARCH_WORK
        while pending:
            # The search has its own bound, as its steps are no sign of an ambiguous grammar.
            work_limit -= 8 + pending[-1][1].num_rivals // 4
            if self.grammar.work > work_limit:
                raise too_ambiguous()
            origin, before, byte = pending.pop()
            plain, reading = self._step(origin, before, byte)
            if reading is not None:
                if not reading.num_rivals or plain.next_bytes & ~reading.risky_bytes():
                    return True
                # If more items must follow a fresh one, the compiler saw to it that values are left.
                if before is not self._reading and reading.is_past_fresh_item:
                    return True
                # The last is tried first, and a mark that ends a number tells soonest.
                order = sorted(_bytes_in(plain.next_bytes), key=b',]}"'.find)
                pending += ((plain, reading, byte) for byte in order)
        return False


def _bytes_in(mask: int) -> Iterator[int]:
    while mask:
        yield (byte := mask.bit_length() - 1)
        mask ^= 1 << byte
