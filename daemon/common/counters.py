"""What the schedulers and KV pools of all models have done, since start-up. It outlives any one of them."""

from dataclasses import dataclass, field

from llmuxd.daemon.common.timings import Timing


@dataclass(slots=True)
class Counters:
    steps: int = 0
    batch_tokens: int = 0  # in the latest step
    interruptions: int = 0
    suspensions: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    guessed_tokens: int = 0
    accepted_guesses: int = 0
    evicted_blocks: int = 0
    allocation_failures: int = 0
    kv_alignment: int = 0  # of the latest pool, in bytes
    prompt_allocation: Timing = field(default_factory=Timing)
    decode_allocation: Timing = field(default_factory=Timing)
    release_delay: Timing = field(default_factory=Timing)
