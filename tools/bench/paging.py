"""The KV cache at work: many sessions in a small pool, restarts, forks and trimmed windows."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from llmuxd.protocol.client import Client
from llmuxd.protocol.limits import MIB
from llmuxd.tools.bench.contender import Turn
from llmuxd.tools.bench.fill_limits import fill_every_limit
from llmuxd.tools.bench.own_daemon import OwnConversation, OwnDaemon, computed_tokens
from llmuxd.tools.bench.process import BenchError, wait_until
from llmuxd.tools.bench.responsiveness import first_text
from llmuxd.tools.bench.results import Row, median, milliseconds, p95, timing
from llmuxd.tools.bench.rig import SYSTEM, Rig


def _ratio(title: str, ours_ms: float, baseline_ms: float, at_most: float) -> Row:
    note = f"{ours_ms:.1f} ms against {baseline_ms:.1f} ms"
    return Row(title, ours_ms / baseline_ms, "x", at_most=at_most, note=note)


def _peak(title: str, daemon: OwnDaemon, rig: Rig, note: str = "") -> Row:
    return Row(title, daemon.peak_bytes() / MIB, "MiB", at_most=rig.memory_bytes / MIB, note=note)


def many_sessions(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("many sessions")
    # One process stands in for all the apps, so it is allowed what they would have together.
    daemon = rig.daemon(sessions_per_client=256, connections_per_client=256)
    with daemon, contextlib.ExitStack() as apps:
        clients = [apps.enter_context(Client(daemon.socket)) for _ in range(3)]
        systems = [prose.passage(200) for _ in clients]
        chats = [OwnConversation(clients[n % 3].open(systems[n % 3]), []) for n in range(rig.size(100, 6))]
        for chat in chats:
            chat.say(prose.passage(rig.size(370, 40)), 2)

        paged, resident, reread = [], [], 0
        for number, chat in enumerate(prose.random.sample(chats, len(chats))):
            paged.append(chat.say(prose.question(), 4).first_text_ms)
            reread += chat.reread_tokens
            if number % 2:
                resident.append(chat.say(prose.question(), 4).first_text_ms)
        title = f"{len(chats)} sessions of 600 tokens, follow-ups in random order"
        yield _ratio(f"{title}: p95 first text, over a resident session's", p95(paged), p95(resident), 1.5)
        yield Row("the same: tokens of history computed again", reread, "", at_most=0)
        yield _peak("the same: peak resident size", daemon, rig)

        with ThreadPoolExecutor(4) as pool:
            for _ in range(rig.size(9, 1)):
                list(pool.map(lambda chat: chat.say("Go on.", 1), prose.random.sample(chats, len(chats))))
        yield _peak("the same: peak at ten times the requests", daemon, rig)
        note = fill_every_limit(daemon, rig)
        yield _peak("the same: peak with every limit filled", daemon, rig, note)


def named_after_restart(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("named")
    restarted, resident, reread = [], [], 0
    with rig.daemon() as daemon:
        chat = daemon.converse(SYSTEM, name="diary")
        turn = chat.say(prose.passage(rig.size(980, 200)), 4)
        for _ in range(rig.repeat):
            known = computed_tokens(turn)
            daemon.restart()
            chat = daemon.converse(SYSTEM, name="diary")
            turn = chat.say(prose.question(), 4)
            reread += max(0, known - turn.cached_tokens)
            restarted.append(turn.first_text_ms)
            turn = chat.say(prose.question(), 4)
            resident.append(turn.first_text_ms)
    title = "1,000-token named session after a restart: first text, over a resident session's"
    yield _ratio(title, median(restarted), median(resident), 3)
    yield Row("the same: tokens of history computed again", reread, "", at_most=0)


def system_prompt_after_kill(rig: Rig) -> Iterator[Row]:
    system = rig.prose("killed").passage(rig.size(500, 150))
    with rig.daemon() as daemon:

        def ask(text: str) -> Turn:
            daemon.ask(system, text, 4)
            return daemon.turns[-1]

        ask("Hello.")
        time.sleep(2)  # the writes are not urgent, and a power cut this soon is allowed to lose them
        daemon.restart(kill=True)
        turn = ask("What happened?")
        reread = max(0, daemon.count_tokens(system) - turn.cached_tokens)
    note = f"first text in {turn.first_text_ms:.1f} ms"
    yield Row(
        "500-token system prompt after SIGKILL: tokens computed again", reread, "", at_most=0, note=note
    )


def full_pool(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("full pool")
    with rig.daemon() as daemon:
        kv = daemon.client.status()["kv"]
        pool_tokens, context = kv["total_blocks"] * kv["block_tokens"], daemon.hello["context"]
        questions = [prose.question() for _ in range(rig.size(4, 2))]
        first_text(daemon, "W", prose.question())
        idle = [first_text(daemon, "A", question) for question in questions]

        streams = []
        for _ in range(math.ceil(pool_tokens / context)):
            text = prose.passage(context + 500)
            while (excess := daemon.count_tokens(text) - (context - 48)) > 0:
                text = text[: -2 * excess]
            streams.append(daemon.client.open(SYSTEM, priority="background").stream(text, max_tokens=8))

        def read_so_far() -> int:
            return daemon.client.status()["scheduler"]["prompt_tokens"]

        busy, goal = [], read_so_far()
        for question in questions:
            goal += rig.size(context // 6, 64)
            wait_until(lambda: read_so_far() >= goal)  # noqa: B023  (called at once)
            busy.append(first_text(daemon, "B", question))
        suspensions = daemon.client.status()["scheduler"]["suspensions"]
        for stream in streams:
            stream.abort()
    title = "interactive turn while a background prompt holds the pool: first text, over an idle daemon's"
    yield _ratio(title, median(busy), median(idle), 2)
    yield Row("the same: times the background turn gave up its blocks", suspensions, "")


def fork(rig: Rig) -> Iterator[Row]:
    with rig.daemon() as daemon:
        chat = daemon.converse(SYSTEM)
        turn = chat.say(rig.prose("fork").passage(rig.size(980, 200)), 4)
        time.sleep(rig.seconds_to_read(100))  # for read-ahead to end
        free_before = daemon.client.status()["kv"]["free_blocks"]
        samples = [milliseconds(chat.session.fork) for _ in range(50)]
        taken = free_before - daemon.client.status()["kv"]["free_blocks"]
        reread = max(
            0, computed_tokens(turn) - chat.session.fork().chat("Go on.", max_tokens=1).usage["cached_tokens"]
        )
    yield timing("session.fork of 1,000 tokens", samples, at_most=1)
    yield Row("the same: blocks taken by 50 forks", taken, "", at_most=0)
    yield Row("the same: tokens that a fork's first turn computes again", reread, "", at_most=0)


@contextlib.contextmanager
def _traffic(daemon: OwnDaemon, *apps: Callable[[Client], object]) -> Iterator[None]:
    """Repeats each app's action on a connection of its own until the block ends."""
    ending = threading.Event()

    def repeat(action: Callable[[Client], object], client: Client) -> None:
        while not ending.is_set():
            action(client)

    with ThreadPoolExecutor(len(apps)) as pool, contextlib.ExitStack() as clients:
        running = [pool.submit(repeat, app, clients.enter_context(Client(daemon.socket))) for app in apps]
        try:
            yield
            for app in running:
                if app.done():
                    app.result()
        finally:
            ending.set()


def _app(
    rig: Rig, seed: str, shortest: int, longest: int, background: bool = False
) -> Callable[[Client], None]:
    prose = rig.prose(seed)

    def converse(client: Client) -> None:
        with client.open(SYSTEM, priority="background" if background else "normal") as session:
            session.chat(prose.passage(prose.random.randint(shortest, longest)), max_tokens=6)
            session.chat(prose.question(), max_tokens=6)

    return converse


def fragmentation(rig: Rig) -> Iterator[Row]:
    apps = [_app(rig, "long", 400, 1000), *(_app(rig, f"short {number}", 8, 70) for number in range(4))]
    shares = []
    with rig.daemon() as daemon, _traffic(daemon, *apps):
        for _ in range(rig.size(150, 20)):
            time.sleep(rig.seconds_to_read(40))
            shares.append(daemon.client.status()["kv"]["fragmentation"] * 100)
    yield Row("fragmentation under mixed long and short traffic: worst", max(shares), "%", shares, at_most=20)


def trimmed_window(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("trim")
    window = rig.size(512, 256)
    ordinary: list[float] = []
    trimming: list[float] = []
    with rig.daemon() as daemon, _traffic(daemon, _app(rig, "background", 500, 700, background=True)):
        chat = OwnConversation(daemon.client.open(SYSTEM, priority="interactive", window=window), [])
        while len(trimming) < rig.size(rig.repeat, 1):
            turn = chat.say(prose.passage(44), 16)
            (trimming if chat.dropped_turns else ordinary).append(turn.first_text_ms)
            if len(ordinary) > 100:
                raise BenchError("no turn trimmed its window")
            time.sleep(rig.seconds_to_read(window))
    title = "interactive turn that trims its window, after a pause: first text, over an ordinary turn's"
    yield _ratio(title, median(trimming), median(ordinary), 1.5)
