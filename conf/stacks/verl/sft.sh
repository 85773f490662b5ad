#!/usr/bin/env bash
# Usage: sft.sh RANKS OUTPUT_FOLDER MODEL DTYPE [SETTING=VALUE ...]
set -euo pipefail
ranks=$1 output=$2 model=$3 dtype=$4
shift 4

# verl reads only Parquet.
python -c 'import sys, pandas; pandas.read_json("chats.jsonl", lines=True).to_parquet(sys.argv[1])' \
  "$output/chats.parquet"

torchrun --standalone --nproc_per_node="$ranks" -m verl.trainer.sft_trainer \
  data.train_files="$output/chats.parquet" data.train_batch_size=8 data.max_token_len_per_gpu=200 \
  data.num_workers=0 model.path="$model" engine=fsdp +engine.mixed_precision.param_dtype="$dtype" optim.lr=1e-3 \
  trainer.default_local_dir="$output/checkpoints" trainer.logger=console trainer.total_epochs=1 "$@"
