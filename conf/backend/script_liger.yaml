description: An example training script, with transformers' Trainer and Liger's kernels
script: >
  scripts/train_trainer.py --model {model} --zero {zero} --use_liger_kernel true
  --output_dir {scratch} --bf16 {bf16} --fp16 {fp16} --learning_rate 1e-3
  --per_device_train_batch_size 1 --gradient_accumulation_steps 2 --weight_decay 0.1 --warmup_steps 1
packages: [liger-kernel]
must_call:
  - liger_kernel.ops.rms_norm.LigerRMSNormFunction
  - liger_kernel.ops.fused_linear_cross_entropy.LigerFusedLinearCrossEntropyFunction
