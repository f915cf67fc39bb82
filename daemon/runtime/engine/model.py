"""A GGUF model in memory."""

import ctypes
import hashlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.runtime.engine.binding import engine_log, llama
from llmuxd.daemon.runtime.engine.state_policy import CUT_ANYWHERE, RETURN_TO_SNAPSHOT, STATELESS, StatePolicy
from llmuxd.daemon.storage.model_file import read_header, shards
from llmuxd.protocol.limits import KIB

# The engine reads these from the environment, and computes or lays out KV differently for them.
_KV_VARIABLES = ("LLAMA_ATTN_ROT_DISABLE", "LLAMA_MOE_RANDOM_ROUTING")


class LoadCancelledError(Exception):
    pass


class Model:
    """With `dry_run`, only the vocabulary and the shapes are loaded: enough to tokenize and to plan memory.

    It can be closed and loaded again, and what it has said of itself holds meanwhile.
    """

    def __init__(self, path: Path, *, repack: bool = True, dry_run: bool = False) -> None:
        self._path = path
        self.handle: Any = None
        self.load(repack=repack, dry_run=dry_run)
        if llama.llama_model_has_encoder(self.handle) or llama.llama_model_is_diffusion(self.handle):
            self.close()
            raise StartupError(f"{path} is not a decoder-only language model")
        self.vocab_size: int = llama.llama_vocab_n_tokens(self.vocab)
        self.trained_context: int = llama.llama_model_n_ctx_train(self.handle)
        self.embedding_size: int = llama.llama_model_n_embd(self.handle)
        self.weight_bytes: int = llama.llama_model_size(self.handle)
        keeps_every_position = not (
            llama.llama_model_is_recurrent(self.handle)
            or llama.llama_model_is_hybrid(self.handle)
            or llama.llama_model_n_swa(self.handle)
        )
        self.name = self._metadata("general.name")
        self.is_encoder = read_header(path).kind == "embedding"
        self.vector_size: int = llama.llama_model_n_embd_out(self.handle)
        self.policy: StatePolicy = (
            STATELESS if self.is_encoder else CUT_ANYWHERE if keeps_every_position else RETURN_TO_SNAPSHOT
        )

    def load(
        self,
        *,
        repack: bool = True,
        dry_run: bool = False,
        mapped: bool = False,
        is_cancelled: Callable[[], bool] | None = None,
    ) -> None:
        """`is_cancelled` is asked before each tensor."""
        self.close()
        _require_gguf(self._path)
        params = llama.llama_model_default_params()
        params.load_mode = llama.LLAMA_LOAD_MODE_MMAP if mapped else llama.LLAMA_LOAD_MODE_NONE
        params.use_extra_bufts = repack
        params.no_alloc = dry_run
        params.n_gpu_layers = 0
        if is_cancelled:
            params.progress_callback = llama.llama_progress_callback(lambda *_: not is_cancelled())
        engine_log.errors.clear()
        engine_log.sizes.clear()
        handle = llama.llama_model_load_from_file(os.fsencode(self._path), params)
        if not handle and is_cancelled and is_cancelled():
            raise LoadCancelledError
        if not handle:
            errors = engine_log.errors
            reason = errors[0].rpartition("error loading model: ")[2] if errors else "unreadable"
            raise StartupError(
                f"cannot load the model {self._path}, which may be cut short or damaged: {reason}"
            )
        self._vocab, self.handle = llama.llama_model_get_vocab(handle), handle

    @property
    def vocab(self) -> Any:
        if not self.handle:
            raise RuntimeError("the model is closed")
        return self._vocab

    def chat_template(self) -> str | None:
        source: bytes | None = llama.llama_model_chat_template(self.handle, ctypes.c_char_p(None))
        return source.decode(errors="replace") if source else None

    def kv_variant(self, cells: int) -> str:
        """What decides its KV in a pool of `cells` tokens, besides its files, KV type and engine."""
        variant = "".join(f" {name}={os.environ[name]}" for name in _KV_VARIABLES if name in os.environ)
        # LongRoPE turns keys by other angles once the whole pool is longer than this.
        short = self._metadata(
            f"{self._metadata('general.architecture')}.rope.scaling.original_context_length"
        )
        return variant + (" long" if short and cells > int(short) else "")

    def _metadata(self, key: str) -> str:
        value = ctypes.create_string_buffer(128)
        llama.llama_model_meta_val_str(self.handle, key.encode(), value, len(value))
        return value.value.decode(errors="replace")

    def close(self) -> None:
        handle, self.handle = self.handle, None
        if handle:
            llama.llama_model_free(handle)


def _require_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise StartupError(f"cannot read the model {path}: {error.strerror}") from None
    if magic != b"GGUF":
        raise StartupError(f"{path} is not a GGUF model file; `llmuxctl pull` fetches one")


def fingerprint(path: Path) -> bytes:
    """Identifies a model by its whole content: a fine-tune can share its name, size and header."""
    digest = hashlib.blake2b(digest_size=16)
    buffer = memoryview(bytearray(256 * KIB))
    for shard in shards(path):
        with shard.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                # A checksum for each piece: a cryptographic hash of every byte takes a board ten seconds.
                digest.update(zlib.crc32(buffer[:count]).to_bytes(4, "little"))
    return digest.digest()
