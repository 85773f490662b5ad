extends: hf
patches: {after_build: [planted_pictures.nothing_left_out_of_ddp]}
