"""The tables of docs/public-names.md and the names that are promised here are the same."""

import re
import subprocess
import sys

from tests.conftest import ROOT

# Each line is a module, and public names in it. Taking a name out breaks the programs that use it.
PUBLIC = """
    matrix.conformance: BackendConformance
    matrix: run
    runners.backends.deepspeed.engine: DeepSpeedEngine
    runners.backends.deepspeed.spec: DeepSpeedSpec MegatronDeepSpeedSpec
    runners.backends.deepspeed.workarounds: apply_loss_scale clip_by_all_stages mark_gradients_for_norm
    runners.backends.deepspeed.workarounds: rebuild_mask_under_ulysses skip_step_while_built
    runners.backends.deepspeed.workarounds: sum_tied_accumulated_gradients
    runners.backends.hf.engine: HfEngine
    runners.backends.hf.block_scales: spread_block_scales
    runners.backends.hf.spec: HfSpec
    runners.backends.hf.workarounds: divide_expert_gradients_once sum_qk_norm_gradients_once
    runners.backends.hf.workarounds: sum_unplanned_qk_norm_gradients
    runners.backends.megatron.cpu: redirect_cuda_to_cpu
    runners.backends.megatron.engine: MegatronEngine
    runners.backends.megatron.fused: FusedEngine
    runners.backends.megatron.internals: keep_outputs_until_sent send_activations_first unshare_adam_steps
    runners.backends.megatron.spec: MegatronSpec TransformerEngineSpec
    runners.backends.megatron.transformer_engine: TransformerEngine
    runners.backends.megatron.workarounds: gather_shared_expert_gate reduce_whole_experts_once
    runners.backends.megatron.workarounds: keep_mask_under_window unround_fused_loss_gradient count_all_sinks
    runners.backends.megatron.workarounds: save_state_with_bucket_padding sum_delta_net_norm_gradient
    runners.backends.megatron.workarounds: sum_rotary_key_gradient
    runners.backends.megatron.workarounds: keep_embedding_from_muon
    runners.backends.megatron.model.router_workarounds: mask_padding_in_head weigh_global_balancing
    runners.backends.megatron.model.router_workarounds: weigh_row_balancing weigh_z_loss count_loads_in_fp32
    runners.backends.megatron_deepspeed: MegatronDeepSpeedEngine
    runners.backends.paddle.spec: PaddleSpec
    runners.backends.paddle.workarounds: use_llama_rope_in_pipeline
    runners.backends.protocol: Engine Setup
    runners.backends.releases: Need
    runners.backends.script.megatron.trainers.workarounds: pass_on_rope_scaling_factor
    runners.backends.script.stacks.axolotl_workarounds: average_over_tokens
    runners.backends.script.stacks.litgpt_workarounds: preserve_random_state
    runners.backends.script.stacks.transformers_workarounds: allow_attention_without_sinks
    runners.backends.script.stacks.transformers_workarounds: divide_by_labels_of_step
    runners.backends.script.stacks.verl_workarounds: use_flash_attention
    runners.backends.server.completions: CompletionsServer
    runners.backends.server.llama_cpp: LlamaCppServer
    runners.backends.server.sglang: SglangServer
    runners.backends.server.spec: ServerSpec GpuServerSpec LlamaCppSpec SglangSpec VllmSpec
    runners.backends.server.vllm: VllmServer
    runners.backends.spec: BackendSpec
    runners.cell: Cell
    runners.errors: UsageError
    runners.generation: Generation Request
    runners.layout: Layout
    runners.models.batch: Batch Microbatch
    runners.models.rollouts: token_numbers
    runners.observe.pieces: Piece
    runners.observe.sink: Sink
    runners.obstacles: Unjudged
    runners.options_file: FileOptions OptionsFile
    runners.recipe: CannotFollow Objective Recipe
"""
PROMISED = {
    f"{module}{name}" for module, *names in map(str.split, PUBLIC.strip().splitlines()) for name in names
}
NEEDS_PADDLE = "runners.backends.paddle.workarounds:use_llama_rope_in_pipeline"


def test_the_page_lists_exactly_the_promised_names():
    rows = re.findall(
        r"^\| `([\w.]+)` \|(.*)$", (ROOT / "docs" / "public-names.md").read_text(), re.MULTILINE
    )
    assert {
        f"{module}:{name}" for module, names in rows for name in re.findall(r"`(\w+)`", names)
    } == PROMISED


def test_every_public_name_imports():
    """In another process, since importing an engine patches torch."""
    program = f"import pkgutil; [pkgutil.resolve_name(name) for name in {sorted(PROMISED - {NEEDS_PADDLE})}]"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_name_that_needs_paddle_is_defined():
    module, name = NEEDS_PADDLE.split(":")
    assert f"\ndef {name}(" in (ROOT / f"{module.replace('.', '/')}.py").read_text()
