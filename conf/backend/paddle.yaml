description: PaddleFormers' Llama, forward only; `make paddle` installs it
_target_: runners.backends.paddle.engine.PaddleEngine
spec: runners.backends.paddle.spec.PaddleSpec
packages: [paddlepaddle, paddleformers]
python_if_present: ../../.venv-paddle/bin/python
preload: [runners.backends.paddle.engine]
# docs/engine-faults.md describes it, with the script that confirms it.
known_faults:
  - &generic_rope
    name: pipeline_rope
    reason: PaddleFormers' pipeline ignores Llama's rope_parameters
    versions: {paddleformers: "==1.2.0"}
    layout: [pp]
    config: {rope_parameters.rope_type: llama3}
    checks: [layers, logits]
    max_error: 10 # of the worst token, which in the long row attends to others altogether
    workaround: {after_build: [runners.backends.paddle.workarounds.use_llama_rope_in_pipeline]}
  - <<: *generic_rope
    config: {rope_parameters.rope_type: linear}
