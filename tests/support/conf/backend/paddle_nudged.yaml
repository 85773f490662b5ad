extends: paddle
patches: {after_build: [planted_paddle.nudge_mlp]}
