import os

import pytest

from llmuxd.board.cpu import cpu_features, parse_cpu_list, read_cpu_times, runnable_elsewhere, usable_cores
from support.kernel_tree import write_tree

V2 = {"proc/self/cgroup": "0::/app"}
V1 = {"proc/self/cgroup": "3:cpu,cpuacct:/app", "sys/fs/cgroup/cpu/app/cpu.cfs_period_us": 100000}
HYPERTHREADS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": siblings
    for cpu, siblings in enumerate(["0,2", "1,3", "0,2", "1,3"])
}


@pytest.mark.parametrize(
    ("mask", "files", "expected"),
    [
        ({0, 1, 2, 3}, {}, 4),
        ({1}, {}, 1),
        ({0, 1, 2, 3}, HYPERTHREADS, 2),
        ({0, 2}, HYPERTHREADS, 1),
        ({0, 1, 2, 3}, V2 | {"sys/fs/cgroup/app/cpu.max": "max 100000"}, 4),
        ({0, 1, 2, 3}, V2 | {"sys/fs/cgroup/app/cpu.max": "250000 100000"}, 2),
        ({0, 1, 2, 3}, V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({0, 1, 2, 3}, V1 | {"sys/fs/cgroup/cpu/app/cpu.cfs_quota_us": -1}, 4),
        ({0, 1, 2, 3}, V1 | {"sys/fs/cgroup/cpu/app/cpu.cfs_quota_us": 300000}, 3),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, mask, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: mask)
    assert usable_cores(write_tree(tmp_path, files)) == expected


def test_features_are_those_that_every_core_has(tmp_path):
    cpuinfo = "processor\t: 0\nFeatures\t: fp asimd asimddp\n\nprocessor\t: 1\nFeatures\t: fp asimd"
    assert cpu_features(write_tree(tmp_path, {"proc/cpuinfo": cpuinfo})) == {"fp", "asimd"}


def test_x86_features_leave_out_the_vmx_flags(tmp_path):
    cpuinfo = "flags\t\t: sse2 avx2\nvmx flags\t: ept"
    assert cpu_features(write_tree(tmp_path, {"proc/cpuinfo": cpuinfo})) == {"sse2", "avx2"}


@pytest.mark.parametrize(("text", "cpus"), [("0,2-3", {0, 2, 3}), (" 1 , 0 - 1 ", {0, 1}), ("7", {7})])
def test_cpu_lists(text, cpus):
    assert parse_cpu_list(text) == cpus


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "'' is not a CPU number"),
        ("0,,1", "'' is not a CPU number"),
        ("-1", "'-1' is not a CPU number"),
        ("0,two", "'two' is not a CPU number"),
        ("٣", "is not a CPU number"),
        ("3-1", "3-1 runs backwards"),
        ("0-999999999", "no CPU 999999999"),
    ],
)
def test_a_bad_cpu_list_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_cpu_list(text)


# CPU 1 is offline, and a kernel this old has no columns for guests.
STAT = "cpu  9 9 9 9 9 9 9\ncpu0 1 2 3 400 50 6 7\ncpu2 1 0 0 200 0 0 0\nintr 5 0 5\nprocs_running 3"


def test_cpu_times_are_for_our_own_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2})
    assert read_cpu_times(write_tree(tmp_path, {"proc/stat": STAT})) == ({0: 4.5, 2: 2.0}, 670, True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2})
    assert read_cpu_times(tmp_path) == ({2: 2.0}, 201, False)


@pytest.mark.parametrize("files", [{}, {"proc/stat": STAT}, {"proc/stat": "cpu  0\ncpu0 0\ncpu1 x"}])
def test_cpu_times_are_unknown_unless_every_core_is_listed(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert read_cpu_times(write_tree(tmp_path, files)) is None


def test_our_own_threads_are_not_counted_as_runnable_elsewhere(tmp_path):
    assert runnable_elsewhere(tmp_path) == 0
    threads = {"proc/self/task/7/stat": "7 (llmuxd) R 1", "proc/self/task/8/stat": "8 (a) R b) S 1"}
    assert runnable_elsewhere(write_tree(tmp_path, {"proc/stat": STAT, **threads})) == 2
