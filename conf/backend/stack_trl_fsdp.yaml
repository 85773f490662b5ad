description: TRL's `trl sft` under FSDP2, by its own accelerate config
script: trl sft --config sft.yaml --accelerate_config fsdp2 --num_processes {ranks}
folder: stacks/trl
packages: [trl, peft]
preload: [trl.trainer.sft_trainer]
