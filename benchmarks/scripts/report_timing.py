"""report_timing.py FILE ARGUMENTS... runs `longplay ARGUMENTS`, and writes the seconds spent on its report to FILE."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from longplay.cli import app
from longplay.report.page import Report
from longplay.training import trainer

# Each function is replaced where its caller looks it up.
TIMED_FUNCTIONS = ((trainer, "evaluate_validation_split"), (trainer, "analyse_engagement"), (Report, "render_html"))


def main() -> None:
    """Wraps `TIMED_FUNCTIONS` in timers, and runs the command."""
    seconds_path = Path(sys.argv.pop(1))
    durations = []

    def add_timer(function: Callable) -> Callable:
        def call_with_timer(*arguments: Any) -> Any:
            start_time = time.monotonic()
            result = function(*arguments)
            durations.append(time.monotonic() - start_time)
            seconds_path.write_text(str(sum(durations)))  # after every call, since the command exits the process
            return result

        return call_with_timer

    for owner, name in TIMED_FUNCTIONS:
        setattr(owner, name, add_timer(getattr(owner, name)))
    app.main()


if __name__ == "__main__":
    main()
