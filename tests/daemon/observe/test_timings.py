from llmuxd.daemon.common.timings import BUCKET_BOUNDS_S, RECENT_SAMPLES, Latencies, Timing


def test_percentiles_are_by_nearest_rank():
    timing = Timing()
    for ms in range(100, 0, -1):
        timing.record(ms / 1000)
    assert timing.percentiles() == {"count": 100, "p50_ms": 50, "p95_ms": 95, "p99_ms": 99}


def test_old_samples_leave_the_percentiles_but_not_the_histogram():
    timing = Timing()
    timing.record(1000.0)
    assert timing.percentiles()["p99_ms"] == 1_000_000
    for _ in range(RECENT_SAMPLES):
        timing.record(BUCKET_BOUNDS_S[0])
    assert timing.percentiles()["p99_ms"] == BUCKET_BOUNDS_S[0] * 1000
    assert (timing.bucket_counts[0], timing.bucket_counts[-1]) == (RECENT_SAMPLES, 1)


def test_a_new_daemon_reports_zeros_for_every_latency():
    zeros = {"count": 0, "p50_ms": 0, "p95_ms": 0, "p99_ms": 0}
    names = ["queue", "restore", "prompt", "first_token", "token_gap"]
    assert Latencies().summary() == dict.fromkeys(names, zeros)
