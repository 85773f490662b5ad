extends: paddle
patches: {after_build: [planted_paddle.require_loopback]}
accept_faults: [pipeline_rope]
