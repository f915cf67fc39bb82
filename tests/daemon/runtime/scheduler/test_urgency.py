"""No backlog, of any age, holds up an interactive turn. The backlog still ends."""

import itertools
import random

import pytest

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.runtime.kv.pool import Pool
from support.rig import Rig, converse, ended, text


def steps_to_first_text(rig, prompt):
    """The size and the threads of each step that is planned between the turn's arrival and its first text."""
    job, steps = rig.submit(prompt, rank=Rank.INTERACTIVE, client=9), []
    if rig.step:
        computed = rig.scheduler.counters.steps
        rig.half_step()
        assert rig.scheduler.counters.steps == computed
    while not job.listener.tokens:
        assert rig.half_step(), "it waits for something other than the engine"
        if rig.step and rig.step.feeds:
            steps.append((sum(len(feed.tokens) for feed in rig.step.feeds), rig.step.threads))
        rig.half_step()
    rig.run(ended(job))
    return steps


@pytest.mark.parametrize(
    ("slowdown", "level", "ranks"),
    [
        (1, 0, [Rank.BACKGROUND]),
        (20, 0, [Rank.BACKGROUND]),
        (20, 0, [Rank.NORMAL, Rank.BACKGROUND]),
        (20, 3, [Rank.NORMAL]),
    ],
)
def test_at_any_moment_of_a_backlog_it_takes_the_steps_of_an_idle_daemon(slowdown, level, ranks, tmp_path):
    rig, rng = Rig(tmp_path), random.Random(slowdown)
    rig.slowdown, rig.io_seconds, rig.pace.full_threads = slowdown, 0.05 * slowdown, 2
    for seed in range(8):
        rig.submit(text(seed, 400))
        rig.run()
    idle = steps_to_first_text(rig, [0, *text(9, 60)])
    rig.pace.level = level
    backlog = [
        rig.submit(
            [300 + index, *text(index, rng.choice([30, 440]))], text(index, 40), rank, client=index % 2
        )
        for index, rank in zip(range(30), itertools.cycle(ranks))
    ]
    for seed in range(400, 440):
        # The clock also runs on between steps, so that the backlog grows old.
        rig.now += 15
        until = rig.now + rng.uniform(0, 1) * slowdown
        rig.run(lambda until=until: rig.now > until and rig.step)
        assert steps_to_first_text(rig, [seed, *text(seed, 60)]) == idle
    rig.run()
    assert all(job.listener.outcomes == ["stop"] for job in backlog)


def test_a_long_interactive_prompt_is_read_without_a_break_and_its_reply_flows():
    rig = Rig(cells=8192)
    lower = [rig.submit(text(rank, 2000), rank=rank) for rank in (Rank.NORMAL, Rank.BACKGROUND)]
    rig.run(lambda: lower[0].computed)
    before = [job.computed for job in lower]
    job = rig.submit(text(9, 3000), range(300, 320), Rank.INTERACTIVE)
    rig.run(ended(job))
    assert [job.computed for job in lower] == before


def test_a_backlog_does_not_wash_an_interactive_conversation_out_of_the_pool():
    rig = Rig()
    converse(rig, 1, text(1, 200), rank=Rank.INTERACTIVE)
    for number in range(2, 50):
        converse(rig, number, text(number, 100))
    assert converse(rig, 1, [*text(1, 200), 5], rank=Rank.INTERACTIVE).computed_prompt == 1


def test_a_step_that_is_only_partly_of_use_to_it_is_interrupted():
    rig = Rig()
    rig.submit(text(1, 10), None, Rank.BACKGROUND)
    rig.submit(text(2, 300), rank=Rank.BACKGROUND)
    rig.half_step()
    rig.run(ended(rig.submit(text(1, 10) + text(3, 10), rank=Rank.INTERACTIVE)))
    assert rig.scheduler.counters.interruptions == 1


@pytest.mark.parametrize("disk", [True, False])
def test_a_background_backlog_gets_its_share_of_a_standing_normal_load_and_no_more(disk, tmp_path):
    rig = Rig(tmp_path if disk else None)
    backlog = [rig.submit(text(index, 480), rank=Rank.BACKGROUND) for index in range(3)]
    normal, ends = [], []
    for job in backlog:
        while not job.listener.outcomes:
            assert len(normal) < 1000
            normal.append(rig.submit(text(100 + len(normal), 200)))
            rig.run(
                lambda job=job: (
                    job.listener.outcomes or not all(turn.ended_at is None for turn in normal[-2:])
                )
            )
        ends.append(len(normal))
    assert all(20 < later - earlier < 60 for earlier, later in itertools.pairwise([0, *ends]))
    assert all(job.computed_prompt < 2 * 480 for job in backlog)


def test_planning_a_step_looks_at_few_of_the_waiting_turns(monkeypatch):
    rig, matches, match = Rig(cells=2048), [], Pool.match
    monkeypatch.setattr(Pool, "match", lambda *arguments: matches.append(1) or match(*arguments))
    rig.scheduler.admission.defer_long_background = True
    stream = rig.submit(text(1, 5), text(2, 50), Rank.INTERACTIVE)
    for index in range(250):
        rig.submit(text(index + 3, 300), rank=Rank.BACKGROUND)
    rig.run(lambda: stream.listener.tokens)
    assert len(matches) == 2
    rig.half_step()
    assert len(matches) <= 10


@pytest.mark.parametrize("rank", [Rank.NORMAL, Rank.BACKGROUND])
@pytest.mark.parametrize("at_once", [2, 30])
def test_a_flood_of_interactive_prompts_does_not_shut_out_another_process(rank, at_once):
    rig, seeds, flood = Rig(), itertools.count(1), []
    quiet = rig.submit(text(0, 100), rank=rank, client=1)
    while not quiet.listener.outcomes:
        flood = [job for job in flood if not job.listener.outcomes]
        while len(flood) < at_once:
            flood.append(rig.submit(text(next(seeds), 300), reply=(), rank=Rank.INTERACTIVE))
        rig.half_step()
        assert rig.scheduler.counters.prompt_tokens < 10_000


def test_interactive_turns_sent_one_at_a_time_always_go_first():
    rig = Rig()
    backlog = rig.submit(text(0, 100), rank=Rank.NORMAL, client=1)
    for seed in range(1, 20):
        rig.run(ended(rig.submit(text(seed, 300), reply=(), rank=Rank.INTERACTIVE)))
    assert not backlog.computed_prompt


def start_streams(rig, count):
    replies = (random.Random(seed).choices(range(10, 60_000), k=1500) for seed in range(count))
    streams = [rig.submit(reply[:20], reply[20:], Rank.INTERACTIVE) for reply in replies]
    rig.run(lambda: len(streams[0].listener.tokens) > 1200)
    return streams


@pytest.mark.parametrize("level", [0, 2])
def test_a_long_reply_is_no_flood_while_background_work_has_its_share(level):
    rig = Rig(cells=8192)
    rig.pace.level = level
    background = rig.submit(text(1, 5), text(2, 2000), Rank.BACKGROUND, client=1)
    rig.run(lambda: background.listener.tokens)
    start_streams(rig, 1)
    second = rig.submit(text(3, 200), rank=Rank.INTERACTIVE)
    rig.run(ended(second))
    assert second.rank is Rank.INTERACTIVE


def test_interactive_turns_that_have_held_up_nobody_are_no_flood():
    rig = Rig(cells=8192)
    streams = start_streams(rig, 2)
    rig.submit(text(3, 200), client=1)
    rig.half_step()
    assert [job.rank for job in streams] == [Rank.INTERACTIVE] * 2
