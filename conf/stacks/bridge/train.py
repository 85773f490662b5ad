"""Trains a Qwen2 by one of Megatron Bridge's recipes: from scratch on mock data, or on packed answers."""

import argparse

from huggingface_hub import snapshot_download
from megatron.bridge.data.builders import GPTSFTDatasetConfig, PromptCompletionSFTPreprocessingConfig
from megatron.bridge.recipes.qwen.h100 import qwen2
from megatron.bridge.training.finetune import finetune
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain


def pretraining():
    recipe = qwen2.qwen2_500m_pretrain_1gpu_h100_bf16_config()
    recipe.tokenizer.vocab_size = recipe.model.vocab_size
    return recipe


def finetuning():
    recipe = qwen2.qwen2_500m_sft_1gpu_h100_bf16_config()
    recipe.checkpoint.pretrained_checkpoint = snapshot_download("Qwen/Qwen2-0.5B")
    recipe.dataset = GPTSFTDatasetConfig(
        seq_length=recipe.model.seq_length,
        dataset_root="answers",
        preprocessing=PromptCompletionSFTPreprocessingConfig(
            prompt_column="input", completion_column="output"
        ),
        enable_offline_packing=True,
        offline_packing_specs=recipe.dataset.offline_packing_specs,
        dataset_kwargs={"pad_to_max_length": True},
        do_validation=False,
        do_test=False,
    )
    return recipe


def main(args):
    recipe = finetuning() if args.task == "finetune" else pretraining()
    recipe.model.tensor_model_parallel_size = args.tp
    recipe.model.vocab_size += -recipe.model.vocab_size % args.tp
    recipe.model.pipeline_model_parallel_size = args.pp
    recipe.model.sequence_parallel = args.sp == "true"
    recipe.ddp.use_distributed_optimizer = recipe.optimizer.use_distributed_optimizer = args.zero == 1
    recipe.ddp.overlap_param_gather = recipe.optimizer.overlap_param_gather = False
    # The mean over all labels of a step, in place of the mean of the microbatches' means.
    recipe.model.calculate_per_token_loss = True
    recipe.ddp.average_in_collective = False
    recipe.train.train_iters = recipe.scheduler.lr_decay_iters = 20
    recipe.scheduler.lr_warmup_iters = recipe.validation.eval_iters = 0
    (finetune if args.task == "finetune" else pretrain)(recipe, forward_step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("task", choices=["pretrain", "finetune"])
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--sp", default="false", choices=["true", "false"])
    parser.add_argument("--zero", type=int, default=0, choices=[0, 1], help="1 is the distributed optimizer")
    main(parser.parse_args())
