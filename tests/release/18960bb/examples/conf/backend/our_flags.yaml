description: Megatron-LM's flags, from a launch script; run it with layout=tp2_sp dtype=bf16
extends: megatron
options_file: megatron_flags.sh
