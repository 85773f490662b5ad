"""What was written against the release keeps working. Never edit the folders `release` and `stored`."""

import pkgutil
import re
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from matrix.config.backend.backend_file import load_backend
from matrix.config.catalog import Catalog
from tests.conftest import ROOT

HERE = ROOT / "tests"
EXAMPLES = HERE / "release" / "examples"
# Each line is a module, and public names in it.
PUBLIC = """
    matrix: run
    matrix.calibrate: main
    matrix.conformance: BackendConformance
    matrix.merge: main
    matrix.support_table: support_table
    runners.backends.deepspeed.engine: DeepSpeedEngine
    runners.backends.deepspeed.spec: DeepSpeedSpec MegatronDeepSpeedSpec
    runners.backends.hf.engine: HfEngine
    runners.backends.hf.spec: HfSpec
    runners.backends.hf.workarounds: divide_expert_gradients_once sum_qk_norm_gradients_once
    runners.backends.megatron.cpu: redirect_cuda_to_cpu
    runners.backends.megatron.engine: MegatronEngine
    runners.backends.megatron.fused: FusedEngine
    runners.backends.megatron.internals: send_activations_first unshare_adam_steps
    runners.backends.megatron.workarounds: keep_mask_under_window unround_fused_loss_gradient
    runners.backends.megatron.workarounds: count_all_sinks reduce_whole_experts_once
    runners.backends.megatron.workarounds: sum_delta_net_norm_gradient sum_rotary_key_gradient
    runners.backends.hf.workarounds: sum_unplanned_qk_norm_gradients
    runners.backends.deepspeed.workarounds: apply_loss_scale clip_by_all_stages mark_gradients_for_norm
    runners.backends.deepspeed.workarounds: skip_step_while_built
    runners.backends.megatron.spec: MegatronSpec TransformerEngineSpec
    runners.backends.megatron.transformer_engine: TransformerEngine
    runners.backends.megatron_deepspeed: MegatronDeepSpeedEngine
    runners.backends.paddle.spec: PaddleSpec
    runners.backends.protocol: Engine Setup
    runners.backends.releases: Need
    runners.backends.server.completions: CompletionsServer
    runners.backends.server.llama_cpp: LlamaCppServer
    runners.backends.server.sglang: SglangServer
    runners.backends.server.spec: ServerSpec RunningServerSpec GpuServerSpec LlamaCppSpec
    runners.backends.server.vllm: VllmServer
    runners.backends.spec: BackendSpec
    runners.cell: CHECKS TRAINING_CHECKS Backend Cell Cell.wants Check Device Dtype Input KnownFault Limits
    runners.cell: Message Model Patches Prompt Recipe Reload Tolerance Workaround cell_id
    runners.errors: UsageError unknown
    runners.launch.torchrun: main
    runners.generation: Generation Request
    runners.models.rollouts: token_numbers
    runners.layout: PARTS Layout parse_layout
    runners.models.batch: IGNORED Batch Document Microbatch Row visible_positions
    runners.objective: Scored
    runners.observe.pieces: Kind Piece box flat_mask
    runners.observe.sink: Sink
    runners.parameters: Parameter ParameterSet Role
    runners.recipe: CannotFollow Objective Recipe
    runners.result: FORMAT_VERSION Axes CellResult CheckResult DtypeCost Series Status unmeasured worst
    runners.result: Mismatch
    runners.traits: Anatomy Traits
    runners.worker: main
"""
NAMES = [
    f"{module}{name}" for module, *names in map(str.split, PUBLIC.strip().splitlines()) for name in names
]


def test_every_public_name_imports():
    done = subprocess.run(
        [sys.executable, "-c", f"import pkgutil; [pkgutil.resolve_name(name) for name in {NAMES}]"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def test_the_docs_list_every_public_module():
    page = (HERE.parent / "docs" / "public-names.md").read_text()
    listed = set(re.findall(r"(?:matrix|runners)(?:\.[a-z_]+)*", page))
    assert {name.partition(":")[0] for name in NAMES} <= listed


def test_the_releases_examples_run_unchanged(run_matrix):
    more = ["recompute", "own_norm", "deep_taps", "logits_only"]
    more += ["mbridge"] * metadata.version("megatron-core").startswith("0.16")
    arguments = "+sweep=own_code", f"backend={','.join(more)}", "layout=single", "checks=[logits]"
    run = run_matrix("--config-dir", EXAMPLES / "conf", *arguments)
    assert {row["backend"]: row["status"] for row in run.rows} == dict.fromkeys(more, "pass"), run.stdout


@pytest.mark.parametrize("name", ["converted", "other_deepspeed", "other_python"])
def test_the_releases_other_backend_files_load(name, monkeypatch):
    for variable in re.findall(
        r"oc\.env:(\w+)", (EXAMPLES / "conf" / "backend" / f"{name}.yaml").read_text()
    ):
        monkeypatch.setenv(variable, sys.executable if name == "other_python" else sys.prefix)
    assert pkgutil.resolve_name(load_backend(Catalog([EXAMPLES / "conf"]), name).spec).reports_layers


def test_a_file_that_names_a_shipped_class_gets_its_spec(write):
    folder = write("backend/ours.yaml", "_target_: runners.backends.hf.engine.HfEngine").parents[1]
    assert load_backend(Catalog([folder]), "ours").spec == "runners.backends.hf.spec.HfSpec"


@pytest.mark.parametrize("stored", sorted((HERE / "stored").iterdir()), ids=lambda path: path.name)
def test_a_stored_run_gives_the_table_that_it_gave(run_matrix, stored, tmp_path):
    run = run_matrix(shutil.copytree(stored, tmp_path / "stored"), module="matrix.merge")
    assert (run.out / "parity.csv").read_bytes() == (stored / "parity.csv").read_bytes()
