"""The daemon's options. Each is a flag and a key in the INI file; a flag wins."""

import argparse
import configparser
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from llmuxd.board.cpu import parse_cpu_list
from llmuxd.daemon.common.errors import StartupError
from llmuxd.protocol.limits import GIB, KIB, MIB, Limits
from llmuxd.protocol.version import VERSION


class ValueType(NamedTuple):
    parse: Callable[[str], Any]  # raises ValueError or KeyError
    accepted: str
    placeholder: str


def byte_size(text: str) -> int:
    """Bytes, from text such as 320M. argparse calls a bad value by this function's name."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmg])i?)?b?", text.lower())
    if not match:
        raise ValueError(text)
    return int(float(match[1]) * {None: 1, "k": KIB, "m": MIB, "g": GIB}[match[2]])


def _bounded(parse: Callable[[str], int], least: int, most: int) -> Callable[[str], int]:
    def parse_within(text: str) -> int:
        if not least <= (value := parse(text)) <= most:
            raise ValueError(text)
        return value

    return parse_within


def _whole(least: int, most: int = 2**31 - 1) -> ValueType:
    return ValueType(_bounded(int, least, most), f"a whole number from {least} to {most}", "N")


def _size(least: int) -> ValueType:
    return ValueType(
        _bounded(byte_size, least, 2**50), f"a size such as 320M, of at least {least} bytes", "SIZE"
    )


def _choice(**choices: Any) -> ValueType:
    return ValueType(lambda text: choices[text.lower()], f"one of {', '.join(choices)}", "|".join(choices))


def _parse_path(text: str) -> Path:
    if not text or "\0" in text or "\n" in text:
        raise ValueError(text)
    return Path(os.path.expanduser(text))


_PATH = ValueType(_parse_path, "a path", "PATH")
_SWITCH = ValueType(
    lambda text: configparser.ConfigParser.BOOLEAN_STATES[text.lower()], "yes or no", "yes|no"
)


def _option(kind: ValueType, default: Any, help: str) -> Any:
    return field(default=default, metadata={"kind": kind, "help": help})


@dataclass(frozen=True)
class Config:
    model: Path | None = _option(_PATH, None, "a GGUF file (default: what `llmuxctl pull` fetched)")
    model_dir: Path | None = _option(
        _PATH, None, "where the other models are (default: where `llmuxctl pull` puts them)"
    )
    socket: Path | None = _option(
        _PATH, None, "where to listen (default: $LLMUXD_SOCKET, else the user's or the system's)"
    )
    state_dir: Path | None = _option(_PATH, None, "where named sessions and KV are kept")
    memory: int | None = _option(_size(MIB), None, "bound on the whole process's peak resident size")
    threads: int | None = _option(
        _whole(1, 256), None, "the most engine threads (default: usable cores, up to 8)"
    )
    cpu_percent: int | None = _option(
        _whole(1, 25_600), None, "the most CPU for normal and background work; 100 is one core"
    )
    idle_sleep_ms: int | None = _option(_whole(1), None, "free every model after this long with no turn")
    context: int | None = _option(_whole(64, 1 << 20), None, "one session's window in tokens")
    cpus: frozenset[int] | None = _option(
        ValueType(parse_cpu_list, "a list such as 0,2-3", "LIST"), None, "cores to run on"
    )
    serial: Path | None = _option(_PATH, None, "serial device for the diagnostics console")
    serial_baud: int = _option(_whole(50, 4_000_000), 115_200, "its speed")
    serial_control: bool = _option(_SWITCH, False, "let the console abort and close sessions, sleep and wake")
    chat_template: Path | None = _option(_PATH, None, "a Jinja file to use instead of the model's template")
    kv_type: str = _option(_choice(auto="auto", f16="f16", q8_0="q8_0"), "auto", "how KV is held")
    kv_tokens: int | None = _option(_whole(256, 1 << 20), None, "the most tokens that the KV pool holds")
    block_tokens: int = _option(
        _choice(**{str(size): size for size in (16, 32, 64, 128)}), 32, "tokens in a KV block"
    )
    keep_system_prompts: bool = _option(_SWITCH, True, "keep system prompts' KV on disk across restarts")
    first_text_target_ms: int | None = _option(_whole(1), None, "degrade when first text keeps taking longer")
    speculate: bool = _option(_SWITCH, True, "guess tokens when a reply quotes earlier text")
    jump_forward: bool = _option(_SWITCH, True, "write text that a grammar forces without sampling it")
    limits: Limits = field(default_factory=Limits)
    given: frozenset[str] = frozenset()  # the keys that were set rather than defaulted
    check: bool = False


def _limit_kind(name: str) -> ValueType:
    if name.startswith("kv_"):
        return _size(0)
    if name.endswith("_bytes"):
        return _size(KIB)
    return _whole(1, 64) if name == "schema_depth" else _whole(1)


_LIMIT_KINDS = {limit.name: _limit_kind(limit.name) for limit in fields(Limits)}
_OPTIONS = {option.name: option.metadata for option in fields(Config) if option.metadata}
_KINDS: dict[str, ValueType] = {name: option["kind"] for name, option in _OPTIONS.items()} | _LIMIT_KINDS


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "llmuxd", description="Shares local LLMs between apps over a Unix socket.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"llmuxd {VERSION}")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="an INI file with any of the options below"
    )
    parser.add_argument("--check", action="store_true", help="load the model, print the memory plan and exit")
    for name, option in _OPTIONS.items():
        parser.add_argument(_flag(name), metavar=option["kind"].placeholder, help=option["help"])
    limits = parser.add_argument_group("limits")
    for name, kind in _LIMIT_KINDS.items():
        limits.add_argument(_flag(name), metavar=kind.placeholder, help=f"default {getattr(Limits, name)}")
    return parser


def _parse(name: str, text: str, where: str) -> Any:
    try:
        return _KINDS[name].parse(text.strip())
    except ValueError, KeyError, OverflowError:
        raise StartupError(f"{where} must be {_KINDS[name].accepted}, not {text!r}") from None


def _read_file(path: Path) -> dict[str, Any]:
    ini = configparser.ConfigParser(
        interpolation=None, inline_comment_prefixes=("#", ";"), default_section=""
    )
    try:
        # Indentation would otherwise join a key to the value above it.
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
        # Keys may come before any section, so the file is given one of its own, as line 0.
        ini.read_file(["[ ]", *lines])
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text") from None
    except configparser.DuplicateOptionError as error:
        raise StartupError(f"{path}: {error.option} is set twice") from None
    except configparser.DuplicateSectionError as error:
        raise StartupError(f"{path}: [{error.section}] appears twice") from None
    except configparser.ParsingError as error:
        number = error.errors[0][0] - 1
        raise StartupError(
            f"{path}: line {number} must be `key = value`, not {lines[number - 1]!r}"
        ) from None
    values = {}
    for key, text in (item for section in ini.sections() for item in ini.items(section)):
        name = key.replace("-", "_")
        if name not in _KINDS:
            raise StartupError(f"{path}: unknown key {key!r}; accepted: {', '.join(_KINDS)}")
        if name in values:
            raise StartupError(f"{path}: {key} is set twice")
        value = _parse(name, text.strip("\"'"), f"{path}: {key}")
        values[name] = path.parent / value if isinstance(value, Path) else value
    return values


def load_config(argv: list[str]) -> Config:
    arguments = _parser().parse_args(argv)
    values = _read_file(arguments.config) if arguments.config else {}
    for name in _KINDS:
        if (text := getattr(arguments, name)) is not None:
            values[name] = _parse(name, text, _flag(name))
    given = frozenset(values)
    limits = Limits(**{name: values.pop(name) for name in _LIMIT_KINDS.keys() & given})
    if limits.buffer_bytes < (least := least_buffer_bytes(limits)):
        where = f"{arguments.config}: " if arguments.config and arguments.buffer_bytes is None else ""
        raise StartupError(f"{where}buffer_bytes must be at least {least}, to hold messages of message_bytes")
    return Config(**values, limits=limits, given=given, check=arguments.check)


def least_buffer_bytes(limits: Limits) -> int:
    return 6 * limits.message_bytes + 512 * KIB


def state_directory(config: Config) -> Path:
    if config.state_dir:
        return config.state_dir.absolute()
    if from_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(from_systemd)
    if os.geteuid() == 0:
        return Path("/var/lib/llmuxd")
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "llmuxd"
