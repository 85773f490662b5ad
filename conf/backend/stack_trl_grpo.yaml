description: TRL's `trl grpo`
script: trl grpo --config grpo.yaml --bf16 {bf16} --nproc_per_node {ranks}
folder: stacks/trl
packages: [trl, peft]
preload: [trl.trainer.sft_trainer]
