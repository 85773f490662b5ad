"""Where a transformers model has the cell's text model and its head, which a wrapper puts elsewhere."""

from dataclasses import dataclass

from torch import nn

from runners.models.hf.wrapped_names import plain_modules
from runners.traits import Traits

SCORE_HEAD = "score"  # of a reward model or a classifier


@dataclass(frozen=True)
class Places:
    """Each is the script's name of a module, and then the truth's."""

    stack: tuple[str, str]  # the owner of the blocks
    head: tuple[str, str]

    @classmethod
    def of(cls, model: nn.Module, traits: Traits) -> "Places | None":
        """None of another model, and of one with no head."""
        anatomy, modules = traits.anatomy, plain_modules(model)
        if model.config.model_type == traits.model_type:
            stack = anatomy.stack
        elif (text := model.config.get_text_config()).model_type == traits.model_type:
            blocks = anatomy.blocks.removeprefix(anatomy.stack)
            owners = (name for name, module in modules.items() if getattr(module, "config", None) is text)
            stack = next((name for name in owners if name + blocks in modules), "")
        else:
            return None
        head = next((name for name in (anatomy.head, SCORE_HEAD) if name in modules), None)
        return cls((stack, anatomy.stack), (head, head)) if head and stack and stack in modules else None

    @property
    def scores(self) -> bool:
        return self.head[0] == SCORE_HEAD

    def in_truth(self, name: str) -> str | None:
        """None of what lies in another tower."""
        if self.stack[0] == self.stack[1]:
            return name
        for theirs, ours in (self.stack, self.head):
            if name == theirs or name.startswith(f"{theirs}."):
                return ours + name.removeprefix(theirs)
        return None
