"""The shapes of the `status`, `diagnostics`, `models`, `session.info` and `session.list` results."""

from typing import Any, TypedDict


class Health(TypedDict):
    state: str  # "ok", "degraded" (see `cause`) or "stalled" (the engine has stopped making progress)
    score: int  # 0 to 100
    cause: str | None  # "heat" or "latency", which raise the level; scarce "memory"; or a stalled "disk"


class SessionCounts(TypedDict):
    open: int
    named: int
    active: int  # with a turn waiting or running
    connections: int


class Memory(TypedDict):
    budget_bytes: int
    resident_bytes: int
    peak_bytes: int
    reclaimable_bytes: int  # of the resident ones: idle weights and KV that the kernel may take
    buffered_bytes: int
    buffer_limit_bytes: int
    plan: dict[str, int]  # bytes by purpose, for the models that are in memory now


class ModelInfo(TypedDict):
    name: str  # its file's stem: escape it before display
    kind: str  # "chat", "embedding" or "adapter"
    loaded: bool
    aliases: list[str]  # other names that select it
    default: bool
    bytes: int  # of its files
    readable: bool  # false if the daemon may not read its file, or the default's has gone
    problem: str | None  # why it cannot be loaded, as far as is known without trying


class ModelStatus(TypedDict):
    name: str
    default: bool
    state: str  # "loaded", "reclaimable" (loaded, but the kernel may take it), "loading" or "unloaded"
    context: int  # a session's window
    pool_tokens: int  # 0 while it has no KV pool
    leased_bytes: int  # its part of the budget
    running: int
    waiting: int
    loads: int
    load_ms: float  # what the latest took


class Sleep(TypedDict):
    asleep: bool  # no model's weights are in memory
    held: bool  # turns wait for `wake`
    cause: str | None  # while asleep: "asked", "idle" or "memory"
    sleeps: int
    wakes: int


class Kv(TypedDict):
    """Summed over the pools that are in memory. `type` is the default's; `alignment` the latest pool's."""

    type: str
    alignment: int  # in bytes, of the engine's KV tensors
    block_tokens: int
    total_blocks: int  # active + cached + free
    active_blocks: int
    cached_blocks: int
    free_blocks: int
    shared_blocks: int
    reserved_blocks: int  # free, but promised to running turns
    fragmentation: float
    sequences: int
    blocks_per_sequence: float
    memory_hit_rate: float  # shares of all prompt tokens
    disk_hit_rate: float
    prompt_allocation_p95_ms: float
    decode_allocation_p95_ms: float
    release_delay_p95_ms: float
    allocation_failures: int
    evicted_blocks: int
    disk: str  # "on", "off", or why writing or reading has stopped
    disk_blocks: int
    disk_bytes: int
    disk_errors: int
    bytes_written: int
    write_allowance_bytes: int


class Scheduler(TypedDict):
    state: str  # "idle", "collecting", "running" or "cleanup"
    threads: int  # in use
    max_threads: int
    cpu_percent: int | None  # the option
    running: int
    waiting: int
    steps: int
    batch_tokens: int  # in the latest step
    suspensions: int
    interruptions: int
    prompt_tokens: int  # computed, since start-up
    cached_tokens: int
    completion_tokens: int
    guessed_tokens: int
    accepted_guesses: int
    turns: dict[str, int]  # by outcome: a `finish` or an error code


class Percentiles(TypedDict):
    count: int
    p50_ms: float
    p95_ms: float
    p99_ms: float


class Status(TypedDict):
    version: str
    model: str  # the default
    models: list[ModelStatus]  # the default, then the others that are in use or lately were
    sleep: Sleep
    uptime_s: float
    health: Health
    level: int  # 0 (full speed) to 3
    sessions: SessionCounts
    memory: Memory
    kv: Kv
    scheduler: Scheduler
    latency: dict[str, Percentiles]  # "queue", "restore", "prompt", "first_token", "token_gap"
    board: dict[str, Any]


class Failure(TypedDict):
    code: str
    message: str


class SessionInfo(TypedDict):
    session: int
    name: str | None  # chosen by a client: escape it before display
    uid: int
    pid: int | None
    model: str
    adapter: str | None
    priority: str
    has_schema: bool | None  # None for a named session whose history is not loaded
    state: str
    tokens: int
    window: int
    residence: str  # where its KV is: "memory", "disk" or "none"
    idle_ms: int
    waiting_turns: int
    turns: int
    aborted_turns: int
    failed_turns: int
    dropped_turns: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    last_error: Failure | None


class Event(TypedDict):
    uptime_s: float
    kind: str
    error: bool
    fields: dict[str, int | float | str]  # never a client's text


class PoolSnapshot(TypedDict):
    uptime_s: float
    reason: str
    asked_blocks: int
    kv: Kv
    sequences: list[dict[str, int | str]]  # uid, blocks, tokens, state


class Setup(TypedDict):
    pid: int
    uid: int
    state_dir: str
    serial: str | None


class Diagnostics(TypedDict):
    setup: Setup
    events: list[Event]  # oldest first
    snapshots: list[PoolSnapshot]
    pool_map: str  # one character a block: "A" active, "S" shared, "c" cached, "." free
