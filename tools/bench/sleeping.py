"""What a server holds while it is idle or asleep, and what the next turn pays for that."""

import time
from collections.abc import Iterator, Sequence

from llmuxd.protocol.limits import MIB
from llmuxd.tools.bench.contender import Contender
from llmuxd.tools.bench.own_daemon import computed_tokens
from llmuxd.tools.bench.race import Measure, Race
from llmuxd.tools.bench.results import Comparison, Row, median, timing
from llmuxd.tools.bench.rig import SYSTEM, Rig
from llmuxd.tools.bench.side_by_side import Rounds

# llama-server says that it sleeps before it has freed its model.
_SETTLING_SECONDS = 1.0


def after_sleep(server: Contender, rig: Rig) -> Rounds:
    prose = rig.prose("sleep")
    chat = server.converse(SYSTEM)
    turn = chat.say(prose.passage(rig.size(980, 200)), 2)
    server.turns.clear()
    for _ in range(rig.repeat):
        server.sleep()
        time.sleep(_SETTLING_SECONDS)
        resident_mib, known = server.process.resident_bytes() / MIB, computed_tokens(turn)
        turn = chat.say(prose.question(), 2)
        yield resident_mib, turn.first_text_ms, max(0, known - turn.cached_tokens)


SLEEP_RACE = Race(
    after_sleep,
    [
        Measure("resident while asleep", "MiB"),
        Measure("follow-up on 1,000 tokens after a sleep: first text", "ms", 3),
        Measure("the same: history read again", "tokens", statistic=max),
    ],
)


def own_targets(comparisons: Sequence[Comparison]) -> Iterator[Row]:
    """Those of the race's figures whose targets do not depend on the peer."""
    resident, _, reread = (each.ours for each in comparisons)
    yield Row("resident while asleep", resident.value, "MiB", resident.samples, at_most=44)
    yield Row("history read again after a sleep", reread.value, "tokens", at_most=0)


def after_idleness(rig: Rig) -> Iterator[Row]:
    prose, seconds = rig.prose("idleness"), rig.size(30, 3)
    warm, idle, pinned_mib, reread = [], [], [], 0
    with rig.daemon() as daemon:
        chat = daemon.converse(SYSTEM)
        chat.say(prose.passage(rig.size(980, 200)), 2)
        for _ in range(rig.repeat):
            # The same question both times, since its length decides how long it takes.
            question = prose.question()
            warm.append(chat.say(question, 2).first_text_ms)
            time.sleep(seconds)
            pinned_mib.append(daemon.process.unreclaimable_bytes() / MIB)
            note = f"{daemon.process.resident_bytes() / MIB:.0f} MiB resident"
            idle.append(chat.say(question, 2).first_text_ms)
            reread += chat.reread_tokens
    title = f"memory that the kernel cannot reclaim, {seconds} s after a turn"
    yield Row(title, median(pinned_mib), "MiB", pinned_mib, at_most=128, note=note)
    yield timing("follow-up on 1,000 tokens, straight after a turn: first text", warm)
    yield timing(f"the same after {seconds} idle seconds", idle, note=f"{reread} tokens read again")
