description: Megatron-LM's trainer on a Mixtral
extends: stack_megatron_lm
script: >
  bash train.sh {ranks} --bf16={bf16} --rotary-base 1000000 --num-experts 4 --moe-router-topk 2
  --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 0 --moe-grouped-gemm
  --expert-model-parallel-size {ep} --use-distributed-optimizer={zero}
folder: stacks/megatron_lm
