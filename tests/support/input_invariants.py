"""What must hold of the codec, request validation and the block reader, whatever bytes they are given."""

import json
import math

import msgpack

from llmuxd.daemon.runtime.kv.block_files import HEADER_BYTES, BlockFiles, block_path
from llmuxd.daemon.server.params import check_params
from llmuxd.daemon.server.signatures import signatures
from llmuxd.protocol import codec
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import Limits

# Small, so that a fuzzer's inputs reach them.
MESSAGE_BYTES = 1024
SIGNATURES = signatures(Limits(history_bytes=96, schema_bytes=64))
_REFUSALS = (Code.INVALID_REQUEST, Code.TOO_LARGE)


def check_refusal(error):
    """It blames the request, is short, and can be sent."""
    assert error.code in _REFUSALS
    assert len(codec.encode_error(1, error)) < 2048


def _decode(data, piece_bytes):
    decoder, seen = codec.Decoder(MESSAGE_BYTES, max_values=200), []
    try:
        for start in range(0, len(data), piece_bytes):
            decoder.feed(data[start : start + piece_bytes])
            while message := decoder.next_message():
                if isinstance(message, codec.BadRequest):
                    check_refusal(message.error)
                seen.append(message)
            assert decoder.buffered_bytes <= 2 * (MESSAGE_BYTES + piece_bytes) + 64
    except LlmuxdError as error:
        check_refusal(error)
        seen.append("refused")
    return seen


def check_codec(data, piece_bytes):
    """Messages or our own error, the same however the bytes are cut, and what msgpack itself reads."""
    messages = _decode(data, len(data) or 1)
    # Compared as text, since NaN differs from itself.
    assert repr(_decode(data, piece_bytes)) == repr(messages)
    if messages and isinstance(request := messages[0], codec.Request):
        unpacker = msgpack.Unpacker()
        unpacker.feed(data)
        _, number, _, params = unpacker.unpack()
        assert repr((number, params or [{}])) == repr((request.id, [request.params]))


def check_request(method, params):
    """Refused with the parameter's name, or else plain JSON values that pass again unchanged."""
    signature = SIGNATURES[method]
    try:
        checked = check_params(params, *signature)
    except LlmuxdError as error:
        check_refusal(error)
        assert error.details["parameter"] in error.message
        return
    assert set(signature.required) <= checked.keys() <= signature.checks.keys()
    assert json.loads(json.dumps(checked, allow_nan=False)) == checked
    assert check_params(checked, *signature) == checked
    assert all(math.isfinite(value) for value in checked.values() if isinstance(value, float))


class StoredBlock:
    """One block in a directory of its own, to be damaged."""

    _MODEL = b"f" * 16
    _NAME = f"{_MODEL.hex()}/block"
    _KEY = b"k" * 16
    _PAYLOAD = bytes(range(48))

    def __init__(self, directory):
        self._files = BlockFiles(directory)
        list(self._files.open([self._MODEL]))
        self._files.write(self._NAME, self._KEY, memoryview(self._PAYLOAD), durable=False)
        self._path = directory / self._NAME
        self._whole = self._path.read_bytes()

    def check_damage(self, flips, length, slot_bytes):
        """XORs the file with `flips` and cuts or pads it. The reader gives the true payload or OSError."""
        whole = self._whole.ljust(length, b"\0")[:length]
        damaged = bytes(a ^ b for a, b in zip(whole, flips.ljust(length, b"\0"), strict=False))
        self._path.write_bytes(damaged)
        slot = memoryview(bytearray(slot_bytes))
        try:
            size = self._files.read(self._NAME, self._KEY, slot)
        except OSError:
            assert damaged != self._whole or HEADER_BYTES + slot_bytes < len(damaged)
        else:
            assert slot[:size] == self._PAYLOAD

    def check_stray_file(self, name):
        """Start-up lists a file as a block that it can find again by name, or deletes it."""
        (self._path.parent / name).write_bytes(b"")
        found = [block_path(span, owner) for span, owner, _ in self._files.open([self._MODEL])]
        left = list(self._path.parent.iterdir())
        for path in left:
            path.unlink()
        assert found == [f"{path.parent.name}/{path.name}" for path in left]
