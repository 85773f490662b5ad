description: litgpt's pretraining of a miniature Pythia, on text files
script: >-
  litgpt pretrain pythia-14m --devices {ranks} --tokenizer_dir {model} --data TextFiles --data.train_data_path texts
  --data.num_workers 0 --train.max_seq_length 64 --train.lr_warmup_steps 1 --logger_name csv
folder: stacks/litgpt
fit: {rows: 2, microbatches: 2} # it also draws the weights, and sets the precision
python_if_present: ../../.engines/stacks/litgpt/bin/python
packages: [litgpt]
env: {TORCHDYNAMO_DISABLE: "1"} # it always compiles, which on a CPU takes minutes
