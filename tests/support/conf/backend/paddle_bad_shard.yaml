extends: paddle
patches: {after_build: [planted_paddle.nudge_shard_on_rank_one]}
