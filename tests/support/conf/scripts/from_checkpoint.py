"""A Trainer that resumes from the folder if that exists, and else leaves a checkpoint there.

`from_checkpoint.py MODEL ZERO FOLDER`
"""

import os
import shutil
import sys

import torch
import torch.distributed as dist
from rows import documents
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

folder, zero, kept = sys.argv[1], int(sys.argv[2]), sys.argv[3]
resumes = os.path.exists(kept)


class KeepsCheckpoint(TrainerCallback):
    def on_save(self, args, state, control, **_):
        dist.barrier()
        if state.is_world_process_zero and not os.path.exists(kept):
            shutil.copytree(f"{args.output_dir}/checkpoint-{state.global_step}", kept)


automatic = ("gradient_clipping", "gradient_accumulation_steps", "train_micro_batch_size_per_gpu")
config = dict.fromkeys(automatic, "auto")
config["zero_optimization"] = {
    "stage": zero,
    "reduce_bucket_size": 10**6,
    "stage3_gather_16bit_weights_on_model_save": True,
}
arguments = TrainingArguments(
    "out",
    learning_rate=2e-3,
    weight_decay=0.1,
    per_device_train_batch_size=4,
    save_steps=2,
    deepspeed=config if zero else None,
)
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
collate = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(folder))
trainer = Trainer(model, arguments, collate, documents(96), callbacks=[KeepsCheckpoint()])
trainer.train(kept if resumes else None)
