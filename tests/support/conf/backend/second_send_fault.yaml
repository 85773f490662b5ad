extends: megatron
patches: {before_build: [second_faults.shrink_batched_gradients]}
options: {batch_p2p_comm: true}
accept_faults: [swapped_sends]
