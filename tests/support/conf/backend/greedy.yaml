extends: hf
patches: {after_build: [planted.run_out_of_memory]}
