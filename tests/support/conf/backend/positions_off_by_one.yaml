extends: hf
patches: {after_build: [planted_pictures.positions_off_by_one]}
