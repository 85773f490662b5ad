description: torchtitan's debug Llama on packed documents, with its chunked loss, under FSDP2 and tp
script: >-
  torchrun --nproc_per_node {ranks} -m torchtitan.train --module llama3 --config llama3_debugmodel
  --hf_assets_path tokenizer --dataloader.dataset_path texts --training.seq_len 96 --training.local_batch_size 2
  --training.mixed_precision_param {torch_dtype} --parallelism.tensor_parallel_degree {tp}
folder: stacks/torchtitan
python_if_present: ../../.engines/stacks/torchtitan/bin/python
packages: [torchtitan]
preload: [datasets]
