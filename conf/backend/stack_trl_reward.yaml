description: TRL's `trl reward`
script: trl reward --config pairs.yaml --bf16 {bf16} --nproc_per_node {ranks}
folder: stacks/trl
packages: [trl, peft]
preload: [trl.trainer.sft_trainer]
