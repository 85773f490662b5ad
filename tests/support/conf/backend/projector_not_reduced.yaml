extends: hf
patches: {after_build: [planted_pictures.projector_not_reduced]}
