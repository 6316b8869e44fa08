"""The live table of a pool's machines, on the host."""

from collections import deque
from typing import Any

from potluck.distributed import launcher_client
from potluck.parallel.balancing.tuner import AutoTuner
from potluck.utils.tables import as_table

_HEADINGS = ("machine", "device", "share", "samples/s", "link", "waiting")


class MachineTable:
    def __init__(self, tuner: AutoTuner) -> None:
        self._tuner = tuner
        #: The launcher's latest readings: a time, and each machine's bytes up, bytes down and round trip.
        self._readings: deque[Any] = deque(maxlen=5)

    def __call__(self) -> str:
        """Once a step has been timed. Below it are the machines that do not train, and why."""
        if (reading := launcher_client.messages.get("links")) and reading not in self._readings:
            self._readings.append(reading)
        rows = list(map(self._row, self._tuner.topology.machines)) if self._tuner.recent else []
        others = [f"{name}: {state}" for name, state in launcher_client.messages.get("waiting", [])]
        return "\n".join([as_table([_HEADINGS, *rows])] * bool(rows) + others)

    def _row(self, ranks: range) -> list[str]:
        steps = self._tuner.recent
        timings = [step[rank] for step in steps for rank in ranks]
        samples, waited = sum(timing.size for timing in timings), sum(timing.waited for timing in timings)
        seconds = max(sum(timing.busy for timing in timings) + waited, 1e-9)
        devices = [self._tuner.topology.devices[rank] for rank in ranks]
        return [
            self._tuner.topology.names[ranks.start],
            ", ".join(f"{n} x {name}" if (n := devices.count(name)) > 1 else name for name in dict.fromkeys(devices)),
            f"{samples / sum(timing.size for step in steps for timing in step):.0%}",
            f"{samples * len(ranks) / seconds:,.1f}",
            self._link(str(ranks.start)) if ranks.start else "host",
            f"{waited / seconds:.0%}",
        ]

    def _link(self, rank: str) -> str:
        if not self._readings or rank not in self._readings[-1][1]:
            return "-"
        (then, earlier), (now, latest) = self._readings[0], self._readings[-1]
        trip = f"{latest[rank][2] * 1000:.0f} ms"
        if now == then or rank not in earlier:
            return trip
        up, down = ((latest[rank][way] - earlier[rank][way]) * 8e-6 / (now - then) for way in (0, 1))
        return f"{up:.1f} up, {down:.1f} down Mbit/s, {trip}"
