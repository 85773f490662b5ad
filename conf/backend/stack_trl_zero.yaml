description: TRL's `trl sft` under DeepSpeed, by its own accelerate configs
script: trl sft --config sft.yaml --accelerate_config zero{zero} --num_processes {ranks}
folder: stacks/trl
packages: [trl, peft]
preload: [trl.trainer.sft_trainer]
