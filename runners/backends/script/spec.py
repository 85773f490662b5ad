"""What a training script can be run as."""

from collections.abc import Iterator

from runners.backends.spec import BackendSpec, tokenizer_obstacles
from runners.cell import Cell
from runners.layout import PARTS, Layout
from runners.obstacles import Unjudged, UnjudgedIfNamed


class ScriptSpec(BackendSpec):
    layout_parts = PARTS
    reports_layers = True
    takes_adapters = True
    takes_pictures = True
    reads_model_folder = True
    runs_itself = True

    def obstacles(self, cell: Cell) -> Iterator[str]:
        if cell.input.name not in ("random", "images"):  # the second only gives the model its vision tower
            yield f"a script brings its own data, so it takes no input={cell.input.name}"
        if cell.model.traits.vision and cell.layout.cp > 1:
            yield Unjudged("matrix does not follow a vision tower under cp")
        yield from tokenizer_obstacles(cell)
        if cell.model.has_wrapped_names:
            yield Unjudged(
                "the checkpoint's tensors have a wrapper's prefix, so the script's own from_pretrained would "
                "leave the weights random; save it from the unwrapped model"
            )
        if cell.model.adapter and not cell.model.adapter.file:
            yield Unjudged("a miniature has no adapter's folder to give to a script; name the base model")

    def fp8_obstacles(self, cell: Cell) -> Iterator[str]:
        """None: the script chooses its recipe, and its products show whether it has one."""
        yield from ()

    def obstacle_to_saving(self, cell: Cell) -> str | None:
        if cell.backend.resume_with:
            return None
        return UnjudgedIfNamed(
            "the backend file does not say how the script resumes; add a line such as "
            "`resume_with: --resume_from_checkpoint checkpoint-2`"
        )

    def reload_obstacle(self, saved: Layout, loaded: Layout) -> str | None:
        return None if loaded == saved else Unjudged("a script is resumed only in the layout that saved")
