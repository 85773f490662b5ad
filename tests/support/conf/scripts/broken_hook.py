"""Breaks one of matrix's own hooks."""

from runners.backends.script.passes.rows import Inputs


def patch():
    Inputs.of = lambda _arguments: 1 / 0
