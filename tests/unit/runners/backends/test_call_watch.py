"""`must_call` is met by that very function or class, and not by one that shares its code."""

import functools
import importlib
import sys
import threading
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn

from runners.backends.hooks.call_watch import CallWatch
from runners.errors import UsageError

X = torch.ones(2)


def make_kernels():
    """Made afresh for each test, since a watch alters what it watches."""

    def stock(x, factor=1):
        return x * factor

    @functools.wraps(stock)
    def wrapped(x):
        return stock(x)

    def scaler(factor):
        return lambda x: x * factor

    class Stock(nn.Module):
        @torch.no_grad()
        def forward(self, x):
            return x + 1

        @classmethod
        def make(cls):
            return cls()

    class Heir(Stock):
        pass

    class Borrower(nn.Module):
        forward = Stock.forward

    class Overrider(Stock):
        def forward(self, x):
            return x + 2

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(_ctx, x):
            return 2 * x

    class DoubleHeir(Double):
        pass

    class Callable:
        def __call__(self, x):
            return x

    guarded, other_guarded = torch.no_grad()(stock), torch.no_grad()(wrapped)
    twice, thrice = scaler(2), scaler(3)
    halve, negate = functools.partial(stock, factor=0.5), functools.partial(stock, factor=-1)
    cached = functools.cache(stock)
    module, other_module, instance, other_instance = Stock(), Stock(), Callable(), Callable()
    apply, builtin = DoubleHeir.apply, torch.tanh
    return SimpleNamespace(**locals())


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "some_kernels", made := make_kernels())
    return made


def called(names, action):
    watch = CallWatch(f"some_kernels:{name}" for name in names)
    watch.start()
    try:
        action()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return [name.partition(":")[2] for name in watch.called]


@pytest.mark.parametrize(
    ("name", "its_call", "another_call"),
    [
        ("wrapped", "wrapped(X)", "stock(X)"),
        ("guarded", "guarded(X)", "other_guarded(X)"),
        ("twice", "twice(X)", "thrice(X)"),
        ("halve", "halve(X)", "negate(X)"),
        ("cached", "cached(1)", "stock(1)"),
        ("builtin", "builtin(X)", "X.sin()"),
        ("Heir", "Heir()(X)", "Stock()(X)"),
        ("Heir.forward", "Heir()(X)", "Stock()(X)"),
        ("Heir.make", "Heir.make()", "Stock.make()"),
        ("Borrower", "Borrower()(X)", "Stock()(X)"),
        ("Stock", "Heir()(X)", "Overrider()(X)"),
        ("Overrider", "MethodType(Overrider.forward, nn.Identity())(X)", "Stock()(X)"),
        ("module", "module(X)", "other_module(X)"),
        ("instance", "instance(X)", "other_instance(X)"),
        ("Double", "Double.apply(X)", "stock(X)"),
        ("DoubleHeir", "DoubleHeir.apply(X)", "Double.apply(X)"),
        ("apply", "apply(X)", "Double.apply(X)"),
    ],
)
def test_only_its_own_call_counts(kernels, name, its_call, another_call):
    names = {**vars(kernels), "X": X, "nn": nn, "MethodType": MethodType}
    assert called([name], lambda: eval(another_call, names)) == []
    assert called([name], lambda: eval(its_call, names)) == [name]


def test_two_names_of_one_function_are_both_met(kernels):
    assert called(["Stock", "Stock.forward", "Heir"], lambda: kernels.Stock()(X)) == [
        "Stock",
        "Stock.forward",
    ]


def test_a_call_on_another_thread_counts(kernels):
    thread = threading.Thread(target=kernels.twice, args=[X])
    assert called(["twice"], lambda: (thread.start(), thread.join())) == ["twice"]


def test_a_call_at_import_does_not_count(kernels, write, monkeypatch):
    monkeypatch.syspath_prepend(write("self_test.py", "import some_kernels\nsome_kernels.twice(1)\n").parent)
    assert called(["twice"], lambda: importlib.import_module("self_test")) == []


def test_a_kernel_that_is_compiled_or_inlined_counts(kernels):
    twice = kernels.twice
    kernels.compiled = torch.compile(lambda x: twice(x) + 1, backend="eager", fullgraph=True)
    kernels.unused = torch.compile(kernels.stock, backend="eager")
    kernels.compiled(X)  # as a patch may do, to warm it up
    names = ["compiled", "unused", "twice", "thrice"]
    assert called(names, lambda: kernels.compiled(X)) == ["compiled", "twice"]


def test_what_cannot_be_watched_is_refused(kernels):
    kernels.opaque = torch.Tensor.tanh
    with pytest.raises(UsageError, match="Name the Python function that calls it"):
        CallWatch(["some_kernels:opaque"])
