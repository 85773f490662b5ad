description: litgpt's pretraining of a miniature Pythia
script: >-
  python -m litgpt pretrain pythia-14m --devices {ranks} --tokenizer_dir {model} --data joined.Joined
  --train.max_seq_length 64 --train.lr_warmup_steps 1 --logger_name csv
folder: stacks/litgpt
fit: {rows: 2, microbatches: 2} # it also draws the weights, and sets the precision
python_if_present: ../../.engines/stacks/litgpt/bin/python
packages: [litgpt]
env: {TORCHDYNAMO_DISABLE: "1"} # it always compiles, which on a CPU takes minutes
