"""`status` and the latency histograms in Prometheus's text format."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llmuxd.daemon.common.escaping import harmless
from llmuxd.daemon.common.timings import BUCKET_BOUNDS_S, Latencies, Timing
from llmuxd.protocol.status import Status

# By section of `status`: field, metric, help. A name that ends in _total is a counter, any other a gauge.
FIELDS = {
    "health": [("score", "health_score", "Health of the KV pool and the queue, from 0 to 100.")],
    "sleep": [
        ("asleep", "asleep", "1 while no model's weights are in memory."),
        ("held", "sleep_held", "1 while turns wait for a wake."),
        ("sleeps", "sleeps_total", "Times that every model was freed."),
        ("wakes", "wakes_total", "Times that a sleep ended."),
    ],
    "sessions": [
        ("open", "sessions", "Open sessions."),
        ("named", "named_sessions", "Sessions with a name."),
        ("active", "active_sessions", "Sessions with a turn waiting or running."),
        ("connections", "connections", "Connected clients."),
    ],
    "scheduler": [
        ("threads", "engine_threads", "Threads that the engine is using."),
        ("max_threads", "engine_max_threads", "Threads that the engine may use."),
        ("cpu_percent", "cpu_limit_percent", "The cap on work that is not interactive; 100 is one core."),
        ("running", "running_turns", "Turns in the running batch."),
        ("waiting", "waiting_turns", "Turns in the queue."),
        ("batch_tokens", "batch_tokens", "Tokens in the latest engine step."),
        ("steps", "steps_total", "Engine steps."),
        ("suspensions", "suspensions_total", "Turns that gave up their blocks and resumed later."),
        ("interruptions", "interruptions_total", "Engine steps cut short."),
        ("prompt_tokens", "prompt_tokens_total", "Prompt tokens computed."),
        ("cached_tokens", "cached_tokens_total", "Prompt tokens found in the cache."),
        ("completion_tokens", "completion_tokens_total", "Tokens generated."),
        ("guessed_tokens", "guessed_tokens_total", "Tokens guessed ahead."),
        ("accepted_guesses", "accepted_guesses_total", "Guessed tokens that were right."),
    ],
    "memory": [
        ("budget_bytes", "memory_budget_bytes", "The bound on resident size."),
        ("resident_bytes", "memory_resident_bytes", "Resident size."),
        ("peak_bytes", "memory_peak_bytes", "Peak resident size."),
        ("reclaimable_bytes", "memory_reclaimable_bytes", "Resident bytes that the kernel may take."),
        ("buffered_bytes", "buffered_bytes", "Buffered input, output, waiting turns and histories."),
        ("buffer_limit_bytes", "buffer_limit_bytes", "The bound on buffered bytes."),
    ],
    "kv": [
        ("block_tokens", "kv_block_tokens", "Tokens in one block."),
        ("shared_blocks", "kv_shared_blocks", "Blocks that several sequences use."),
        ("reserved_blocks", "kv_reserved_blocks", "Free blocks promised to running turns."),
        ("fragmentation", "kv_fragmentation_ratio", "Empty slots of used blocks, as a share of the pool."),
        ("sequences", "kv_sequences", "Sequences in the pool."),
        ("blocks_per_sequence", "kv_blocks_per_sequence", "Mean blocks of a sequence."),
        ("allocation_failures", "kv_allocation_failures_total", "Allocations that found no room."),
        ("evicted_blocks", "kv_evicted_blocks_total", "Blocks evicted from the pool."),
        ("disk_blocks", "kv_disk_blocks", "Blocks on disk."),
        ("disk_bytes", "kv_disk_bytes", "Size of the blocks on disk."),
        ("disk_errors", "kv_disk_errors_total", "Failed reads and writes of blocks."),
        ("bytes_written", "kv_written_bytes_total", "KV written to disk."),
        ("write_allowance_bytes", "kv_write_allowance_bytes", "KV that may still be written to disk."),
    ],
    "board": [
        ("temperature_c", "temperature_celsius", "The hottest sensor."),
        ("throttled", "cpu_throttled", "1 while the kernel holds the CPU's frequency down."),
        ("mem_available_bytes", "board_available_bytes", "Memory left for the board's programs."),
    ],
}

# The same for each entry of `models`, under the label `model`.
MODEL_FIELDS = [
    ("leased_bytes", "model_leased_bytes", "A model's part of the memory budget."),
    ("context", "model_context_tokens", "A session's largest window on a model."),
    ("pool_tokens", "model_pool_tokens", "The size of a model's KV pool."),
    ("running", "model_running_turns", "A model's turns in the running batch."),
    ("waiting", "model_waiting_turns", "A model's turns in the queue."),
    ("loads", "model_loads_total", "Times that a model was loaded."),
]

HISTOGRAMS = {
    "queue": "Time a turn waited to start.",
    "restore": "Time a turn spent loading KV from disk.",
    "prompt": "Time a turn spent reading its prompt.",
    "first_token": "Time from a turn's arrival to its first text.",
    "token_gap": "Time between two tokens of a reply.",
}


def render_metrics(status: Status, latencies: Latencies) -> str:
    lines = [*_status_lines(status), *_model_lines(status["models"])]
    for name, description in HISTOGRAMS.items():
        lines += _histogram(f"{name}_seconds", description, getattr(latencies, name))
    return "\n".join(lines) + "\n"


def _status_lines(status: Mapping[str, Any]) -> Iterator[str]:
    kv = status["kv"]
    build = f"{{{_label('version', status['version'])},{_label('model', status['model'])}}}"
    yield from _family("info", "The running version and its default model.", {build: 1})
    yield from _family("uptime_seconds", "Time since start-up.", {"": status["uptime_s"]})
    yield from _family("level", "Degradation, from 0 (full speed) to 3.", {"": status["level"]})
    stalled = status["health"]["state"] == "stalled"
    yield from _family("stalled", "1 while the engine makes no progress.", {"": stalled})
    yield from _family("turns_total", "Ended turns.", _by("outcome", status["scheduler"]["turns"]))
    blocks = {state: kv[f"{state}_blocks"] for state in ("active", "cached", "free")}
    yield from _family("kv_blocks", "Blocks of the pool.", _by("state", blocks))
    hits = {tier: kv[f"{tier}_hit_rate"] for tier in ("memory", "disk")}
    yield from _family("kv_hit_ratio", "Share of prompt tokens found in the cache.", _by("tier", hits))
    allocations = {phase: kv[f"{phase}_allocation_p95_ms"] / 1000 for phase in ("prompt", "decode")}
    yield from _family("kv_allocation_p95_seconds", "Recent time to allocate.", _by("phase", allocations))
    release = {"": kv["release_delay_p95_ms"] / 1000}
    yield from _family("kv_release_delay_p95_seconds", "Recent time to release a turn's blocks.", release)
    yield from _family("kv_disk_writable", "1 while KV can be written to disk.", {"": kv["disk"] == "on"})
    for section, fields in FIELDS.items():
        for field, name, description in fields:
            # A board without a sensor has no temperature, rather than one of zero.
            if (value := status[section].get(field)) is not None:
                yield from _family(name, description, {"": value})


def _model_lines(models: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    loaded = {model["name"]: model["state"] in ("loaded", "reclaimable") for model in models}
    yield from _family("model_loaded", "1 while a model's weights are in memory.", _by("model", loaded))
    times = {model["name"]: model["load_ms"] / 1000 for model in models}
    yield from _family("model_load_seconds", "What a model's latest load took.", _by("model", times))
    for field, name, description in MODEL_FIELDS:
        yield from _family(name, description, _by("model", {model["name"]: model[field] for model in models}))


def _histogram(name: str, description: str, timing: Timing) -> Iterator[str]:
    bounds = [*map(str, BUCKET_BOUNDS_S), "+Inf"]
    counts = itertools.accumulate(timing.bucket_counts)
    samples: dict[str, float] = {f'_bucket{{le="{le}"}}': n for le, n in zip(bounds, counts, strict=True)}
    return _family(name, description, samples | {"_sum": timing.total_s, "_count": timing.count}, "histogram")


def _family(name: str, description: str, samples: Mapping[str, float], kind: str = "gauge") -> Iterator[str]:
    """The keys of `samples` are what follows the name: a suffix, labels, or nothing."""
    yield f"# HELP llmuxd_{name} {description}"
    yield f"# TYPE llmuxd_{name} {'counter' if name.endswith('_total') else kind}"
    for suffix, value in samples.items():
        yield f"llmuxd_{name}{suffix} {value:.15g}"


def _by(label: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{{{_label(label, key)}}}": value for key, value in values.items()}


def _label(name: str, value: str) -> str:
    # The format allows other control characters, but people read it in terminals.
    escaped = harmless(value).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{escaped}"'
