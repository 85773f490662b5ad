"""What two common tests say of a fault, on a model with Hugging Face's default initialisation."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from runners.declared.phases import FORWARD
from runners.judge.assemble import whole
from runners.layout import parse_layout
from runners.models.batch import Batch
from runners.models.inputs.long_row import read_long_row, with_long_row
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.privacy.private import POINTER


def save_default_model(config: dict[str, object], folder: Path) -> None:
    logging.disable_progress_bar()  # it would draw one for each fault, above the table
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained(folder)


@torch.no_grad()
def usual_verdicts(model_folder: Path, cell_folder: Path, layout: str) -> tuple[bool, bool]:
    """Whether `allclose(atol=1e-4)` and a last-token cosine of 0.99 pass, from a cell run with dump=true."""
    model = AutoModelForCausalLM.from_pretrained(model_folder, attn_implementation="eager").eval()
    work = Path((cell_folder / "work" / POINTER).read_text().strip())
    batch = Batch.read(cell_folder / "dump" / "batch.json")
    documents = with_long_row(batch, read_long_row(cell_folder / "dump")).documents
    expected = torch.cat([model(torch.tensor([document.ids])).logits[0] for document in documents])
    recording = Recording.open(work / "ranks", FORWARD, parse_layout(layout).num_ranks)
    found = whole(recording.pieces(Kind.LOGITS), expected.shape).values.float()
    last = torch.tensor([len(document.ids) for document in documents]).cumsum(0) - 1
    cosine = torch.cosine_similarity(found[last], expected[last]).min()
    return torch.allclose(found, expected, atol=1e-4), bool(cosine >= 0.99)
