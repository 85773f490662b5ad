"""Has PaddleFormers load this rank's part of a Hugging Face checkpoint."""

import shutil
from pathlib import Path

import paddle
import torch.distributed as dist
from paddleformers.transformers.llama.configuration import LlamaConfig
from paddleformers.transformers.llama.modeling import LlamaForCausalLM, LlamaForCausalLMPipe
from safetensors.torch import save_file
from torch.nn.functional import pad

from runners.backends.paddle.internals import any_head_size
from runners.backends.protocol import Setup


def load_model(setup: Setup, tp_rank: int) -> paddle.nn.Layer:
    config = LlamaConfig.from_pretrained(str(setup.hf_folder))
    config.vocab_size += _num_padding_rows(setup)
    config.tensor_model_parallel_size = setup.layout.tp
    config.tensor_parallel_rank = tp_rank
    config.pipeline_model_parallel_size = setup.layout.pp
    config.tensor_parallel_output = True  # each rank keeps its own columns of the logits
    config.fuse_rms_norm = False  # the fused norm has no CPU kernel
    config._attn_implementation = "eager"
    model_class = LlamaForCausalLMPipe if setup.layout.pp > 1 else LlamaForCausalLM
    with any_head_size():
        return model_class.from_pretrained(str(_own_folder(setup)), config=config, dtype="float32")


def _num_padding_rows(setup: Setup) -> int:
    """PaddleFormers refuses a vocabulary that tp does not divide."""
    return -setup.traits.vocab_size % setup.layout.tp


def _own_folder(setup: Setup) -> Path:
    """The loader writes its metadata beside the weights, so it must not be given the user's folder."""
    folder = setup.scratch.parent / "paddle"
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)  # a job can be run again, for a debugger
        folder.mkdir()
        if num_rows := _num_padding_rows(setup):
            names = setup.traits.anatomy
            weights = {name: setup.source.read(name) for name in setup.source.shapes}
            for name in weights.keys() & {f"{names.embedding}.weight", f"{names.head}.weight"}:
                weights[name] = pad(weights[name], (0, 0, 0, num_rows))
            save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        else:
            for file in setup.hf_folder.glob("*.safetensors*"):
                (folder / file.name).symlink_to(file.resolve())
    dist.barrier()
    return folder
