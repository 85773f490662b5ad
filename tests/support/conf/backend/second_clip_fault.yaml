extends: deepspeed
patches: {after_build: [second_faults.overclip_without_zero]}
accept_faults: [pipeline_clip]
