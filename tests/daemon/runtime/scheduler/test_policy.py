"""Who runs when."""

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.runtime.engine.step import Outcome, StepResult
from llmuxd.daemon.runtime.kv.owners import Owner, OwnerKind
from support.rig import Rig, ended, text


def test_a_higher_priority_interrupts_the_running_step_and_runs_alone():
    rig = Rig(cells=2048)
    background = rig.submit(text(1, 1200), rank=Rank.BACKGROUND)
    rig.half_step()
    urgent = rig.submit(text(2, 20), rank=Rank.INTERACTIVE)
    rig.run(ended(urgent))
    assert background.computed == 0
    rig.run()
    assert background.listener.outcomes == ["stop"]
    assert background.computed_prompt == 1200


def test_an_equal_priority_does_not_interrupt_but_a_short_prompt_goes_next():
    rig = Rig(cells=2048)
    long = rig.submit(text(1, 1200))
    rig.half_step()
    short = rig.submit(text(2, 20))
    rig.run(lambda: short.listener.tokens)
    assert rig.scheduler.counters.interruptions == 0
    assert 128 <= long.computed <= 256


def test_a_step_that_the_newcomer_needs_is_left_to_finish():
    rig = Rig()
    rig.submit(text(1, 100), None, Rank.READ_AHEAD)
    rig.half_step()
    turn = rig.submit([*text(1, 100), 5, 6], rank=Rank.INTERACTIVE)
    rig.run()
    assert (rig.scheduler.counters.interruptions, turn.computed_prompt) == (0, 2)


def test_an_urgent_turn_takes_the_blocks_of_a_lower_one_which_resumes_from_disk(tmp_path):
    rig = Rig(tmp_path)
    background = rig.submit(text(1, 500), rank=Rank.BACKGROUND)
    rig.run(lambda: background.computed >= 384)
    urgent = rig.submit(text(2, 200), rank=Rank.INTERACTIVE)
    rig.run(ended(urgent))
    assert not background.listener.tokens
    rig.run()
    # It did not wait for the two blocks that found no staging slot.
    assert (background.listener.outcomes, background.computed_prompt) == (["stop"], 500 + 2 * 16)


def test_a_stalled_reader_gives_up_its_blocks_to_anyone():
    rig = Rig()
    stalled = rig.submit(text(1, 450), text(3, 50), Rank.INTERACTIVE)
    rig.run(lambda: stalled.listener.tokens)
    stalled.paused = True
    other = rig.submit(text(2, 300), rank=Rank.BACKGROUND)
    rig.run()
    assert (other.listener.outcomes, stalled.listener.outcomes) == (["stop"], [])
    stalled.paused = False
    rig.run()
    assert stalled.listener.tokens == text(3, 50)


def keep_busy(rig, until, rank, length=30, at_once=2, most=2000):
    """Returns how many short turns were started before `until` held."""
    live = []
    for count in range(most):
        live.append(rig.submit(text(100 + count, length), text(count, 10), rank))
        rig.run(lambda: until() or sum(not job.listener.outcomes for job in live) < at_once)
        if until():
            return count
    raise AssertionError("it was starved")


def test_background_work_finishes_under_endless_interactive_work():
    rig = Rig(cells=2048)
    background = rig.submit(text(1, 600), text(2, 40), Rank.BACKGROUND)
    at_full_share = keep_busy(rig, ended(background), Rank.INTERACTIVE)
    rig.pace.level = 2
    background = rig.submit(text(3, 600), text(4, 40), Rank.BACKGROUND)
    assert 20 < at_full_share < keep_busy(rig, ended(background), Rank.INTERACTIVE) / 2


def test_background_work_finishes_even_when_normal_turns_never_leave_it_room():
    rig = Rig()
    background = rig.submit(text(1, 480), rank=Rank.BACKGROUND)
    keep_busy(rig, ended(background), Rank.NORMAL, length=100)
    assert (background.listener.outcomes, background.computed_prompt) == (["stop"], 480)


def test_short_turns_do_not_starve_a_long_one():
    rig = Rig()
    rig.submit(text(2, 100))
    rig.half_step()
    long = rig.submit(text(1, 490))
    assert keep_busy(rig, ended(long), Rank.NORMAL, at_once=4) < 10


def test_client_processes_get_equal_shares_however_many_turns_they_send():
    rig = Rig(cells=8192)
    greedy = [rig.submit(text(index, 5), text(50 + index, 600), client=1) for index in range(12)]
    rig.run(lambda: greedy[0].listener.tokens)
    modest = rig.submit(text(20, 5), text(21, 400), client=2)
    rig.run(ended(modest))
    assert 400 <= sum(len(job.listener.tokens) for job in greedy) < 480


def test_client_processes_take_turns_when_only_one_turn_fits():
    rig = Rig()
    greedy = [rig.submit(text(index, 400), client=1) for index in range(10)]
    rig.half_step()
    rig.run(ended(rig.submit(text(20, 400), client=2)))
    assert sum(bool(job.listener.outcomes) for job in greedy) == 1


def test_turns_that_arrive_together_compute_their_cold_prefix_once():
    rig = Rig(cells=1024)
    jobs = [rig.submit(text(1, 400) + [index] * 10) for index in range(6)]
    rig.run()
    assert sum(job.computed_prompt for job in jobs) == 400 + 6 * 10


def test_a_lower_turn_shares_the_prefix_that_a_higher_one_overtook():
    rig = Rig(cells=1024)
    low = rig.submit([*text(1, 400), 1], rank=Rank.BACKGROUND)
    rig.run(lambda: low.computed)
    high = rig.submit([*text(1, 400), 2], rank=Rank.INTERACTIVE)
    rig.run()
    assert low.computed_prompt + high.computed_prompt == 402


def test_a_prefix_is_never_shared_between_uids():
    rig = Rig()
    jobs = [rig.submit(text(1, 100), uid=uid) for uid in (1, 2)]
    rig.run()
    assert [job.computed_prompt for job in jobs] == [100, 100]


def test_chunks_shrink_while_someone_streams_and_under_strain():
    def first_chunk(streaming=False, level=0):
        rig = Rig(cells=2048)
        rig.pace.level = level
        if streaming:
            stream = rig.submit(text(1, 5), text(2, 100))
            rig.run(lambda: stream.listener.tokens)
        prompt = rig.submit(text(3, 1000))
        rig.run(lambda: prompt.computed)
        return prompt.computed

    assert first_chunk(level=1) <= 32 < first_chunk(streaming=True) == 63 < first_chunk() == 128


def test_at_the_last_level_one_turn_runs_at_a_time_and_interactive_still_goes_first():
    rig = Rig(cells=2048)
    rig.pace.level = 3
    first, second = (rig.submit(text(seed, 5), text(seed, 30)) for seed in (1, 2))
    rig.run(lambda: first.listener.tokens)
    urgent = rig.submit(text(3, 5), rank=Rank.INTERACTIVE)
    rig.run(ended(urgent))
    assert (len(first.listener.tokens), second.listener.tokens) == (1, [])


def test_a_low_health_score_defers_only_long_background_turns():
    rig = Rig(cells=2048)
    rig.scheduler.admission.defer_long_background = True
    rig.submit(text(1, 5), text(2, 30))
    long, short = (rig.submit(text(length, length), rank=Rank.BACKGROUND) for length in (600, 20))
    rig.half_step()
    assert (long.lane, bool(short.lane)) == (None, True)
    rig.run()
    assert long.listener.outcomes == ["stop"]


def test_a_quoted_reply_takes_few_steps_and_bad_guesses_die_away():
    rig = Rig(cells=2048)
    quoted = rig.submit(text(1, 120), text(1, 120)[:100])
    rig.run()
    assert quoted.listener.tokens == text(1, 120)[:100]
    assert rig.scheduler.counters.steps < 25
    before = rig.scheduler.counters.guessed_tokens
    teasing = [token for index in range(40) for token in (1, 2, 3, 4, 300 + index)]
    rig.submit([9], teasing)
    rig.run()
    assert rig.scheduler.counters.guessed_tokens - before <= 6


def test_an_engine_failure_ends_only_the_turns_in_its_step():
    rig = Rig()
    spared = rig.submit(text(1, 5), text(2, 20), Rank.BACKGROUND)
    rig.run(lambda: spared.listener.tokens)
    hit = rig.submit(text(3, 20))
    rig.half_step()
    rig.step = None
    rig.scheduler.apply(StepResult(Outcome.FAILED, reason="injected"))
    rig.run()
    assert [outcome.code for outcome in hit.listener.outcomes] == ["internal"]
    assert spared.listener.tokens == text(2, 20)
    rig.check_ledger()


def test_a_prompt_does_not_end_in_a_chunk_just_short_of_a_tile():
    rig, chunks = Rig(), []
    rig.submit(text(1, 300), [])
    while rig.half_step():
        chunks += [len(feed.tokens) for feed in rig.step.feeds] if rig.step else []
    assert chunks == [128, 108, 64]


def test_a_stream_that_lost_its_kv_catches_up_in_whole_chunks():
    rig = Rig()
    stream = rig.submit(text(1, 300), text(2, 100), Rank.BACKGROUND)
    rig.run(lambda: stream.listener.tokens and rig.step)
    rig.run(ended(rig.submit(text(3, 480), rank=Rank.INTERACTIVE)))
    steps, said = rig.scheduler.counters.steps, len(stream.listener.tokens)
    rig.run(lambda: len(stream.listener.tokens) > said)
    assert rig.scheduler.counters.steps - steps < 10


def test_a_waiting_read_ahead_does_not_keep_background_turns_out():
    rig = Rig(cells=4096)
    stream = rig.submit(text(1, 10), text(2, 1000))
    rig.run(lambda: stream.listener.tokens)
    rig.submit(text(3, 40), None, Rank.INTERACTIVE_READ_AHEAD)
    rig.run(ended(rig.submit(text(4, 10), rank=Rank.BACKGROUND)))
    assert len(stream.listener.tokens) < 300


def test_a_slow_engine_is_not_mistaken_for_a_slow_disk(tmp_path):
    rig = Rig(tmp_path)
    run = rig.engine.run

    def run_at_a_boards_speed(step):
        rig.now += 0.05 * sum(len(feed.tokens) for feed in step.feeds)
        return run(step)

    rig.engine.run = run_at_a_boards_speed
    for first in range(1, 60, 3):
        for number, length in enumerate((40, 150, 70), first):
            rig.submit(text(number, length), text(0, 20), owner=Owner(OwnerKind.SESSION, number), keeps=True)
        rig.run()
    assert (rig.cache.counters.allocation_failures, rig.disk.bytes_written > 0) == (0, True)


def test_a_step_of_several_sequences_that_cannot_be_cut_is_never_interrupted():
    rig = Rig(can_cut=False)
    jobs = [rig.submit(text(seed, 5), text(seed, 50)) for seed in (1, 2)]
    rig.run(lambda: jobs[1].listener.tokens and rig.step)
    assert [rig.scheduler.cancel(job) for job in jobs] == [False, False]
