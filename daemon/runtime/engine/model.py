"""A GGUF model in memory."""

import ctypes
import hashlib
import os
import re
import zlib
from pathlib import Path

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.runtime.engine.binding import error_lines, llama
from llmuxd.protocol.limits import KIB

_SHARD_NAME = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", re.DOTALL)
# The engine reads these from the environment, and computes or lays out KV differently for them.
_KV_VARIABLES = ("LLAMA_ATTN_ROT_DISABLE", "LLAMA_MOE_RANDOM_ROUTING")


class Model:
    """With `dry_run`, only the vocabulary and the shapes are loaded, which is enough to plan memory."""

    def __init__(self, path: Path, *, repack: bool = True, dry_run: bool = False) -> None:
        _require_gguf(path)
        params = llama.llama_model_default_params()
        # Mapped weights would be held twice once repacked, and could be paged out under a running turn.
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE
        params.use_extra_bufts = repack
        params.no_alloc = dry_run
        params.n_gpu_layers = 0
        error_lines.clear()
        self.handle = llama.llama_model_load_from_file(os.fsencode(path), params)
        if not self.handle:
            reason = error_lines[0].rpartition("error loading model: ")[2] if error_lines else "unreadable"
            raise StartupError(f"cannot load the model {path}, which may be cut short or damaged: {reason}")
        if llama.llama_model_has_encoder(self.handle) or llama.llama_model_is_diffusion(self.handle):
            raise StartupError(f"{path} is not a decoder-only language model")
        self.vocab = llama.llama_model_get_vocab(self.handle)
        self.vocab_size: int = llama.llama_vocab_n_tokens(self.vocab)
        self.trained_context: int = llama.llama_model_n_ctx_train(self.handle)
        self.embedding_size: int = llama.llama_model_n_embd(self.handle)
        self.weight_bytes: int = llama.llama_model_size(self.handle)
        # Only plain attention keeps every position, so that a sequence can be cut anywhere.
        self.can_cut = not (
            llama.llama_model_is_recurrent(self.handle)
            or llama.llama_model_is_hybrid(self.handle)
            or llama.llama_model_n_swa(self.handle)
        )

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
        llama.llama_model_free(self.handle)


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
    for shard in _shards(path):
        with shard.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                # A checksum for each piece: a cryptographic hash of every byte takes a board ten seconds.
                digest.update(zlib.crc32(buffer[:count]).to_bytes(4, "little"))
    return digest.digest()


def _shards(path: Path) -> list[Path]:
    """The engine is given the first file of a split model, and finds the others by its name."""
    if not (name := _SHARD_NAME.fullmatch(path.name)):
        return [path]
    others = (path.with_name(f"{name[1]}{number:05}{name[2]}") for number in range(2, int(name[3]) + 1))
    return [path, *filter(Path.exists, others)]
