import psutil
import pytest

from llmuxd.board.memory import default_budget, process_memory
from support.kernel_tree import MIB, board_tree

V2 = {"proc/self/cgroup": "0::/system.slice/llmuxd.service"}
SLICE = "sys/fs/cgroup/system.slice"
SERVICE = f"{SLICE}/llmuxd.service"


def budget_mib(root, files=(), **board):
    return default_budget(board_tree(root, files, **board)) / MIB


def test_a_512_mb_board_has_room_for_the_default_model_and_keeps_headroom(tmp_path):
    assert 395 <= budget_mib(tmp_path, available_mib=436) <= 436 - 24


def test_memory_that_we_already_hold_is_part_of_the_budget(tmp_path):
    assert budget_mib(tmp_path, available_mib=406, held_mib=30) == budget_mib(tmp_path, available_mib=436)


def test_a_kernel_without_rss_anon_counts_the_resident_size(tmp_path):
    old = {"proc/self/status": "VmHWM:\t30720 kB\nVmRSS:\t30720 kB"}
    assert budget_mib(tmp_path, old, available_mib=406) == budget_mib(tmp_path, available_mib=436)


def test_the_budget_is_never_negative(tmp_path):
    assert budget_mib(tmp_path, available_mib=3) == 0


@pytest.mark.parametrize(
    ("arguments", "left_mib"),
    [
        ("console=ttyAMA0", 436),
        ("mem=512M cma=128M", 308),
        ("mmz_allocator=cma", 308),
        ("hugetlb_cma=0", 436),
    ],
)
def test_cma_is_left_alone_only_when_the_boot_arguments_ask_for_it(tmp_path, arguments, left_mib):
    expected = budget_mib(tmp_path / "plain", available_mib=left_mib)
    assert budget_mib(tmp_path / "cma", {"proc/cmdline": arguments}, cma_mib=128) == expected


@pytest.mark.parametrize(
    ("files", "expected_mib"),
    [
        pytest.param(V2 | {f"{SERVICE}/memory.max": 300 * MIB}, 284, id="v2"),
        pytest.param(
            V2 | {f"{SERVICE}/memory.max": "max", f"{SERVICE}/memory.high": 200 * MIB}, 184, id="high"
        ),
        pytest.param(
            V2 | {f"{SERVICE}/memory.max": 300 * MIB, f"{SLICE}/memory.max": 250 * MIB}, 234, id="parent"
        ),
        pytest.param(V2 | {f"{SERVICE}/memory.max": 900 * MIB}, 401, id="above the machine"),
        pytest.param(
            {
                "proc/self/cgroup": "4:memory:/app\n0::/",
                "sys/fs/cgroup/memory/app/memory.limit_in_bytes": 256 * MIB,
            },
            240,
            id="hybrid",
        ),
        pytest.param(
            {
                "proc/self/cgroup": "4:memory:/docker/1f",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 256 * MIB,
            },
            240,
            id="container",
        ),
        pytest.param(
            {"proc/self/cgroup": "4:memory:/", "sys/fs/cgroup/memory/memory.limit_in_bytes": 2**63 - 4096},
            401,
            id="v1 without a limit",
        ),
    ],
)
def test_cgroup_limits(tmp_path, files, expected_mib):
    assert budget_mib(tmp_path, files) == expected_mib


def test_neighbours_in_a_cgroup_take_room_but_their_idle_cache_does_not(tmp_path):
    files = V2 | {
        f"{SERVICE}/memory.max": 400 * MIB,
        f"{SERVICE}/memory.current": 320 * MIB,
        f"{SERVICE}/memory.stat": f"file_mapped {10 * MIB}\ninactive_file {150 * MIB}\n"
        f"active_file {60 * MIB}",
    }
    assert budget_mib(tmp_path, files, held_mib=20) == 400 - 100 - 16


def test_process_memory_follows_an_allocation_and_remembers_its_peak():
    before, _ = process_memory()
    assert before == pytest.approx(psutil.Process().memory_info().rss, abs=4 * MIB)
    ballast = b"x" * (64 * MIB)
    assert process_memory()[0] > before + 60 * MIB
    del ballast
    resident, peak = process_memory()
    assert resident < before + 30 * MIB and peak > before + 60 * MIB
