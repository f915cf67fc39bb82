import resource

import msgpack
import pytest

from llmuxd.board.survey import Board, Strain
from support.kernel_tree import MIB, board_tree, write_tree

THERMAL = "sys/class/thermal"
IIO = "sys/bus/iio/devices/iio:device3"


def zone(number, millidegrees, **trips):
    files = {f"{THERMAL}/thermal_zone{number}/temp": millidegrees}
    for index, (kind, celsius) in enumerate(trips.items()):
        files[f"{THERMAL}/thermal_zone{number}/trip_point_{index}_type"] = kind
        files[f"{THERMAL}/thermal_zone{number}/trip_point_{index}_temp"] = celsius * 1000
    return files


def iio(name, channel, raw, offset, scale):
    values = {"raw": raw, "offset": offset, "scale": scale}
    return {f"{IIO}/name": name} | {f"{IIO}/{channel}_{part}": value for part, value in values.items()}


@pytest.mark.parametrize(
    ("compatible", "soc"),
    [
        ("vendor,hi3519dv500\0", "Hi3519DV500"),
        ("hisilicon,hi3519av100\0", "Hi3519AV100"),
        ("hisilicon,hi3519v101\0", "Hi3519V101"),
        ("avnet,zynq-zed\0xlnx,zynq-zed\0xlnx,zynq-7000\0", "Zynq-7000"),
        ("xlnx,zynqmp-zcu102\0xlnx,zynqmp\0", "Zynq UltraScale+"),
        ("raspberrypi,4-model-b\0brcm,bcm2711\0", "generic"),
    ],
)
def test_the_soc_is_found_in_any_entry(tmp_path, compatible, soc):
    assert Board(board_tree(tmp_path, {"proc/device-tree/compatible": compatible})).describe()["soc"] == soc


def test_a_vendor_kernel_with_nothing_but_meminfo(tmp_path):
    board = Board(board_tree(tmp_path))
    assert board.strain() == Strain(None, None, None)
    unknown = {key for key, value in board.describe().items() if value is None}
    assert unknown == {
        "cma_total_bytes",
        "kernel_mem",
        "cgroup_limit_bytes",
        "memory_pressure",
        "temperature_c",
        "throttled",
    }


def test_a_fully_featured_board(tmp_path):
    files = zone(0, 61500) | {
        "proc/cmdline": "iomem=relaxed mem=256M console=ttyAMA0,115200",
        "proc/cpuinfo": "Features\t: fp asimd crc32 asimdhp asimddp",
        "proc/pressure/memory": "some avg10=9.00 avg60=1.00 total=5\nfull avg10=2.50 avg60=0.10 total=3",
        "proc/self/cgroup": "0::/app",
        "sys/fs/cgroup/app/memory.max": 200 * MIB,
        "sys/fs/cgroup/app/memory.current": 150 * MIB,
    }
    board = Board(board_tree(tmp_path, files, cma_mib=64))
    described = msgpack.unpackb(msgpack.packb(board.describe()))
    assert described.pop("machine") and described.pop("cores") >= 1
    assert described == {
        "soc": "generic",
        "features": ["asimd", "asimddp", "asimdhp"],
        "mem_total_bytes": 476 * MIB,
        "mem_available_bytes": 436 * MIB,
        "cma_total_bytes": 64 * MIB,
        "kernel_mem": "256M",
        "cgroup_limit_bytes": 200 * MIB,
        "memory_pressure": 2.5,
        "temperature_c": 61.5,
        "throttled": None,
    }
    assert board.strain() == Strain(61.5, None, None)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param(zone(0, 70000, active=50, passive=80, critical=105), (70, 80), id="passive trip"),
        pytest.param(zone(0, 70000, critical=105), (70, 95), id="only a critical trip"),
        pytest.param(zone(0, 70000, passive=-274), (70, None), id="unset trip"),
        pytest.param(
            zone(0, 80000, passive=110) | zone(1, 68000, passive=70), (68, 70), id="nearest its trip"
        ),
        pytest.param(zone(0, -273000) | zone(1, ""), (None, None), id="broken sensors"),
        pytest.param(iio("xadc", "in_temp0", 2600, -2219, 123.040771484), (46.9, None), id="Zynq-7000"),
        pytest.param(
            iio("ams", "in_temp0_ps_temp", 42000, -36058, 7.771514892), (46.2, None), id="UltraScale+"
        ),
        pytest.param(
            iio("xilinx-ams", "in_temp7", 42000, -36058, 7.771514892), (46.2, None), id="mainline AMS"
        ),
        pytest.param(iio("max31865", "in_temp", 4000, 0, 31.25), (None, None), id="an app's own probe"),
    ],
)
def test_temperature(tmp_path, files, expected):
    assert Board(board_tree(tmp_path, files)).strain()[:2] == expected


def test_readings_follow_the_kernel_and_a_fan_is_not_throttling(tmp_path):
    files = zone(0, 50000) | {
        f"{THERMAL}/cooling_device0/type": "pwm-fan",
        f"{THERMAL}/cooling_device0/cur_state": 3,
        f"{THERMAL}/cooling_device1/type": "cpufreq-cpu0",
        f"{THERMAL}/cooling_device1/cur_state": 0,
    }
    board = Board(board_tree(tmp_path, files))
    assert board.strain() == (50, None, False)
    write_tree(tmp_path, zone(0, 90000) | {f"{THERMAL}/cooling_device1/cur_state": 1})
    assert board.strain() == (90, None, True)
    (tmp_path / THERMAL / "thermal_zone0/temp").unlink()
    assert board.strain().temperature_c is None


def test_the_last_readings_stand_while_no_file_can_be_opened(tmp_path):
    board = Board(board_tree(tmp_path, zone(0, 90000, passive=80)))
    before = board.strain(), board.describe()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        during = board.strain(), board.describe()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert during == before and during[0].temperature_c == 90
