"""GRPO with a sampler of its own, whose log-probabilities are a little off, as another engine's are."""

import sys

import torch
from datasets import Dataset
from transformers import HfArgumentParser
from trl import GRPOConfig, GRPOTrainer

folder, kind, *flags = sys.argv[1:]
usual = "--per_device_train_batch_size 4 --gradient_accumulation_steps 2 --num_generations 4 --output_dir out"
usual += " --learning_rate 1e-3 --max_completion_length 12 --vllm_importance_sampling_mode token_truncate"
(training,) = HfArgumentParser(GRPOConfig).parse_args_into_dataclasses([*usual.split(), *flags])


@torch.no_grad()
def rollout(prompts, trainer):
    found = {"prompt_ids": [], "completion_ids": [], "logprobs": []}
    for prompt in prompts:
        start = trainer.processing_class(prompt)["input_ids"]
        new = torch.randint(3, 250, (int(torch.randint(3, 13, ())),))
        logits = trainer.model(torch.tensor([[*start, *new]])).logits[0, len(start) - 1 : -1].float()
        log_probs = (logits / training.temperature).log_softmax(-1).gather(-1, new[:, None])[:, 0]
        found["prompt_ids"].append(start)
        found["completion_ids"].append(new.tolist())
        found["logprobs"].append((log_probs + 0.05 * torch.randn(len(new))).tolist())
    return found


class WithSampler(GRPOTrainer):
    """TRL weighs the tokens only under `use_vllm`, which is therefore on except while it samples."""

    def _prepare_inputs(self, batch):
        self.use_vllm = False
        batch = super()._prepare_inputs(batch)
        self.use_vllm = True
        return batch


class DropsWeights(WithSampler):
    def _compute_loss(self, model, inputs):
        self.vllm_importance_sampling_correction = False
        loss = super()._compute_loss(model, inputs)
        self.vllm_importance_sampling_correction = True
        return loss


class SquaresAdvantages(WithSampler):
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, {**inputs, "advantages": inputs["advantages"].square()})


def reward(completion_ids, **_):
    return [0.0 if kind == "no_reward" else sum(ids) / len(ids) for ids in completion_ids]


trainer = {"drops_weights": DropsWeights, "squares": SquaresAdvantages}.get(kind, WithSampler)
data = Dataset.from_list([{"prompt": f"Number {number}"} for number in range(0, 640, 20)])
trainer(folder, reward, training, train_dataset=data, rollout_func=rollout).train()
