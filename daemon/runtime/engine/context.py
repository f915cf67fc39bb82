"""The llama context: one unified KV cache, and the steps that run on it. For one thread at a time."""

import ctypes
import math
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.common.tokens import make_tokens
from llmuxd.daemon.memory.lending import LendableMemory
from llmuxd.daemon.runtime.engine.binding import engine_log, llama
from llmuxd.daemon.runtime.engine.model import Model
from llmuxd.daemon.runtime.engine.step import Cut, Feed, Load, Outcome, Pick, Save, Share, Step, StepResult
from llmuxd.daemon.runtime.engine.tensors import buffers_of, data_address, kv_tensors

BATCH_TOKENS = 128
KV_TYPES = {"f16": llama.GGML_TYPE_F16, "q8_0": llama.GGML_TYPE_Q8_0}
ABORTED = 2
_SAMPLED_LOGITS = 16
# The engine polls its abort callback after every graph node. `strlen` on a flag answers without taking
# the GIL, which a Python callback does hundreds of times a token.
_READ_FLAG = ctypes.cast(ctypes.CDLL(None).strlen, llama.ggml_abort_callback)


@dataclass(frozen=True)
class ContextShape:
    cells: int
    sequences: int  # also the most logit rows a step may ask for; the last sequence is scratch
    kv_type: str
    threads: int


class Context:
    def __init__(self, model: Model, shape: ContextShape) -> None:
        self._policy = model.policy
        self._threads = shape.threads
        self.needed_back = False  # set from the loop, to stop running on
        self._scratch = shape.sequences - 1
        self._abort_flag = ctypes.create_string_buffer(2)
        params = llama.llama_context_default_params()
        self._batch = self._configure(params, shape)
        params.n_threads = params.n_threads_batch = shape.threads
        params.kv_unified = params.swa_full = params.no_perf = True
        params.abort_callback = _READ_FLAG
        params.abort_callback_data = ctypes.addressof(self._abort_flag)
        engine_log.errors.clear()
        self.handle = llama.llama_init_from_model(model.handle, params)
        if not self.handle:
            raise StartupError(
                f"the engine cannot run this model: {engine_log.errors[0] if engine_log.errors else shape}"
            )
        self._memory = llama.llama_get_memory(self.handle)
        self.loras: dict[bytes, Any] = {}  # the handles of the loaded adapters, by digest
        self._adapter = b""
        self._has_unchecked_kv = False  # from an adapter's step that was interrupted
        self._vocab_size = model.vocab_size
        # The engine tells where its KV is only once there is some.
        self.kv_tensors: list[int] = []
        self.kv = LendableMemory([])

    def _configure(self, params: Any, shape: ContextShape) -> Batch:
        params.n_ctx = shape.cells
        params.n_batch = params.n_ubatch = BATCH_TOKENS
        params.n_seq_max = params.n_outputs_max = shape.sequences
        params.type_k = params.type_v = KV_TYPES[shape.kv_type]
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        return Batch(shape.sequences, BATCH_TOKENS)

    @property
    def has_found_kv(self) -> bool:
        return bool(self.kv_tensors) or not self._memory

    @property
    def kv_alignment(self) -> int:
        """In bytes, up to a page. It is known after the first computed token."""
        return math.gcd(4096, *map(data_address, self.kv_tensors))

    def set_interrupted(self, interrupted: bool) -> None:
        """Stops the running step at its next graph node. The one method that any thread may call."""
        self._abort_flag[0] = b"\1" if interrupted else b"\0"

    def run(self, step: Step) -> StepResult:
        if self.kv.is_lent and _touches_kv(step) and self.kv.take_back():
            return StepResult(Outcome.RECLAIMED)
        result = self._run(step)
        if not self.has_found_kv:
            self.kv_tensors = kv_tensors(self._memory)
            self.kv = LendableMemory(buffers_of(self.kv_tensors))
        return result

    def _run(self, step: Step) -> StepResult:
        for op in step.ops:
            if isinstance(op, Cut):
                self._cut(op.sequence, op.length)
            elif isinstance(op, Share):
                llama.llama_memory_seq_cp(self._memory, op.source, op.target, 0, op.length)
            elif isinstance(op, Save):
                self._save(op)
            elif isinstance(op, Load):
                self._load(op)
                if op.refused:
                    return StepResult(Outcome.LOST, reason="the engine refused a stored block")
            else:
                llama.llama_memory_clear(self._memory, False)
        if not step.feeds:
            return StepResult(Outcome.COMPUTED)
        if step.threads != self._threads:
            self._threads = step.threads
            llama.llama_set_n_threads(self.handle, step.threads, step.threads)
        if step.adapter != self._adapter:
            self._use_adapter(step.adapter)
        if step.between_nodes:
            return self._compute_calling(step.between_nodes, step.feeds)
        result = self._compute(step.feeds)
        return self._run_on(step.feeds[0], result) if step.feeds[0].run_on else result

    def _use_adapter(self, digest: bytes) -> None:
        handles = (llama.llama_adapter_lora_p_ctypes * 1)(*([self.loras[digest]] if digest else []))
        llama.llama_set_adapters_lora(self.handle, handles, bool(digest), (ctypes.c_float * 1)(1.0))
        self._adapter = digest

    def _compute_calling(self, between_nodes: Callable[[], None], feeds: list[Feed]) -> StepResult:
        def is_interrupted(_: object) -> bool:
            between_nodes()
            return bool(self._abort_flag.value)

        callback, flag = llama.ggml_abort_callback(is_interrupted), ctypes.addressof(self._abort_flag)
        llama.llama_set_abort_callback(self.handle, callback, flag)
        try:
            return self._compute(feeds)
        finally:
            llama.llama_set_abort_callback(self.handle, _READ_FLAG, flag)

    def _run_on(self, feed: Feed, result: StepResult) -> StepResult:
        """Feeds picked tokens straight back. A trip through the event loop costs 3% of a one-token step."""
        start = feed.start + len(feed.tokens)
        while result.picks and isinstance(pick := result.picks[0], Pick) and not self.needed_back:
            if pick.done or pick.likely or not pick.accepted + 1 == len(pick.tokens) <= feed.run_on:
                break
            latest = make_tokens(pick.tokens[-1:])
            more = self._compute(
                [Feed(feed.sequence, start + pick.accepted, latest, feed.guesses, feed.picker)]
            )
            if more.outcome is Outcome.INTERRUPTED:
                break
            if not (more.picks and isinstance(after := more.picks[0], Pick)):
                return more
            result.picks[0] = Pick(pick.tokens + after.tokens, len(pick.tokens), after.done, after.likely)
        return result

    def _compute(self, feeds: list[Feed]) -> StepResult:
        is_suspect = bool(self._adapter) or self._has_unchecked_kv
        rows = self._batch.fill(feeds, last_rows=is_suspect)
        started = time.monotonic()
        status = llama.llama_decode(self.handle, self._batch.struct)
        seconds = time.monotonic() - started
        if status == ABORTED:
            self._has_unchecked_kv = is_suspect
            for feed in feeds:
                self._cut(feed.sequence, self._policy.nearest(feed.start + len(feed.tokens), feed.start))
            return StepResult(Outcome.INTERRUPTED)
        if status:
            return StepResult(Outcome.FAILED, reason=f"llama_decode returned {status}")
        if is_suspect and not all(self._is_sound(each.stop - 1) for each in rows):
            # Attention multiplies even freed and masked cells by 0, so a NaN in one spoils every sequence.
            llama.llama_memory_clear(self._memory, True)
            outcome = Outcome.LOST if self._has_unchecked_kv else Outcome.DIVERGED
            self._has_unchecked_kv = False
            return StepResult(outcome, reason="an adapter gave values that are not numbers")
        return StepResult(Outcome.COMPUTED, list(map(_pick, feeds, rows, strict=False)), seconds)

    def _is_sound(self, row: int) -> bool:
        """A NaN anywhere spreads to every logit. Some kernels turn it into 0."""
        sample = self.logits(row)[0 : self._vocab_size : self._vocab_size // _SAMPLED_LOGITS + 1]
        return 0 < math.hypot(*sample) < math.inf

    def _cut(self, sequence: int, length: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, length, -1)

    def _save(self, op: Save) -> None:
        llama.llama_memory_seq_cp(self._memory, op.sequence, self._scratch, op.start, op.end)
        op.size = llama.llama_state_seq_get_data(
            self.handle, _address(op.buffer), len(op.buffer), self._scratch
        )
        self._cut(self._scratch, 0)

    def _load(self, op: Load) -> None:
        op.refused = not llama.llama_state_seq_set_data(
            self.handle, _address(op.buffer), len(op.buffer), self._scratch
        )
        if not op.refused:
            llama.llama_memory_seq_cp(self._memory, self._scratch, op.sequence, -1, -1)
        self._cut(self._scratch, 0)

    def length(self, sequence: int) -> int:
        """How many positions the engine holds for a sequence."""
        return int(llama.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def logits(self, row: int) -> Any:
        return llama.llama_get_logits_ith(self.handle, row)

    def close(self) -> None:
        llama.llama_free(self.handle)


def _touches_kv(step: Step) -> bool:
    return bool(step.feeds) or any(isinstance(op, Save | Load) for op in step.ops)


def _pick(feed: Feed, rows: range) -> Pick | Exception | None:
    try:
        return feed.picker.pick(rows, feed.guesses) if feed.picker else None
    except Exception as error:  # One turn's grammar must not end the others in its batch.
        return error


def _address(buffer: memoryview) -> Any:
    return ctypes.byref(ctypes.c_uint8.from_buffer(buffer))


class Batch:
    """One llama_batch over arrays that are allocated once and refilled for every step."""

    def __init__(self, sequences: int, size: int) -> None:
        self._max_rows = sequences
        self._ids = array("i", range(sequences))
        first_id = self._ids.buffer_info()[0]
        self._id_pointers = [
            array("L", [first_id + index * self._ids.itemsize]) for index in range(sequences)
        ]
        self._tokens = array("i", [0] * size)
        self._positions = array("i", [0] * size)
        self._id_counts = array("i", [1] * size)
        self._owners = array("L", [first_id] * size)
        self._wanted = array("b", [0] * size)
        self._none_wanted = self._wanted[:]
        self.struct = llama.llama_batch()
        columns = {
            "token": self._tokens,
            "pos": self._positions,
            "n_seq_id": self._id_counts,
            "seq_id": self._owners,
            "logits": self._wanted,
        }
        for name, column in columns.items():
            setattr(self.struct, name, ctypes.cast(column.buffer_info()[0], type(getattr(self.struct, name))))

    def fill(self, feeds: list[Feed], last_rows: bool = False) -> list[range]:
        """Returns each feed's logit rows. Too many tokens or rows would kill the process, so they raise.

        With `last_rows`, a feed that has no picker gets one too.
        """
        self._wanted[:] = self._none_wanted
        all_rows = []
        end = 0
        for feed in feeds:
            tokens = feed.tokens + feed.guesses
            start, end = end, end + len(tokens)
            if end > len(self._tokens):
                raise ValueError("the step has too many tokens")
            self._tokens[start:end] = tokens
            self._positions[start:end] = array("i", range(feed.start, feed.start + len(tokens)))
            self._owners[start:end] = self._id_pointers[feed.sequence] * len(tokens)
            rows = range(end - len(feed.guesses) - 1 if feed.picker or last_rows else end, end)
            for row in rows:
                self._wanted[row] = 1
            all_rows.append(rows)
        if sum(map(len, all_rows)) > self._max_rows:
            raise ValueError("the step asks for too many logit rows")
        self.struct.n_tokens = end
        return all_rows

    def want_every_row(self) -> None:
        ctypes.memset(self.struct.logits, 1, self.struct.n_tokens)
