"""launcher.py FILE COMMAND... runs COMMAND, and writes its wall time in seconds and its peak kilobytes to FILE.

Linux starts a new process's peak memory at the size of its parent. This parent therefore imports almost nothing, and
is run with `python -I -S`.
"""

import os
import sys
import time


def main() -> None:
    """Runs the command in `sys.argv`, and exits with status 1 if it fails."""
    usage_path, *command = sys.argv[1:]
    start_time = time.monotonic()
    process_id = os.posix_spawnp(command[0], command, os.environ)
    _, wait_status, usage = os.wait4(process_id, 0)
    seconds = time.monotonic() - start_time
    descriptor = os.open(usage_path, os.O_WRONLY)
    os.write(descriptor, f"{seconds} {usage.ru_maxrss}".encode())
    if wait_status != 0:
        sys.exit(1)


if __name__ == "__main__":
    main()
