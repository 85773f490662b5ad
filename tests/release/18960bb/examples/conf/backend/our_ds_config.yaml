description: A ds_config.json as the Trainer takes it; run it with layout=dp2_zero2
extends: deepspeed
options_file: ds_config.json
