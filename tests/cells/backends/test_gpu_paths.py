"""What only a GPU would show, as far as a CPU can ask about it."""

import subprocess
import sys

from runners.backends.releases import first_unmet
from runners.backends.spec import spec_of
from runners.execute.retries.known_faults import applies
from runners.obstacles import Unjudged


def test_megatron_te_has_the_known_faults_that_no_layer_spec_causes(plan_cell):
    cell = plan_cell("backend=megatron_te", "layout=pp2_dp2_zero1", "model=gpt2")
    versions = {"megatron-core": "0.16.1", "transformer-engine": "2.21.0"}
    met = {fault.name for fault in cell.backend.known_faults if applies(fault, cell, "cuda", versions)}
    assert met == {"shifted_state"}


def test_gpt_oss_is_unjudged_where_transformers_ignores_its_clamp(plan_cell):
    cell = plan_cell("backend=megatron", "model=gpt_oss")
    needs = spec_of(cell.backend).needs(cell)
    assert isinstance(first_unmet(needs, {"transformers": "5.18.0"}), Unjudged)
    assert first_unmet(needs, {"transformers": "5.19.0"}) is None


_IN_A_MEGATRON_RANK = """
import torch
from runners.backends.megatron.cpu import redirect_cuda_to_cpu
from transformers import AutoModelForCausalLM
redirect_cuda_to_cpu()
torch.use_deterministic_algorithms(True)  # memory that nothing wrote is then NaN
with torch.device("meta"):
    assert torch.empty(1).is_meta
assert AutoModelForCausalLM.from_pretrained({!r}).model.rotary_emb.inv_freq[0] == 1
"""


def test_from_pretrained_still_sets_rope_in_a_megatron_rank_on_a_cpu(tiny_checkpoint):
    program = _IN_A_MEGATRON_RANK.format(str(tiny_checkpoint))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_fused_rope_is_left_off_in_latent_attention(plan_cell):
    from runners.backends.megatron.fused import unfit_kernels

    assert "apply_rope_fusion" in unfit_kernels(plan_cell("backend=megatron_fused", "model=deepseek_v3"))
    assert not unfit_kernels(plan_cell("backend=megatron_fused", "model=qwen2"))
