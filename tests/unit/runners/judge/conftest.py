"""The few fields of a cell and a reference that the judge's arithmetic reads."""

from types import SimpleNamespace

import pytest

from runners.cell import Dtype, Limits
from runners.judge.compare.activations import Comparer
from runners.judge.reference.tensors import Reference, floor_key
from runners.layout import parse_layout
from runners.observe.pieces import Piece
from runners.observe.recording import Recording
from runners.observe.sink import Sink
from runners.parameters import Parameter, ParameterSet, Role
from runners.traits import Behaviour

DTYPES = {
    "fp32": Dtype(name="fp32", torch_name="float32", num_bytes=4),
    "bf16": Dtype(name="bf16", torch_name="bfloat16", num_bytes=2),
    "fp16": Dtype(name="fp16", torch_name="float16", num_bytes=2, loss_scale=1024),
}
# No two are alike, so that a comparison with the wrong limit fails its test.
LIMITS = Limits(rms=3, position=8, parameter=5, scale=6, norm=4, regret=2)


@pytest.fixture
def make_parameters():
    def make(shapes, **fields):
        """A name such as "1.up.weight" lies in block 1. `fields` go to every parameter."""
        parameters = {}
        for name, shape in shapes.items():
            first, _, rest = name.partition(".")
            layer, local_name = (int(first), rest) if first.isdigit() else (None, name)
            values = {"shape": shape, "role": Role.MLP, "layer": layer, "local_name": local_name}
            parameters[name] = Parameter(**values | fields)
        return ParameterSet(parameters=parameters, buffers={}, base_prefix="")

    return make


@pytest.fixture
def make_cell():
    def make(dtype="bf16", layout="single", microbatches=1, loss_call="sum", parameters=None, **traits):
        traits = SimpleNamespace(parameters=parameters, behaviour=Behaviour(loss_call=loss_call), **traits)
        return SimpleNamespace(
            dtype=DTYPES[dtype],
            layout=parse_layout(layout),
            limits=LIMITS,
            recipe=SimpleNamespace(is_raised=False),
            input=SimpleNamespace(microbatches=microbatches),
            model=SimpleNamespace(traits=traits),
        )

    return make


@pytest.fixture
def make_reference():
    def make(entries):
        """`entries` maps (phase, kind, name) to the true tensor and the floor's errors."""
        sinks, floors = {}, {}
        for (phase, kind, name), (truth, errors) in entries.items():
            sinks.setdefault(phase, Sink(())).pieces.append((kind, Piece(name, truth)))
            floors[floor_key(phase, kind, name)] = errors
        return Reference({phase: Recording.of(sink) for phase, sink in sinks.items()}, floors)

    return make


@pytest.fixture
def make_comparer(make_cell, make_reference):
    def make(entries, tolerance=None, batch=None, **cell):
        return Comparer(make_cell(**cell), make_reference(entries), tolerance, batch)

    return make


@pytest.fixture(params=[(0.99, False), (1.01, True)], ids=["inside", "outside"])
def edge(request):
    """Runs a test twice: with `factor` times a threshold just inside it, and just outside."""
    factor, is_outside = request.param
    return SimpleNamespace(factor=factor, is_outside=is_outside)
