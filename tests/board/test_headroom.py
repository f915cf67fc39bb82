from llmuxd.board.headroom import Headroom
from support.kernel_tree import MIB, board_tree, write_tree

FLOOR = int(476 * MIB * 0.04)


def test_what_is_lent_or_mapped_is_not_spare(tmp_path):
    headroom = Headroom(board_tree(tmp_path, available_mib=300))
    assert headroom.spare_bytes() == 300 * MIB - FLOOR
    assert headroom.spare_bytes(lent=200 * MIB, mapped=90 * MIB) == 10 * MIB - FLOOR < 0
    assert not headroom.is_thrashing()


def test_pages_taken_back_are_not_spare_while_the_kernel_lists_them_as_files(tmp_path):
    def spare(on_anonymous_lists):
        sizes = {"MemTotal": 476, "MemAvailable": 300, "AnonPages": 350, "Active(anon)": on_anonymous_lists}
        write_tree(
            tmp_path, {"proc/meminfo": "\n".join(f"{key}: {mib * 1024} kB" for key, mib in sizes.items())}
        )
        return (Headroom(tmp_path).spare_bytes(taken_back=250 * MIB) + FLOOR) // MIB

    assert (spare(100), spare(300), spare(350)) == (50, 250, 300)


def test_a_cgroup_and_pressure_count_where_there_are_any(tmp_path):
    files = {
        "proc/self/cgroup": "0::/llmuxd",
        "sys/fs/cgroup/llmuxd/memory.max": 200 * MIB,
        "sys/fs/cgroup/llmuxd/memory.current": 150 * MIB,
        "proc/pressure/memory": "some avg10=40.00\nfull avg10=25.00",
    }
    headroom = Headroom(board_tree(tmp_path, files))
    assert headroom.spare_bytes() == 42 * MIB and headroom.is_thrashing()
