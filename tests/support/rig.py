"""The scheduler, pool and disk tier under a test's control: it owns the clock and finishes each I/O."""

import pickle
import random
from collections import Counter, deque

from llmuxd.daemon.common.counters import Counters
from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.common.tokens import make_tokens
from llmuxd.daemon.runtime.engine.state_policy import CUT_ANYWHERE, RETURN_TO_SNAPSHOT
from llmuxd.daemon.runtime.engine.step import Clear, Cut, Load, Outcome, Pick, Save, Share, StepResult
from llmuxd.daemon.runtime.kv.arena import Arena
from llmuxd.daemon.runtime.kv.block_files import BlockFiles
from llmuxd.daemon.runtime.kv.cache import KvCache
from llmuxd.daemon.runtime.kv.disk import DiskIo, DiskTier
from llmuxd.daemon.runtime.kv.owners import NOBODY, SYSTEM, Owner, OwnerKind
from llmuxd.daemon.runtime.kv.pool import Pool
from llmuxd.daemon.runtime.kv.spans import CacheKey
from llmuxd.daemon.runtime.kv.spill import Spiller
from llmuxd.daemon.runtime.kv.wear import WriteAllowance
from llmuxd.daemon.runtime.scheduler.job import Job, Listener
from llmuxd.daemon.runtime.scheduler.pace import Pace
from llmuxd.daemon.runtime.scheduler.scheduler import Scheduler
from llmuxd.protocol.limits import Limits

BLOCK = 16
MODEL = bytes(16)


def key_of(uid):
    return CacheKey(uid, MODEL)


class Cell:
    """Stands for a token's KV, which depends on everything before it."""

    def __init__(self, context):
        self.context = context


class FakeEngine:
    """Keeps cells as the real engine does, and is as unforgiving about their use."""

    def __init__(self, cells, sequences, can_cut=True):
        self.capacity, self.rows, self.can_cut = cells, sequences + 1, can_cut
        self.sequences = [[] for _ in range(sequences)]
        self.interrupted = self.refuses_loads = False

    def set_interrupted(self, interrupted):
        self.interrupted = interrupted

    def length(self, sequence):
        return len(self.sequences[sequence])

    def cells_used(self):
        return len({id(cell) for cells in self.sequences for cell in cells})

    def run(self, step):
        for op in step.ops:
            if not self._apply(op):
                return StepResult(Outcome.LOST, reason="refused")
        if self.interrupted and step.feeds:
            # A step of several recurrent sequences moves idle ones' state, and stopping it would mix them up.
            assert self.can_cut or len(step.feeds) == 1
            for feed in step.feeds if not self.can_cut else ():
                self.sequences[feed.sequence] = []
            return StepResult(Outcome.INTERRUPTED)
        size = sum(len(feed.tokens) + len(feed.guesses) for feed in step.feeds)
        assert size <= 128
        assert sum(1 + len(feed.guesses) for feed in step.feeds if feed.picker) <= self.rows
        for feed in step.feeds:
            cells = self.sequences[feed.sequence]
            assert feed.start == len(cells)
            for token in feed.tokens + feed.guesses:
                cells.append(Cell(hash((cells[-1].context if cells else 0, token))))
        assert self.cells_used() <= self.capacity
        picks = [f.picker and f.picker.pick(range(1 + len(f.guesses)), f.guesses) for f in step.feeds]
        return StepResult(Outcome.COMPUTED, picks, 0.008 * (1 + size / 3))

    def _apply(self, op):
        if isinstance(op, Cut):
            assert self.can_cut or op.length == 0
            del self.sequences[op.sequence][op.length :]
        elif isinstance(op, Share):
            assert not self.sequences[op.target]
            assert (
                op.length <= self.length(op.source) if self.can_cut else op.length == self.length(op.source)
            )
            self.sequences[op.target] = self.sequences[op.source][: op.length]
        elif isinstance(op, Save):
            assert op.end <= self.length(op.sequence)
            data = pickle.dumps(
                (op.start, [c.context for c in self.sequences[op.sequence][op.start : op.end]])
            )
            # As large as real KV, which fills its slot.
            op.buffer[: len(data)], op.size = data, len(op.buffer) * (op.end - op.start) // BLOCK
        elif isinstance(op, Load):
            op.refused = self.refuses_loads
            if op.refused:
                return False
            start, contexts = pickle.loads(op.buffer)
            assert start == self.length(op.sequence)
            self.sequences[op.sequence] += map(Cell, contexts)
            assert self.cells_used() <= self.capacity
        else:
            assert isinstance(op, Clear)
            self.sequences = [[] for _ in self.sequences]
        return True

    def check_contents(self, lane):
        context = 0
        for token, cell in zip(lane.tokens, self.sequences[lane.sequence], strict=False):
            context = hash((context, token))
            assert cell.context == context


class Script:
    """A picker that writes a given reply, keeping the guesses that agree with it."""

    def __init__(self, reply):
        self._rest = deque(reply)

    def pick(self, rows, guesses):
        tokens = []
        for index in range(len(rows)):
            if not self._rest:
                return Pick(tokens, index, done=True)
            tokens.append(self._rest.popleft())
            if index == len(guesses) or tokens[-1] != guesses[index]:
                return Pick(tokens, index)
        raise AssertionError("there is one row more than there are guesses")


class Recorder(Listener):
    def __init__(self):
        self.tokens, self.outcomes = [], []

    def on_tokens(self, tokens):
        self.tokens += tokens

    def on_end(self, outcome):
        self.outcomes.append(outcome)


class Rig:
    def __init__(self, directory=None, cells=512, lanes=8, can_cut=True, engine=None, limits=None, slot=4096):
        self.now = 0.0
        self.engine = engine or FakeEngine(cells, lanes, can_cut)
        self.pool = Pool(0, lanes, BLOCK, CUT_ANYWHERE if can_cut else RETURN_TO_SNAPSHOT)
        self.arena = Arena(4, slot)
        self.reads, self.writes = deque(), deque()
        self.disk_is_stuck = False
        self.slowdown = None  # if set, a step takes the time that the engine reports, times this
        self.io_seconds = 0.0  # for each piece of I/O
        self.disk = self._disk(directory, limits or Limits()) if directory else None
        self.cache = KvCache(self.pool, self.disk and Spiller(self.pool, self.disk, True), Counters())
        self.cache.reset(cells, self.arena)
        self.pace = Pace(1, 128, lanes - 2)
        self.pace.record(1, 0.01)
        self.scheduler = Scheduler(self.cache, self.pace, self.clock, lanes + 1, True, lambda *failure: None)
        self.step = None

    def clock(self):
        return self.now

    def _disk(self, directory, limits):
        def queue_on(queue):
            return lambda work, callback: queue.append((work, callback, self.now))

        io = DiskIo(BlockFiles(directory), queue_on(self.reads), queue_on(self.writes))
        disk = DiskTier(
            io,
            WriteAllowance(limits, None, self.clock, lambda balance: None),
            self.clock,
            lambda reason: None,
        )
        owners = [SYSTEM, *(Owner(OwnerKind.NAMED, number) for number in range(100))]
        disk.open(limits.kv_disk_bytes, [MODEL], dict.fromkeys(owners, NOBODY))
        return disk

    def submit(self, prompt, reply=(1, 2, 3), rank=Rank.NORMAL, uid=0, client=0, **fields):
        """`reply=None` reads ahead."""
        room = fields.pop("room", 0 if reply is None else len(reply) + 1)
        picker = None if reply is None else fields.pop("picker", None) or Script(reply)
        job = Job(
            key_of(uid), client, rank, make_tokens(prompt), len(prompt) + room, picker, Recorder(), **fields
        )
        if self.scheduler.submit(job):
            self.engine.set_interrupted(True)
        return job

    def cancel(self, job):
        if self.scheduler.cancel(job):
            self.engine.set_interrupted(True)

    def finish_io(self, queue):
        work, callback, _ = queue.popleft()
        if queue:
            queue[0] = (*queue[0][:2], self.now)
        try:
            result = work()
        except OSError as error:
            result = error
        callback(result)

    def half_step(self):
        """Plans a step, or runs the planned one. False if there is nothing to do."""
        if self.step is None:
            self.step = self.scheduler.plan()
            self.engine.set_interrupted(False)
            self.now += 0.001 if self.step else 0.02
            return self.step is not None
        step, self.step = self.step, None
        result = self.engine.run(step)
        if self.slowdown:
            result.seconds *= self.slowdown
        self.now += result.seconds if self.slowdown else 0.01
        self.scheduler.apply(result)
        return True

    def run(self, until=lambda: False):
        for _ in range(100_000):
            if until():
                return
            busy = self.half_step() or self.scheduler.waits_for_disk
            for queue in () if self.disk_is_stuck else (self.reads, self.writes):
                busy |= bool(queue)
                while queue and self.now >= queue[0][2] + self.io_seconds:
                    self.finish_io(queue)
            if not busy:
                return
        raise AssertionError("the scheduler never came to rest")

    def check_ledger(self):
        pool = self.pool
        references = Counter(block for lane in pool.lanes for block in lane.blocks)
        active = Counter(block for lane in pool.lanes if lane.active for block in lane.blocks)
        assert all(
            block.references == count and block.active_references == active[block]
            for block, count in references.items()
        )
        assert (pool.used_blocks, pool.active_blocks) == (len(references), len(active))
        assert 0 <= pool.free_blocks == pool.total_blocks - len(references)
        owners = {}
        for lane in pool.lanes:
            assert all(owners.setdefault(block, lane.key) == lane.key for block in lane.blocks)
            assert lane.claimed <= len(lane.tokens)
        running = self.scheduler.admission.running
        assert {job.lane for job in running} == {lane for lane in pool.lanes if lane.active}
        running = [job for job in running if job.ended_at is None]
        assert all(
            job.lane.key == job.key and job.lane.tokens == job.tokens[: job.computed] for job in running
        )
        if self.step is None and not pool.ops:
            lengths = {lane.sequence: len(lane.tokens) for lane in pool.lanes}
            for sequence in [*lengths, *pool.free_sequences]:
                assert self.engine.length(sequence) == lengths.get(sequence, 0)
            assert all(len(lane.blocks) == pool.blocks_for(len(lane.tokens)) for lane in pool.lanes)
            if isinstance(self.engine, FakeEngine):
                assert self.engine.cells_used() <= pool.used_blocks * BLOCK
                for lane in pool.lanes:
                    self.engine.check_contents(lane)


def ended(job):
    return lambda: job.listener.outcomes


def converse(rig, number, tokens, kind=OwnerKind.SESSION, **fields):
    job = rig.submit(tokens, [], owner=Owner(kind, number), keeps=True, **fields)
    rig.run()
    return job


def push_out(rig):
    rig.submit(text(rig.now, 500))
    rig.run()


def text(seed, length):
    return random.Random(seed).choices(range(10, 250), k=length)


def run_random_traffic(rig, seed, actions):
    """Sessions of two uids talk, fork, abort, stall and close, while I/O finishes when it pleases."""
    rng = random.Random(seed)
    systems = [[], text(1, 40), text(2, 70)]
    sessions, live, jobs, cancelled = {}, {}, [], set()
    longest = rig.pool.total_blocks * BLOCK

    def start(number):
        owner = Owner(rng.choice([OwnerKind.SESSION, OwnerKind.NAMED]), number)
        system = rng.choice(systems)
        source = rng.choice([*sessions.values(), None, None]) or (None, rng.randrange(2), system, len(system))
        sessions[number] = (owner, *source[1:])

    def talk(number):
        owner, uid, history, system_length = sessions[number]
        prompt = history + text(rng.random(), rng.choice([1, 5, 20, 90, 300]))
        reply = rng.choice([text(rng.random(), rng.randrange(90)), prompt[-40:-5], None])
        if len(prompt) + len(reply or ()) + 3 > longest:
            sessions[number] = (owner, uid, history[:system_length], system_length)
            return
        rank = rng.choice(
            [Rank.READ_AHEAD, Rank.INTERACTIVE_READ_AHEAD] if reply is None else [Rank(0), Rank(1), Rank(3)]
        )
        fields = rng.choice([{"owner": owner, "keeps": True}] * 4 + [{}, {"owner": owner, "scratch": True}])
        if reply is not None and rng.random() < 0.15:
            reply, prompt = [], [*prompt, 1]
            walk = deque((len(prompt) - rng.randrange(1, 3), make_tokens([2 + turn, 1])) for turn in range(3))
            fields = {"owner": owner, "history_length": len(history), "branches": walk, "room": 2}
        job = rig.submit(prompt, reply, rank, uid, rng.randrange(3), system_length=system_length, **fields)
        live[number] = job
        jobs.append((job, reply))

    for _ in range(actions):
        number, roll = rng.randrange(1, 16), rng.random()
        job = live.get(number)
        if job and job.listener.outcomes:
            owner, uid, _, system_length = sessions[number]
            if job.keeps:
                sessions[number] = (owner, uid, [*job.tokens, 7], system_length)
                rig.cache.follow(owner, key_of(uid), make_tokens(sessions[number][2]))
            del live[number]
        elif roll < 0.12 and not job:
            talk(number) if number in sessions else start(number)
        elif roll < 0.02 and job:
            rig.cancel(live.pop(number))
            cancelled.add(job)
            if rng.random() < 0.5:
                rig.cache.forget(sessions.pop(number)[0])
        elif roll < 0.04 and job:
            job.paused = rng.random() < 0.3
        elif roll < 0.042:
            rig.pace.level = rng.choice([0, 0, 0, 1, 2, 3])
        elif roll < 0.4 and (queue := rng.choice([rig.reads, rig.writes])):
            rig.finish_io(queue)
        else:
            rig.half_step()
        rig.check_ledger()

    for job in live.values():
        job.paused = False
    rig.run()
    rig.check_ledger()
    for job, reply in jobs:
        assert job.listener.outcomes == ([] if job in cancelled else ["stop"])
        assert job.listener.tokens == (reply or [])[: len(job.listener.tokens) if job in cancelled else None]
    assert rig.pool.active_blocks == rig.pool.reserved_blocks == 0
    if rig.disk:
        assert rig.arena.in_use("read") == rig.arena.in_use("write") == 0
    return [job for job, _ in jobs]
