"""Reads a model as a tree: its list of blocks, and in each block the parts that mix tokens and the MLPs."""

import re

from torch import nn
from transformers import PreTrainedModel

from runners.errors import Untestable
from runners.models.hf.calls import is_norm
from runners.models.vision import family_of
from runners.parameters import Role
from runners.traits import Anatomy, Vision

_MLP = re.compile(r"mlp|mlp_block|shared_mlp|feed_forward|block_sparse_moe|ffn|ff|fc2")
_MIXER = re.compile(
    r"(self_|linear_|rel_|multi_head_)?att(n|ention)?|mamba|mixer|conv|temporal_block|mlstm_layer"
)


def find_anatomy(model: PreTrainedModel) -> Anatomy:
    names = {module: name for name, module in model.named_modules()}
    blocks = _find_blocks(model)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if embedding not in names or head not in names:
        raise Untestable(f"{type(model).__name__} does not name its embedding and its head")
    routers = {_router(block) for block in blocks if has_experts(block)}
    return Anatomy(
        embedding=names[embedding],
        blocks=names[blocks],
        router=routers.pop() if len(routers) == 1 else None,
        final_norm=names.get(_find_final_norm(model.get_submodule(names[blocks].rpartition(".")[0]))),
        head=names[head],
        parts=tuple(map(block_parts, blocks)),
    )


def find_vision(model: PreTrainedModel) -> Vision | None:
    if not (family := family_of(model.config)):
        return None
    blocks = enumerate(model.get_submodule(family.blocks))
    parts = [f"{family.blocks}.{layer}.{part}" for layer, block in blocks for part in block_parts(block)]
    return Vision(
        owner=model.base_model_prefix,
        blocks=family.blocks,
        tapped_modules=(*parts, *family.projectors),
        token=family.token,
        frame=family.frame,
    )


def has_experts(block: nn.Module) -> bool:
    return any("experts" in name.split(".") for name, _ in block.named_modules()) or bool(_router(block))


def _find_blocks(model: PreTrainedModel) -> nn.ModuleList:
    """The list of decoder blocks: the largest `ModuleList` that lies in no other."""
    lists = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and len(module)
        and not re.search(r"\.\d|vision|visual|audio", name)
    ]
    if not lists:
        raise Untestable(f"{type(model).__name__} has no list of blocks, so its layers cannot be compared")
    return max(lists, key=lambda blocks: sum(parameter.numel() for parameter in blocks.parameters()))


def _find_final_norm(stack: nn.Module) -> nn.Module | None:
    for name, child in reversed(list(stack.named_children())):
        if is_norm(child) and not re.search("embeddings|embed_|_embedding|per_layer", name):
            return child
    return None


def block_parts(block: nn.Module) -> dict[str, Role]:
    """A block's attention or other mixers, then its MLPs. With none, it is compared whole, as ""."""
    roles = {name: _role_of_part(name, child) for name, child in block.named_children()}
    mixers = {name: Role.ATTENTION for name in roles if roles[name] is Role.ATTENTION}
    mlps = {name: Role.MLP for name in roles if roles[name] is Role.MLP}
    return (mixers | mlps) or {"": Role.OTHER}


def _role_of_part(name: str, child: nn.Module) -> Role | None:
    if isinstance(child, nn.ModuleList) or not (_MLP.fullmatch(name) or _MIXER.fullmatch(name)):
        return None
    # Nemotron-H calls the one part of every block its mixer, whatever it does.
    is_mlp = _MLP.fullmatch(name) or re.search("(MLP|MoE)$", type(child).__name__)
    return Role.MLP if is_mlp else Role.ATTENTION


def _router(block: nn.Module) -> str | None:
    routers = [name for name, module in block.named_modules() if type(module).__name__.endswith("Router")]
    return routers[0] if len(routers) == 1 else None
