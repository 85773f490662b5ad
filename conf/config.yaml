# Every setting, with its default. docs/settings.md explains them.
defaults:
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

# `+sweep=NAME` sets `sweep.name`. The other keys replace those of the sweep's file.
sweep: {}
# `model=`, `dtype=`, `layout=`, `backend=` and `input=` land here: Hydra would take them for config groups.
axis: {}

checks: null
miniature: false
depth: null
against: null
pip: null
without: null
known_faults: true
checkpoint: null
device: auto
out: null
seed: 0
jobs: null
timeout: null
steps: 3
lr: null
new_tokens: 128
temperature: 0.7
top_p: 1.0
top_k: null
updates: 3
batch_size: null
length: null
microbatches: null
column: null
reload_layout: null
limits: {}
tolerances: {}

dry_run: false
resume: false
watch: false
fail_fast: false
require_all: false
baseline: null
dump: false
trust_remote_code: false
trust_pickles: false

shards: 1
shard: null
min_ranks: 1
max_ranks: null
max_cpu_ranks: 16
ranks_per_gpu: null
cache_gib: 50

hydra:
  output_subdir: null
  job:
    name: matrix
    chdir: false
