# Qwen2-7B. Run it with layout=tp2_sp dtype=bf16.
TP=2

MODEL_ARGS=(
    --num-layers 28 --hidden-size 3584 --ffn-hidden-size 18944
    --num-attention-heads 28 --group-query-attention --num-query-groups 4
    --normalization RMSNorm --norm-epsilon 1e-6
    --position-embedding-type rope --rotary-base 1000000
    --swiglu --disable-bias-linear --add-qkv-bias
    --untie-embeddings-and-output-weights
)

TRAINING_ARGS=(
    --tensor-model-parallel-size $TP --sequence-parallel --bf16
    --transformer-impl transformer_engine
    --recompute-activations
    --micro-batch-size 1 --global-batch-size 512 --seq-length 4096
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --lr-warmup-iters 2000 --train-iters 100000
    --weight-decay 0.1 --clip-grad 1.0
)

torchrun --nproc_per_node 8 pretrain_gpt.py "${MODEL_ARGS[@]}" "${TRAINING_ARGS[@]}" \
    --data-path "$DATA" --save "$CHECKPOINTS" --log-interval 10
