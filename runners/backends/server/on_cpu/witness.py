"""Says in the server's log which stand-ins have run. The report takes them from there."""

import functools
import re

ANNOUNCEMENT = re.compile(r"matrix: stood in for (.+)$")


@functools.cache
def stand_in(kernel: str) -> None:
    print(f"matrix: stood in for {kernel}", flush=True)
