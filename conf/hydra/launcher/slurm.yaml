# hydra/launcher=slurm: one whole GPU node for each job. Change any key with hydra.launcher.KEY=VALUE.
defaults:
  - submitit_slurm

nodes: 1
tasks_per_node: 1 # matrix starts the ranks itself
gpus_per_node: 8
cpus_per_task: 32
mem_gb: 256
timeout_min: 240
