"""The rows of the speed table, their measurements, and the state that one run shares among them."""

from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from benchmarks.processes import measure_command

LONGPLAY_SYSTEM = "Longplay"
QUICK_EFFORT = 0.02


class Measurement(NamedTuple):
    """One system's result in one row. The field names are keys of the files in benchmarks/out/speed/."""

    system: str
    seconds: float
    megabytes: int
    quality: float | None = None  # higher is better
    cached: float | None = None  # the seconds of a second process, with the first one's compilation cache


class SpeedRow(NamedTuple):
    """The labels of one row, and the function that measures it."""

    task: str
    interface: str  # "Python", "command" or "HTTP"
    input_name: str
    metric_name: str  # of `Measurement.quality`
    measure_systems: Callable[[], list[Measurement]]  # Longplay's, and then each peer's

    @property
    def key(self) -> str:
        """The row's key in the stored results."""
        return f"{self.task}; {self.interface}; {self.input_name}"


class SpeedRun(NamedTuple):
    """One run of the table. A function that is cached on it does its work once, for the first row that needs it."""

    directory: Path
    is_quick: bool

    def select_size[T](self, full: T, quick: T) -> T:
        """Returns `quick` in a quick run, and `full` otherwise."""
        return quick if self.is_quick else full

    def get_effort_arguments(self) -> list[str]:
        """Returns the command-line arguments that shorten training in a quick run."""
        return self.select_size([], ["--set", f"effort={QUICK_EFFORT}"])

    def get_training_options(self, agent: str) -> dict[str, Any]:
        """Returns the keywords of `train` for `agent`, which shorten training in a quick run."""
        return {"agent": agent, "settings": self.select_size({}, {"effort": QUICK_EFFORT})}

    def create_directory(self) -> Path:
        """Returns a new empty directory, which is deleted when the run ends."""
        return Path(mkdtemp(dir=self.directory))

    def measure_cold_and_warm(self, measure_with_cache: Callable[[Path], Measurement]) -> Measurement:
        """Calls `measure_with_cache` with an empty compilation cache, and unless the run is quick, again with it."""
        cache_directory = self.create_directory()
        measurement = measure_with_cache(cache_directory)
        if self.is_quick:
            return measurement
        return measurement._replace(cached=measure_with_cache(cache_directory).seconds)


def measure_process(system: str, command: list[Any], cache_directory: Path) -> Measurement:
    """Measures `system`'s `command` from start to exit, with the compilation cache in `cache_directory`."""
    usage = measure_command(command, cache_directory)
    return Measurement(system, usage.seconds, usage.megabytes)


def build_fit_measurement(system: str, metrics: dict[str, float], metric_name: str) -> Measurement:
    """Returns `system`'s measurement from the `metrics` of a training script, with `metric_name` as its quality."""
    return Measurement(system, metrics["fit seconds"], int(metrics["MB"]), metrics[metric_name])
