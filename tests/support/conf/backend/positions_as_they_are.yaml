extends: hf
patches: {after_build: [planted_pictures.positions_as_they_are]}
