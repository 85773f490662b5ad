#!/bin/bash
# The flags that all cells share. They give the sizes of the shipped miniatures.
NUM_RANKS=$1
shift
torchrun --nproc_per_node "$NUM_RANKS" pretrain.py \
  --num-layers 4 --hidden-size 64 --ffn-hidden-size 96 --num-attention-heads 8 \
  --group-query-attention --num-query-groups 4 --init-method-std 0.1 \
  --swiglu --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights \
  --position-embedding-type rope --max-position-embeddings 64 --seq-length 64 \
  --attention-dropout 0 --hidden-dropout 0 \
  --tokenizer-type NullTokenizer --vocab-size 257 --num-workers 0 --eod-mask-loss \
  --micro-batch-size 2 --global-batch-size 8 --calculate-per-token-loss \
  --train-iters 20 --lr 1e-3 --lr-decay-style cosine --weight-decay 0.1 --clip-grad 1 \
  --eval-iters 0 --eval-interval 100 --log-interval 1 \
  "$@"
