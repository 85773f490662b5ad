description: TRL's `trl sft`, with packing
script: trl sft --config sft.yaml --packing --bf16 {bf16} --nproc_per_node {ranks}
folder: stacks/trl
packages: [trl, peft]
preload: [trl.trainer.sft_trainer]
