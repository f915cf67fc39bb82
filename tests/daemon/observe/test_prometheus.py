import shutil
import subprocess

import pytest

from llmuxd.daemon.common.timings import Latencies
from llmuxd.daemon.observe.prometheus import render_metrics


def samples(text):
    pairs = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


@pytest.fixture
def client(start_daemon, tiny_model):
    with start_daemon(tiny_model()).client() as client:
        yield client


def with_awkward_values(status):
    return status | {
        "model": 'a "b"\\\nc',
        "models": [*status["models"], status["models"][0] | {"name": '"}\r\x1b\n温'}],
        "scheduler": status["scheduler"] | {"cpu_percent": 25},
        "board": {"temperature_c": 61.5, "throttled": True},
    }


def test_metrics_count_what_the_daemon_did(client):
    session = client.open()
    replies = [session.chat("hello", max_tokens=5, temperature=0) for _ in range(2)]
    found = samples(client.metrics())
    assert found["llmuxd_sessions"] == 1
    assert found['llmuxd_turns_total{outcome="length"}'] == 2
    assert found["llmuxd_completion_tokens_total"] == sum(
        reply.usage["completion_tokens"] for reply in replies
    )
    assert found["llmuxd_first_token_seconds_count"] == 2
    assert found["llmuxd_token_gap_seconds_count"] > 0
    blocks = sum(count for name, count in found.items() if name.startswith("llmuxd_kv_blocks{"))
    assert blocks == client.status()["kv"]["total_blocks"]


def test_metrics_follow_a_sleep_and_a_wake(client):
    label = f'{{model="{client.hello()["model"]}"}}'
    names = ("asleep", "sleep_held", "sleeps_total", "wakes_total", f"model_loaded{label}")
    client.sleep(hold=True)
    asleep = samples(client.metrics())
    client.wake()
    awake = samples(client.metrics())
    assert [asleep[f"llmuxd_{name}"] for name in names] == [1, 1, 1, 0, 0]
    assert [awake[f"llmuxd_{name}"] for name in names] == [0, 0, 1, 1, 1]
    assert awake[f"llmuxd_model_leased_bytes{label}"] > asleep[f"llmuxd_model_leased_bytes{label}"]


def test_buckets_are_cumulative_and_include_their_bound(client):
    latencies = Latencies()
    for seconds in (0.01, 0.5, 999):
        latencies.queue.record(seconds)
    found = samples(render_metrics(client.status(), latencies))
    buckets = [found[f'llmuxd_queue_seconds_bucket{{le="{le}"}}'] for le in (0.005, 0.01, 0.5, 180, "+Inf")]
    assert buckets == [0, 1, 2, 2, 3]
    assert found["llmuxd_queue_seconds_sum"] == pytest.approx(999.51)


def test_labels_are_escaped_and_a_missing_sensor_has_no_sample(client):
    text = render_metrics(with_awkward_values(client.status()), Latencies())
    assert r'model="a \"b\"\\\nc"} 1' in text
    assert r'llmuxd_model_loaded{model="\"}\\r\\u001b\n温"} 1' in text
    assert (samples(text)["llmuxd_temperature_celsius"], samples(text)["llmuxd_cpu_throttled"]) == (61.5, 1)
    assert "temperature" not in render_metrics(
        client.status() | {"board": {"temperature_c": None}}, Latencies()
    )


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool comes with Prometheus")
def test_promtool_finds_no_fault(client):
    client.open().chat("hello", max_tokens=5)
    for text in (client.metrics(), render_metrics(with_awkward_values(client.status()), Latencies())):
        checked = subprocess.run(["promtool", "check", "metrics"], input=text, text=True, capture_output=True)
        assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
