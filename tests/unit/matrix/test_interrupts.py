import signal

import pytest

from matrix.running.interrupts import interruptible, stopping_first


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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_interrupts_once(number):
    before = signal.signal(number, signal.SIG_DFL)
    with interruptible():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(number)
        assert signal.getsignal(number) is signal.SIG_IGN
    assert signal.signal(number, before) is signal.SIG_DFL


def test_under_nohup_a_hang_up_is_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with interruptible():
        during = signal.getsignal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, before)
    assert during is signal.SIG_IGN
