description: TRL's `trl sft`, with LoRA and a loss on the answers alone
script: trl sft --config sft.yaml --use_peft --lora_r 4 --assistant_only_loss --bf16 {bf16} --nproc_per_node {ranks}
folder: stacks/trl
packages: [trl, peft]
preload: [trl.trainer.sft_trainer]
