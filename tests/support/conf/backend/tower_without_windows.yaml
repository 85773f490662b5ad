extends: hf
patches: {after_build: [planted_pictures.tower_without_windows]}
