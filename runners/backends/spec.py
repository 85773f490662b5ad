"""What the planner and the scheduler know about a backend. They use its spec and never test its name.

The driver imports specs, so a spec's module should import neither torch nor an engine.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat

from runners.backends.releases import Need
from runners.backends.rules.file_options import read_options, require_no_flags
from runners.base.import_path import extend_path, resolve
from runners.base.records import Record
from runners.cell import Cell
from runners.declared.backend import Backend, Declarations
from runners.errors import UsageError
from runners.layout import Layout
from runners.obstacles import Unjudged
from runners.options_file import FileOptions, OptionsFile
from runners.recipe import Objective, Recipe

ENGINE_METHODS = ("forward", "train_step", "weights", "save", "load")
SAMPLER_METHODS = ("generate", "update_weights", "update_adapter")
ALL_METHODS = ENGINE_METHODS + SAMPLER_METHODS
_NUM_BYTES = 256


class BackendSpec:
    """The defaults describe a class that runs on one rank, and reloads into the layout that saved."""

    layout_parts: tuple[str, ...] = ()  # the parts that it can run, such as ("tp", "dp")
    methods: tuple[str, ...] = ENGINE_METHODS  # the engine methods that the class implements
    reports_layers = False  # `forward` reports every module in `traits.tapped_modules`
    reports_routing = True  # `generate` reports which experts each token went to
    loads_converted_checkpoints = False  # it honours the setting `checkpoint`
    takes_adapters = False  # it honours `lora`, and a model that is an adapter's folder
    takes_pictures = False  # it runs a multimodal model whole, on a microbatch's `pictures`
    keeps_adapters_in_fp32 = True  # in a 16-bit cell, as peft does by default
    clip_option: str | None = None  # the option that sets the threshold of its clip
    runs_itself = False  # it brings its own data and training loop, and the reference is made afterwards
    reads_model_folder = False  # it takes the model from `setup.hf_folder`, and not from `setup.source`
    needs_gpu = False  # on a CPU its cells are a `skip`
    owns_its_gpus = False  # each rank needs a whole GPU, as a server does that takes a share of its memory
    # The run is refused if the backend's interpreter has an older release of one of these.
    oldest_releases: dict[str, str] = {"transformers": "5.0"}

    def obstacles(self, cell: Cell) -> Iterator[str]:
        """Yield each reason why the backend cannot run the cell. The first one counts.

        A plain string makes the cell `unsupported`: the engine has no such thing. If it has, and only the
        backend's class falls short, yield `Unjudged(reason)`. The other obstacles take both kinds too.
        This is also called with each candidate reload layout in place of the cell's own.
        """
        yield from undivided(cell.model.traits.num_heads, "heads", "tp", cell.layout)

    def fp8_obstacles(self, cell: Cell) -> Iterator[str]:
        """The same for a cell with `dtype=fp8`, which it must run with the blocks' linear layers in fp8."""
        yield f"{cell.backend.name} has no fp8 recipe"

    def dequantizes(self, cell: Cell) -> bool:
        """Whether its own loader reads a quantized checkpoint. `setup.source` gives dequantized weights."""
        return self.reads_model_folder or bool(cell.backend.build)

    def needs(self, cell: Cell) -> list[Need]:
        """The releases that this cell needs. The first that is not met makes the cell `unsupported`.

        Versions are known for torch, transformers, megatron-core, DeepSpeed and the file's `packages`. They
        are read as on a CPU, where Transformer Engine and Apex count as absent.
        """
        return []

    def idle_options(self, cell: Cell) -> dict[str, str]:
        """The options, by dotted path, that are known to do nothing in this cell, each with the reason.

        A row of `vary` that sets one is `unsupported`.
        """
        return {}

    def file_options(self, cell: Cell, file: OptionsFile) -> FileOptions:
        """This cell's options from the backend's `options_file`. The cell has only the inline ones so far."""
        require_no_flags(file, "a JSON or YAML mapping")
        return FileOptions(options=file.content)

    def recipe(self, cell: Cell) -> Recipe:
        """`cell.recipe`, with what the backend's options declare of the optimizer, its clip and its rates.

        Raises `CannotFollow` for a valid option that a `Recipe` cannot express.
        """
        return cell.recipe

    def objective(self, cell: Cell) -> Objective:
        """The loss that the backend's options imply. Its keys `loss_mean` and `balancing_loss` override it.

        Raises `CannotFollow` for a valid option that an `Objective` cannot express.
        """
        return hugging_face_objective(cell, {})

    def more_packages(self, cell: Cell) -> tuple[str, ...]:
        """What its model and options need besides the file's `packages`. Without one, it is a `skip`."""
        return ()

    def needs_to_save(self, layout: Layout) -> list[Need]:
        """The releases needed to save this layout. They apply only to the checks that reload a checkpoint."""
        return []

    def obstacle_to_generating(self, cell: Cell) -> str | None:
        """Why the cell's `decode` cannot run, though its other checks may run."""
        return None

    def obstacle_on_gpus(self, cell: Cell) -> str | None:
        """Why the cell runs only on a CPU. On GPUs it is then a `skip`."""
        return None

    def own_versions(self, backend: Backend) -> dict[str, str]:
        """Those of what it runs outside its ranks' interpreter, as a server is."""
        return {}

    def hides_layers(self, cell: Cell) -> bool:
        """Whether it shows no layer, but takes any weights. More runs then find where `decode` fails."""
        return False

    def why_absent(self, backend: Backend) -> str | None:
        """What this machine lacks for the backend, besides its `packages`. Its cells are then a `skip`."""
        return None

    def obstacle_to_saving(self, cell: Cell) -> str | None:
        """Why the cell has no checkpoint to reload."""
        return None

    def reload_layouts(self, saved: Layout) -> list[Layout]:
        """Other layouts to load into, best first. If none of them can run, the one that saved is used."""
        return []

    def reload_obstacle(self, saved: Layout, loaded: Layout) -> str | None:
        """Why it cannot load into the layout that the setting `reload_layout` names."""
        return None

    def restores_optimizer(self, layout: Layout) -> bool:
        """Whether `load` restores the optimizer's state that this layout saved."""
        return False

    def shards_everything(self, layout: Layout) -> bool:
        """Whether the data-parallel ranks hold different parts of every weight, and so no replicas."""
        return layout.zero == 3

    def copies_of_model(self, layout: Layout) -> int:
        """How many whole models all the ranks together hold at their peak, for the estimate of memory."""
        return layout.dp * layout.cp

    def training_bytes(self, cell: Cell) -> int:
        """What training adds to each parameter: gradients, a master and the optimizer's moments."""
        return 2 * cell.dtype.num_bytes + 16

    def holds_attention_scores(self, cell: Cell) -> bool:
        """Whether its attention keeps a score for each pair of tokens, as fused kernels do not."""
        return True


class _Balancing(Record):
    output_router_logits: bool | None = None
    router_aux_loss_coef: NonNegativeFloat | None = None


def hugging_face_objective(cell: Cell, config_changes: Mapping[str, Any]) -> Objective:
    """A transformers model's loss. Its balancing loss counts even if the options turn it off."""
    traits = cell.model.traits
    changes = read_options(_Balancing, config_changes).model_dump(exclude_none=True)
    if coefficient := traits.balancing_coefficient_with(changes) or traits.balancing_coefficient:
        return Objective(balancing_loss="pooled", balancing_coefficient=coefficient)
    return Objective()


def undivided(count: int, things: str, part: str, layout: Layout) -> Iterator[str]:
    """Yield a reason if the layout's `part` does not divide `count`."""
    if count % getattr(layout, part):
        yield f"{count} {things} do not divide by {part}{getattr(layout, part)}"


def undivided_heads(cell: Cell, part: str) -> Iterator[str]:
    """Yield why the heads cannot be split over `part`, for engines that replicate KV heads.

    Such an engine also accepts a number of ranks that is a multiple of the number of KV heads.
    """
    traits = cell.model.traits
    yield from undivided(traits.num_heads, "heads", part, cell.layout)
    if getattr(cell.layout, part) % traits.num_kv_heads:
        yield from undivided(traits.num_kv_heads, "KV heads", part, cell.layout)


def tokenizer_obstacles(cell: Cell) -> Iterator[str]:
    """Why the cell has no folder to give as `{model}` to a script or a server."""
    if cell.model.miniature and cell.model.traits.vocab_size < _NUM_BYTES:
        yield Unjudged(f"a miniature's byte tokenizer needs a vocabulary of {_NUM_BYTES} or more")


class _DeclaredSpec(BackendSpec):
    """The spec of a class that names none, from the attributes that the class has in its place."""

    def __init__(self, declared: Declarations) -> None:
        self.layout_parts = declared.layout_parts
        self.reports_layers = declared.reports_layers
        self._restores_optimizer = declared.restores_optimizer

    def restores_optimizer(self, layout: Layout) -> bool:
        return self._restores_optimizer

    def fp8_obstacles(self, cell: Cell) -> Iterator[str]:
        yield Unjudged(f"{cell.backend.name} has no spec whose `fp8_obstacles` says that it runs in fp8")


def spec_of(backend: Backend) -> BackendSpec:
    """The backend's spec. If its class was inspected, `methods` has only those that the class defines."""
    declared = backend.declared
    if backend.spec:
        spec = _spec_class(backend.spec, backend.plugin_paths)()
    else:
        spec = _DeclaredSpec(declared) if declared else BackendSpec()
    if declared:
        spec.methods = tuple(name for name in declared.methods if name in (*spec.methods, *SAMPLER_METHODS))
    return spec


@functools.cache
def _spec_class(name: str, plugin_paths: tuple[Path, ...]) -> Callable[[], BackendSpec]:
    # The driver may be running inside a user's own program, so `sys.path` is restored after the import.
    path = list(sys.path)
    try:
        extend_path(plugin_paths, [name])
        found = resolve(name)
    finally:
        sys.path[:] = path
    if not (isinstance(found, type) and issubclass(found, BackendSpec)):
        raise UsageError(f"spec: {name} is not a subclass of runners.backends.spec.BackendSpec.")
    return found
