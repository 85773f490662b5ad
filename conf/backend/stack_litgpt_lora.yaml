description: litgpt's LoRA fine-tuning, which on several ranks is under FSDP2
script: >-
  litgpt finetune llama --devices {ranks} --data JSON --data.json_path tasks.jsonl --data.num_workers 0
  --data.val_split_fraction 0.1 --data.prompt_style stablelm-zephyr --train.lr_warmup_steps 1
folder: stacks/litgpt
fit: {rows: 2, microbatches: 2} # it also draws the weights, and sets the precision
python_if_present: ../../.engines/stacks/litgpt/bin/python
packages: [litgpt]
loss_mean: microbatches # stack_litgpt_token_mean shows what that costs
known_faults:
  - name: litgpt_recomputed_dropout
    reason: On several devices, litgpt recomputes each block with other LoRA dropout masks than it first drew
    versions: {litgpt: "==0.5.13"}
    layout: [dp]
    checks: [grads]
    max_error: .inf
    workaround: {before_build: [runners.backends.script.stacks.litgpt_workarounds.preserve_random_state]}
