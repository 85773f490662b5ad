"""`python -m proofs.census [TYPE ...] [key=value ...]`: every causal LM in transformers, against itself."""

import contextlib
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import pandas
import torch
import transformers
import yaml
from transformers.models.auto import modeling_auto

import matrix

LEAST_SHARE = 0.85
_CELL = "miniature=true", "backend=hf", "layout=single", "dtype=fp32", "checks=[layers,logits,grads]"
# transformers' own bugs, each with its script in examples/engine_faults.
FAULTS: dict[str, str] = {}
_COUNTED, _OTHER, _BROKEN = "decoder-only", "encoder, or encoder and decoder", "default config does not build"


def kind_of(model_type: str) -> str:
    """Asks transformers alone, so that no fault of matrix can shrink the count that it is held to."""
    if (
        model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        or model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    ):
        return _OTHER
    try:
        if (config := transformers.AutoConfig.for_model(model_type)).is_encoder_decoder:
            return _OTHER
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            transformers.AutoModelForCausalLM.from_config(config)
    except Exception:  # each fails in its own way
        return _BROKEN
    return _COUNTED


def run_types(model_types: Sequence[str], folder: Path, overrides: Sequence[str]) -> pandas.DataFrame:
    """One row for each type: its first check that did not pass, if there is one."""
    (folder / "model").mkdir()
    for name in model_types:
        (folder / "model" / f"default_{name}.yaml").write_text(
            yaml.safe_dump({"config": {"model_type": name}})
        )
    models = ",".join(f"default_{name}" for name in model_types)
    with contextlib.redirect_stdout(sys.stderr):
        rows = matrix.run(
            ["--config-dir", str(folder), f"model=[{models}]", *_CELL, f"out={folder / 'out'}", *overrides]
        )
    rows["type"] = rows.model.str.removeprefix("default_")
    rows["reason"] = rows.reason.str.replace(r"^default_\S+ ", "", regex=True)
    worst_first = rows.sort_values("status", key=lambda status: status == "pass", kind="stable")
    return worst_first.drop_duplicates("type").sort_values("type")


def main(arguments: Sequence[str]) -> int:
    transformers.logging.set_verbosity_error()
    overrides = [each for each in arguments if "=" in each]
    model_types = [each for each in arguments if "=" not in each]
    with tempfile.TemporaryDirectory(prefix="matrix-") as scratch:
        rows = run_types(
            model_types or list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), Path(scratch), overrides
        )
    rows["kind"] = rows.type.map(kind_of)
    is_fault = (rows.status == "fail") & rows.type.isin(FAULTS)
    rows.loc[is_fault, "reason"] = rows.type[is_fault].map(
        lambda name: f"a fault of transformers: {FAULTS[name]}"
    )
    print(
        rows[rows.status != "pass"]
        .sort_values("kind", kind="stable")[["kind", "type", "status", "reason"]]
        .to_markdown(index=False)
    )
    counted = rows[rows.kind == _COUNTED]
    num_passed = (counted.status == "pass").sum()
    unexplained = rows.type[~rows.status.isin(["pass", "unsupported", "unjudged"]) & ~is_fault]
    print(
        f"\ntransformers {transformers.__version__} has {len(rows)} such types, "
        f"and {(rows.status == 'pass').sum()} pass. "
        f"Of the {len(counted)} decoder-only ones whose default config builds, {num_passed} pass. "
        f"Unexplained: {', '.join(unexplained) or 'none'}."
    )
    return 0 if unexplained.empty and num_passed >= LEAST_SHARE * len(counted) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
