description: litgpt's LoRA fine-tuning, compared with the mean over all of a step's labels
script: >-
  litgpt finetune llama --devices {ranks} --data JSON --data.json_path tasks.jsonl --data.num_workers 0
  --data.val_split_fraction 0.1 --data.prompt_style stablelm-zephyr --train.lr_warmup_steps 1
folder: stacks/litgpt
fit: {rows: 2, microbatches: 2} # it also draws the weights, and sets the precision
python_if_present: ../../.engines/stacks/litgpt/bin/python
packages: [litgpt]
known_faults:
  - name: litgpt_microbatch_means
    reason: litgpt fine-tunes on the mean of microbatch means, so a short microbatch's labels weigh too much
    versions: {litgpt: "==0.5.13"}
    checks: [loss, grads, step]
    max_error: 2.0
