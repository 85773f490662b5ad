"""The docs' scripts still show their faults, on the versions that the docs name."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from matrix.config.files.paths import ROOT

PINS = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
ENGINES = "deepspeed", "megatron-core", "torch", "transformers"
# Random weights decide the other digits, and those differ between processors.
SHOWN = {
    "deepspeed_16_bit": r"ZeRO-0: 0.008  ZeRO-1: 1.000\n.*ZeRO-0: 0.742  ZeRO-1: 1.000",
    "deepspeed_16_bit_norm": r"ZeRO-0: 1.333  ZeRO-1: 0.800\n.*ZeRO-0: 0.707  ZeRO-1: 1.000",
    "deepspeed_pipeline_clip": "ZeRO-0: 1.333  ZeRO-1: 0.800",
    "deepspeed_round_robin": r"round robin: \[0, 2, 1, 3]  default: \[0, 1, 2, 3]",
    "deepspeed_tied_accumulation": "in fp32: 1.000  in fp16: 2.000",
    "deepspeed_ulysses_mask": "found: [1-9]",
    "megatron_adam_step": "no load: 2.000  after a load: 54.000",
    "megatron_balancing_tp": "per-token loss: 0.500  default: 1.000",
    "megatron_bucket_save": r"several buckets: [1-9]\S*  one: 0.000",
    "megatron_delta_net_tp": r"output norm: (?!0\.0)\S+  input norm: 0.000",
    "megatron_freed_send": r"deallocated: (?!0\.000)\S+  kept: 0.000",
    "megatron_fused_loss": r"fused: 0.00[1-9]\d  unfused: 0.0000",
    "megatron_head_padding": "head: 8  decoder: 5",
    "megatron_interleaving": r"default: [1-9]\S*  unbatched: 0.000",
    "megatron_latent_tp": r"rotary key: 0\.[1-9]\d*  latent: 0.000",
    "megatron_recompute_norm": "layernorm: NameError.*  attention: runs",
    "megatron_recompute_bias": "mlp: False  attention: True",
    "megatron_router_losses": r"0.500.*1.778\n.*0.500.*1.500\n.*0.500.*1.500\n.*bf16: 256\n.*raises",
    "megatron_sinks_norm": "tp1: 2.000  tp2: 1.414",
    "megatron_stale_gate": r"overlap: (?!0\.00)\S+  default: 0.000",
    "megatron_tied_save": r"tied: [1-9]\S*  untied: 0.000",
    "megatron_whole_experts": r"found: (?!0\.0)\S+\n.*second bias: (?!0\.0)\S+  first bias: 0.000\n.*5.657",
    "megatron_window_mask": r"window: [1-9]\S*  no window: 0.000",
    "torch_fsdp_divide": "fp16: 0.250  bf16: 0.500",
    "transformers_fp8_blocks": "384 rows, tp1: 0.000  192 .*: 0.167  576 .*: raises  384 rows, tp2: 0.250",
    "transformers_glm_qk_norm": r"GLM-4.5: 0\.[1-9]\d*  Qwen3: 0.000",
    "transformers_packed_state": r"delta net: (?!0\.00)\S+  attention: 0.000",
    "transformers_tied_fsdp": r"51 tokens: 0\.[1-9]\d*  50: 0.000",
    "transformers_trainer_gpt2": "GPT-2: 0.750  Llama: 1.000",
    "transformers_tp_accumulation": "tp1: 2.000  tp2: 3.000",
}

FOLDERS = [
    ROOT / tree / "examples" / "engine_faults" for tree in ("", "tests/release", "tests/release/18960bb")
]
SCRIPTS = [script for folder in FOLDERS for name in SHOWN if (script := folder / f"{name}.py").exists()]

pytestmark = [
    pytest.mark.scripts,
    pytest.mark.skipif(
        any(metadata.version(name).partition("+")[0] != PINS[name] for name in ENGINES),
        reason="the engines are not the pinned ones",
    ),
]


@pytest.fixture(scope="module")
def outputs():
    def run(script):
        return subprocess.run([sys.executable, script], capture_output=True, text=True)

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(SCRIPTS, pool.map(run, SCRIPTS), strict=True))


def test_every_listed_script_exists():
    assert {script.stem for script in SCRIPTS if script.parent == FOLDERS[0]} == set(SHOWN)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: str(script.relative_to(ROOT)))
def test_the_script_shows_its_fault(outputs, script):
    assert re.search(SHOWN[script.stem], outputs[script].stdout), outputs[script].stderr
