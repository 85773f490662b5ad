description: megatron-core's GPTModel with the local layer spec, under its own schedule
_target_: runners.backends.megatron.engine.MegatronEngine
spec: runners.backends.megatron.spec.MegatronSpec
packages: [megatron-core]
preload: [runners.backends.megatron.engine]
accumulate_in_fp32: true
# docs/engine-faults.md describes each, with the script that confirms it.
known_faults:
  - &swapped
    name: swapped_sends
    reason: >-
      With batched sends, Megatron's interleaved training at pp2 swaps activations and gradients
      (only these options batch them, and Megatron-LM refuses that)
    versions: {megatron-core: ">=0.15.0,<=0.16.1"}
    layout: [pp2, vp]
    options: {batch_p2p_comm: true}
    checks: [loss, grads, step]
    max_error: .inf # what is swapped in has no relation to the truth
    covers_nan: true # and may overflow
    workaround: {after_build: [runners.backends.megatron.internals.send_activations_first]}
  # `reload` also uses the next steps of the run that saved. If all overflow, there is no state to load.
  - &swapped_reload
    <<: *swapped
    strict: false
    crashes: true
    checks: [reload]
  - <<: *swapped
    options: &not_overlapped {batch_p2p_comm: null, overlap_p2p_comm: false}
  - <<: *swapped_reload
    options: *not_overlapped
  - &freed_send
    name: freed_send
    reason: With deallocate_pipeline_outputs, Megatron frees an activation while its overlapped send still reads it
    versions: {megatron-core: "==0.16.1"}
    layout: [vp]
    options: {deallocate_pipeline_outputs: true, overlap_p2p_comm: true}
    strict: false # it is a race
    crashes: true # `replicas` and `reload` have no verdict on NaN
    checks: [layers, logits, loss, grads, replicas, step, reload]
    max_error: .inf # freed memory may hold anything
    covers_nan: true
    workaround: {after_build: [runners.backends.megatron.internals.keep_outputs_until_sent]}
  - <<: *freed_send
    options: {deallocate_pipeline_outputs: true, overlap_p2p_comm: null, batch_p2p_comm: null}
  - name: window_mask
    reason: Megatron's sliding window discards the attention mask
    versions: {megatron-core: ">=0.15.0,<=0.16.1"}
    traits: [window, masked]
    checks: [layers, logits, loss, grads, step, reload]
    max_error: 10
    workaround: {after_build: [runners.backends.megatron.workarounds.keep_mask_under_window]}
  - &shared_step
    name: shared_adam_step
    reason: >-
      Megatron's distributed optimizer restores one step counter that all parameters of torch's Adam then share
      (seen only past matrix's patch, without which that load raises)
    versions: {megatron-core: ">=0.15.0,<=0.21.0"}
    without: [transformer-engine, apex] # with either, it uses their Adam
    layout: [zero1]
    checks: [reload]
    max_error: 1.5
    workaround: {after_build: [runners.backends.megatron.internals.unshare_adam_steps]}
  - <<: *shared_step
    layout: ["!zero"]
    options: {use_distributed_optimizer: true}
  - &shifted_state
    name: shifted_state
    reason: Megatron's distributed optimizer saves its state from shifted offsets after a bucket that needs padding
    versions: {megatron-core: "==0.16.1"}
    layout: [zero1]
    options: {overlap_grad_reduce: true}
    strict: false # it depends on where the buckets end
    checks: [reload]
    max_error: .inf # weights that differ have no ratio
    workaround: {after_build: [runners.backends.megatron.workarounds.save_state_with_bucket_padding]}
  - <<: *shifted_state
    layout: [zero1, pp]
    options: {}
    traits: [tied] # the embedding then has a bucket of its own
  - name: stale_gate
    reason: >-
      With its shared expert overlapped, Megatron reads that expert's gate before the gather has updated it
      (seen only past matrix's patch, without which the router needs Transformer Engine)
    versions: {megatron-core: "==0.16.1"}
    traits: [shared_gate]
    options: {overlap_param_gather: true, moe_shared_expert_overlap: true}
    strict: false # the gate may lie in a bucket that was gathered for another weight
    crashes: true # alone in its bucket, its gather is never awaited, and the next one asserts
    checks: [step, reload]
    max_error: 3
    workaround: {after_build: [runners.backends.megatron.workarounds.gather_shared_expert_gate]}
  - &rotary_key
    name: rotary_key
    reason: >-
      Megatron's latent attention does not sum the gradient of its shared rotary key over tp
      (seen only on matrix's own layer spec, not on Transformer Engine's)
    versions: {megatron-core: ">=0.16.1,<=0.21.0"}
    layout: [tp]
    traits: [latent]
    checks: [grads, step]
    max_error: 3
    workaround: {after_build: [runners.backends.megatron.workarounds.sum_rotary_key_gradient]}
  - <<: *rotary_key
    layout: ["!tp"]
    reload_layout: [tp]
    checks: [reload]
  - &delta_net_norm
    name: delta_net_norm
    reason: >-
      Megatron's gated delta net does not sum the gradient of its output norm over tp without sp
      (seen only on matrix's own layer spec and norm, not on Transformer Engine's)
    versions: {megatron-core: "==0.16.1"}
    layout: [tp, "!sp"]
    traits: [delta_net]
    checks: [grads, step, replicas, reload]
    max_error: .inf # replicas that differ have no ratio
    workaround: {after_build: [runners.backends.megatron.workarounds.sum_delta_net_norm_gradient]}
  - <<: *delta_net_norm
    layout: ["!tp"]
    reload_layout: [tp, "!sp"]
    checks: [reload]
  - &whole_experts
    name: whole_experts
    reason: >-
      Without ep, Megatron does not sum the gradients of experts that tp leaves whole over the tp ranks
      (seen only on matrix's own layer spec, past its patch to the experts' biases)
    versions: {megatron-core: "==0.16.1"}
    layout: [tp, "!ep"]
    traits: [expert_biases]
    checks: [grads, step, replicas, reload]
    max_error: .inf
    workaround: {after_build: [runners.backends.megatron.workarounds.reduce_whole_experts_once]}
  - <<: *whole_experts
    name: expert_biases
    reason: >-
      Megatron takes the second biases of different experts on its tp ranks for copies, and adds their gradients
      (seen only on matrix's own layer spec, past its patch to the experts' biases)
    versions: {megatron-core: ">=0.16.1,<=0.21.0"}
    layout: [sp, ep]
    checks: [grads, step]
    max_error: 100 # an expert with few tokens gets the gradient of one with many
  - name: sinks_norm
    reason: Megatron's gradient norm counts the attention sinks of the first tp rank alone
    versions: {megatron-core: "==0.16.1"}
    layout: [tp]
    traits: [sinks]
    checks: [step]
    max_error: 0.1
    workaround: {after_build: [runners.backends.megatron.workarounds.count_all_sinks]}
  - name: row_balancing
    reason: >-
      Megatron's seq_aux_loss takes every row to have the mean length, and under a per-token loss it is divided
      by the rows of a microbatch
    versions: {megatron-core: "==0.16.1"}
    traits: [row_balancing]
    strict: false # it needs padding or that loss, and a small coefficient is lost in 16 bits
    checks: [grads, step, reload]
    max_error: 3
    workaround: {after_build: [runners.backends.megatron.model.router_workarounds.weigh_row_balancing]}
  - name: global_balancing
    reason: >-
      Megatron's global_aux_loss is divided by the ranks that share it, and takes all microbatches to have the
      tokens of the latest
    versions: {megatron-core: "==0.16.1"}
    traits: [global_balancing]
    strict: false # it needs several ranks or padding
    checks: [grads, step, reload]
    max_error: 3
    workaround: {after_build: [runners.backends.megatron.model.router_workarounds.weigh_global_balancing]}
  - name: z_loss_tp
    reason: Megatron's router z-loss is a mean of the tp ranks' means, and under a per-token loss it is divided by tp
    versions: {megatron-core: "==0.16.1"}
    layout: [tp]
    traits: [router_z_loss]
    strict: false # it needs padding or that loss
    checks: [grads, step, reload]
    max_error: 3
    workaround: {after_build: [runners.backends.megatron.model.router_workarounds.weigh_z_loss]}
  - name: rounded_loads
    reason: Megatron's Float16Module casts a router's counts of tokens, so its bias is updated from rounded loads
    versions: {megatron-core: "==0.16.1"}
    dtypes: [bf16, fp16]
    traits: [router_bias]
    strict: false # small counts are exact, and so may the rate be, which is rounded with them
    checks: [step]
    max_error: .inf # a bias that differs has no ratio
    workaround: {after_build: [runners.backends.megatron.model.router_workarounds.count_loads_in_fp32]}
  - name: head_padding
    reason: Megatron gives its prediction head no padding mask, so the head's routers count the padding
    versions: {megatron-core: "==0.16.1"}
    traits: [prediction, counts_tokens]
    strict: false # it needs padding
    checks: [grads, step, reload]
    max_error: .inf # a bias that differs has no ratio
    workaround: {after_build: [runners.backends.megatron.model.router_workarounds.mask_padding_in_head]}
  - &blockwise
    name: blockwise_muon
    reason: >-
      Under tp, Megatron's Muon orthogonalises each shard alone, which is another optimizer than on one rank
      (muon_tp_mode: duplicated is the same one)
    versions: {megatron-core: ">=0.16.1,<=0.19.2"}
    layout: [tp]
    traits: [muon]
    options: {muon_tp_mode: null}
    checks: [step]
    max_error: 3
    workaround: {options: {muon_tp_mode: duplicated}}
  - <<: *blockwise
    options: &named_blockwise {muon_tp_mode: blockwise}
  # A step after the load is another optimizer's if just one of the two layouts has tp.
  - &blockwise_saved
    <<: *blockwise
    strict: false
    checks: [reload]
  - <<: *blockwise_saved
    options: *named_blockwise
  - &blockwise_loaded
    <<: *blockwise_saved
    layout: ["!tp"]
    reload_layout: [tp]
  - <<: *blockwise_loaded
    options: *named_blockwise
  - &head_embedding
    name: head_embedding
    reason: Under pp, Megatron steps the prediction head's copy of the embedding with Muon, and the first with Adam
    versions: {megatron-core: "==0.16.1"}
    layout: [pp]
    traits: [muon, prediction]
    crashes: true # the copies' optimizer states may not fit one checkpoint
    checks: [step, replicas, reload]
    max_error: .inf # replicas that differ have no ratio
    workaround: {after_build: [runners.backends.megatron.workarounds.keep_embedding_from_muon]}
  - <<: *head_embedding
    layout: ["!pp"]
    reload_layout: [pp]
    checks: [reload]
