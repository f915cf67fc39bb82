"""Temperature and throttling.

psutil reads neither IIO sensors nor cooling devices, and searches /sys again for each reading.
"""

from dataclasses import dataclass
from pathlib import Path

from llmuxd.board.kernel_files import read_number, read_text

# The names under which Zynq's on-die sensors register. Other IIO sensors may be anywhere on the board.
_ZYNQ_SENSORS = ("xadc", "ams")
# Drivers report a missing sensor or an unset trip point with values such as -273 or 0.
_PLAUSIBLE_C = (-60.0, 200.0)
# A critical trip powers the board off, so where there is no passive one we keep this far below it.
_CRITICAL_MARGIN_C = 10.0
# The top of the commercial range, for a sensor that names no trip point.
_USUAL_TRIP_C = 85.0


@dataclass(frozen=True)
class _Sensor:
    path: Path
    trip_c: float | None
    offset: float = 0.0
    scale: float = 1.0

    def read(self) -> float | None:
        raw = read_number(self.path)
        if raw is None:
            return None
        celsius = (raw + self.offset) * self.scale / 1000
        return round(celsius, 1) if _PLAUSIBLE_C[0] < celsius < _PLAUSIBLE_C[1] else None


class Heat:
    def __init__(self, root: Path) -> None:
        thermal = root / "sys/class/thermal"
        self._sensors = [
            _Sensor(zone / "temp", _trip_c(zone)) for zone in sorted(thermal.glob("thermal_zone*"))
        ]
        self._sensors += _zynq_sensors(root)
        # Not the current frequency, which also falls when the board is idle or its owner caps it.
        self._coolers = [
            device / "cur_state"
            for device in thermal.glob("cooling_device*")
            if "cpufreq" in (kind := read_text(device / "type")) or kind == "Processor"
        ]

    def temperature(self) -> tuple[float | None, float | None]:
        """The reading and trip point, in Celsius, of the sensor that is nearest to its trip point."""
        readings = [
            (celsius, sensor.trip_c) for sensor in self._sensors if (celsius := sensor.read()) is not None
        ]
        if not readings:
            return None, None
        return max(readings, key=lambda reading: reading[0] - (reading[1] or _USUAL_TRIP_C))

    def throttled(self) -> bool | None:
        """Whether the kernel is holding the CPU's frequency down to cool it."""
        return any(read_number(state) for state in self._coolers) if self._coolers else None


def _trip_c(zone: Path) -> float | None:
    margins = {"passive": 0.0, "hot": _CRITICAL_MARGIN_C, "critical": _CRITICAL_MARGIN_C}
    trips = []
    for type_file in zone.glob("trip_point_*_type"):
        kind = read_text(type_file)
        celsius = (read_number(zone / type_file.name.replace("_type", "_temp")) or 0) / 1000
        if kind in margins and 0 < celsius < _PLAUSIBLE_C[1]:
            trips.append(celsius - margins[kind])
    return min(trips, default=None)


def _zynq_sensors(root: Path) -> list[_Sensor]:
    sensors = []
    for raw in sorted(root.glob("sys/bus/iio/devices/iio:device*/in_temp*_raw")):
        offset, scale = (
            read_number(raw.with_name(raw.name.replace("_raw", end))) for end in ("_offset", "_scale")
        )
        if read_text(raw.with_name("name")).endswith(_ZYNQ_SENSORS) and scale is not None:
            sensors.append(_Sensor(raw, None, offset or 0.0, scale))
    return sensors
