# What a backend file with `script` starts from, as another starts from the backend that it extends.
target: runners.backends.script.rank
spec: runners.backends.script.spec.ScriptSpec
preload:
  - runners.backends.script.rank
  - runners.backends.script.steps.deepspeed_steps
  - deepspeed.runtime.zero.muon.muon_optimizer
  - peft
# Experiment trackers are off, so that a test leaves no run among the team's real ones.
env:
  WANDB_MODE: disabled
  COMET_MODE: disabled
  COMET_START_ONLINE: "0"
  CLEARML_OFFLINE_MODE: "1"
  NEPTUNE_MODE: offline
  SWANLAB_MODE: disabled
  MLFLOW_TRACKING_URI: sqlite:///matrix-mlflow.db
  TRACKIO_DIR: matrix-trackio
  AXOLOTL_DO_NOT_TRACK: "1"
  DO_NOT_TRACK: "1"
  RAY_USAGE_STATS_ENABLED: "0"
  HF_HUB_DISABLE_TELEMETRY: "1"
  HF_DATASETS_DISABLE_PROGRESS_BARS: "1"
