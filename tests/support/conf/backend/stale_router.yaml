extends: hf
patches: {after_build: [planted.route_by_first_weights]}
