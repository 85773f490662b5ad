description: TRL's `trl dpo`
script: trl dpo --config pairs.yaml --bf16 {bf16} --nproc_per_node {ranks}
folder: stacks/trl
packages: [trl, peft]
preload: [trl.trainer.sft_trainer]
