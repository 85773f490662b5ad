"""Loads the models and adapters that a script saved as a user would, and compares them with the run's own."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from runners.cell import Cell, Dtype
from runners.declared.phases import FORWARD, UNTRAINED, step_phase
from runners.declared.runs import LEFT_BEHIND, UNBROKEN
from runners.errors import summarize
from runners.judge.assemble import Malformed
from runners.judge.compare.activations import Comparer
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, failures
from runners.models.batch import Batch
from runners.models.checkpoint.pretrained import load_pretrained
from runners.models.checkpoint.source import Source, open_source
from runners.models.hf.config import load_config
from runners.models.hf.wrapped_names import plain_parameters
from runners.notes import not_tested
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.observe.sink import Sink
from runners.trace.resume_record import ADAPTER_CONFIG, saved_for_use

_FP32 = Dtype(name="fp32", torch_name="float32", num_bytes=4)
_BF16 = Dtype(name="bf16", torch_name="bfloat16", num_bytes=2)
_NUM_ROWS = 4


class _Unusable(Exception):
    """A user could not load it, or would get weights that were never saved."""


def saved_model_findings(evidence: Evidence) -> Iterator[Finding]:
    cell, run = evidence.cell, evidence.job.traces[UNBROKEN]
    if cell.model.is_own:
        evidence.not_witnessed("what it saves for use", "a model of its own class has no known loader")
    if cell.model.is_own or evidence.traces[UNBROKEN].obstacle:
        return
    saved = {folder: step for folder, step in saved_for_use(run).items() if _is_the_cells(cell, folder)}
    # Of checkpoint-1, checkpoint-2 and so on, the last stands for all.
    latest = {re.sub(r"\d+", "", str(folder)): folder for folder in sorted(saved, key=saved.__getitem__)}
    if not latest:
        num_steps = len(evidence.traces[UNBROKEN].steps)
        note = f"{cell.backend.name} saved nothing in its first {num_steps} steps that matrix could load"
        evidence.notes.append(not_tested(f"{note} as its model, so what it saves for use was not tested."))
    for folder in latest.values():
        place = Path("{scratch}") / folder.relative_to(run / LEFT_BEHIND)
        for finding in _SavedModel(evidence, folder, saved[folder]).findings():
            what = f"the model that was saved in {place} after step {saved[folder]}: {finding.what}"
            yield replace(finding, what=what)


def _is_the_cells(cell: Cell, folder: Path) -> bool:
    """A script may also save another model, such as its teacher or its critic."""
    if (folder / ADAPTER_CONFIG).exists():
        # It would name its modules as in the multimodal model, of which the truth has one tower.
        return not cell.model.tower_of
    fields, traits = _fields(folder), cell.model.traits
    scores = any(name.endswith("Classification") for name in fields.get("architectures") or ())
    return not fields or (
        fields.get("model_type") in (traits.model_type, cell.model.tower_of) and scores == traits.scores
    )


def _fields(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return {}  # the loader will name the fault


class _SavedModel:
    def __init__(self, evidence: Evidence, folder: Path, num_steps: int) -> None:
        self._evidence, self._folder = evidence, folder
        self._is_adapter = (folder / ADAPTER_CONFIG).exists()
        self._is_merged = bool(evidence.cell.model.adapter) and not self._is_adapter
        self._masters = evidence.traces[UNBROKEN].open(step_phase(num_steps - 1) if num_steps else UNTRAINED)
        # In fp32 the floor is lowest. But a merge rounds, in the dtype of the cell or of the files.
        is_rounded = evidence.cell.dtype.num_bytes < 4 or _fields(folder).get("dtype", "float32") != "float32"
        dtype = _BF16 if self._is_merged and is_rounded else _FP32
        self._cell = evidence.cell.but(dtype=dtype, checks=("logits",), unsupported={}, unjudged={})
        self._source = open_source(self._cell, evidence.job.weights)

    def findings(self) -> list[Finding]:
        try:
            model = self._load_adapter() if self._is_adapter else self._load_model()
            weights = {name: self._runs_own(name) for name in self._source.shapes}
        except (_Unusable, Malformed) as problem:
            return [broken("", problem)]
        findings = []
        if not self._is_merged:
            loaded = _weights_of(model.get_base_model() if self._is_adapter else model, self._source)
            findings = list(self._compare_weights(loaded, weights))
            weights = loaded  # which may be in 16 bits
        # A reward model gives one score for each row, and the truth one for each position.
        if not (failures(findings) or self._cell.model.traits.scores):
            findings += self._compare_logits(model, weights)
        elif self._is_merged:
            self._evidence.not_witnessed("the merged model that it saves", "it gives no logits to compare")
        if self._is_merged and not failures(findings):
            findings += self._require_merge(model, weights)
        return findings

    def _require_merge(self, model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[Finding]:
        """An adapter that has hardly trained moves the logits by less than their floor."""
        loaded, source = _weights_of(model, self._source), self._source
        trained = [name for name in source.adapter if name.endswith(".lora_B.weight") and weights[name].any()]
        adapted = [name for name in (name.replace(".lora_B.", ".") for name in trained) if name in loaded]
        if adapted and all(_is_cast(loaded[name], source.read(name).float()) for name in adapted):
            yield broken(adapted[0], "it has the untrained weight, without the adapter")

    def _load_model(self) -> Any:
        named = (_fields(self._folder).get("architectures") or [""])[0]
        loader = getattr(transformers, named, transformers.AutoModelForCausalLM)
        trust = self._cell.model.trust_remote_code
        if trust:
            loader = transformers.AutoModelForCausalLM
        try:
            model, outcome = loader.from_pretrained(
                self._folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=trust
            )
        except Exception as error:
            raise _Unusable(f"from_pretrained raises {self._describe(error)}") from None
        if missing := sorted(outcome["missing_keys"]):
            what = f"from_pretrained finds no {missing[0]}, and leaves {len(missing)} weights random"
            others = sorted(outcome["unexpected_keys"])
            raise _Unusable(f"{what}; the files have names such as {others[0]}" if others else what)
        return model

    def _load_adapter(self) -> Any:
        import peft

        described, config = self._cell.model, load_config(self._cell.model)
        if described.traits.scores:
            config.num_labels, loader = (
                described.traits.vocab_size,
                transformers.AutoModelForSequenceClassification,
            )
            base = loader.from_pretrained(self._source.folder, config=config, dtype=torch.float32)
        else:
            base = load_pretrained(described, self._source, config, dtype=torch.float32)
        try:
            return peft.PeftModel.from_pretrained(base, str(self._folder), torch_device="cpu")
        except Exception as error:
            raise _Unusable(f"peft's from_pretrained raises {self._describe(error)}") from None

    def _describe(self, error: Exception) -> str:
        return summarize(error).replace(str(self._folder), self._folder.name)[:300]

    def _runs_own(self, name: str) -> Tensor:
        if name in self._source.trained:
            return self._evidence.in_fp32(self._masters, Kind.MASTER, name)
        return self._source.read(name).float()

    def _compare_weights(self, loaded: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> Iterator[Finding]:
        """A few small steps move the logits by less than their floor, so the weights must be exact."""
        for name, expected in own.items():
            values = loaded.get(name)
            if values is None or values.shape != expected.shape:
                yield broken(name, "the loaded model has no such weight, or has it in another shape")
            elif _is_cast(values, expected):
                yield Finding(name, "", 0.0)
            elif _is_cast(values, self._source.read(name).float()):
                yield broken(name, "it has the untrained weight")
            else:
                largest = (values - expected).abs().max().item()
                yield broken(name, f"the loaded weight differs from the run's by up to {largest:.3g}")

    def _compare_logits(self, model: nn.Module, weights: Mapping[str, Tensor]) -> list[Finding]:
        """These show a wrong config or merge."""
        evidence, cell = self._evidence, self._cell
        if cell.dtype is _BF16 and cell.model.traits.moe_layers:
            evidence.not_witnessed(
                "the merged model that it saves", "near ties between experts flip in 16 bits"
            )
            return []
        batch, sink = Batch(rows=evidence.batch.rows[:_NUM_ROWS]), Sink({Kind.LOGITS})
        model.to(evidence.job.device).eval()
        for microbatch in batch.alone(_NUM_ROWS, 2048):
            with torch.no_grad():
                logits = model(input_ids=microbatch.input_ids.to(evidence.job.device)).logits
            sink.logits(logits, microbatch.tokens)
        evidence.release_comparison()
        comparison = evidence.compare(cell, self._source, batch)
        comparison.set_weights(weights)
        comparer = Comparer(cell, comparison.run(), None)
        pieces = Recording.of(sink).pieces(Kind.LOGITS)
        findings = comparer.by_token(cell.model.traits.anatomy.head, (FORWARD, Kind.LOGITS, ""), pieces, 1)
        cause = "the merge is wrong" if self._is_merged else "its weights are right, so its config is not"
        return [replace(one, what=f"it gives other logits ({one.what}); {cause}") for one in findings]


def _weights_of(model: nn.Module, source: Source) -> dict[str, Tensor]:
    pieces = (source.piece(name, held.detach()) for name, held in plain_parameters(model, source.canonical))
    return {piece.name: piece.tensor.float() for piece in pieces if piece.name in source.shapes}


def _is_cast(values: Tensor, exact: Tensor) -> bool:
    return any(
        values.equal(exact.to(dtype).float()) for dtype in (torch.float32, torch.bfloat16, torch.float16)
    )
