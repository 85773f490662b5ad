import signal

from matrix.running.interrupts import stopping_first


def test_signals_reach_their_handlers_after_the_block_has_cleaned_up():
    events = []
    signals = signal.SIGTERM, signal.SIGUSR2
    before = [signal.signal(number, lambda number, _: events.append(number)) for number in signals]
    try:
        with stopping_first(*signals):
            try:
                signal.raise_signal(signal.SIGTERM)
                events.append("went on")
            finally:
                signal.raise_signal(signal.SIGUSR2)
                events.append("cleaned up")
    finally:
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)
    assert events == ["cleaned up", *signals]
