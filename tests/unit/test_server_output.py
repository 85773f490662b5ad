"""Which of a server's exceptions the report shows."""

from runners.backends.server.output import Output

TRACEBACK = "Traceback (most recent call last):"
REFUSED = [
    "post-warmup freeze_gc failed",
    TRACEBACK,
    "ConnectionRefusedError: [Errno 111] Connection refused",
    TRACEBACK,
    "urllib3.exceptions.MaxRetryError: Max retries exceeded with url: /freeze_gc",
]


def read(lines):
    output = Output()
    output.follow(lines)
    return output


def test_a_call_of_its_own_port_does_not_hide_the_exception():
    lines = [*REFUSED, f"Scheduler hit an exception: {TRACEBACK}", "KeyError: 'w13'"]
    assert read(lines).raised == "It raised KeyError: 'w13'"


def test_a_call_of_its_own_port_is_not_blamed_for_a_silent_death():
    assert read([*REFUSED, "loading"]).last_words == "Its last line: loading"
