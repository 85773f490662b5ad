# AdamW for `step` and `reload`, where a backend declares no other. A large eps keeps the update
# proportional to the gradient: with 1e-8, Adam keeps little but its sign, which hides a wrong clip.
eps: 1.0e-2
betas: [0.9, 0.95]
weight_decay: 0.1
clip_fraction: 0.25
miniature_lr: 0.1
checkpoint_lr: 1.0e-4
# A longer run shares out the distance that this many steps cover, so that it does not turn chaotic.
full_lr_steps: 3
# The highest rate for a backend that declares a smaller eps and no rate. Adam then moves every weight by
# the whole rate in each step, and 0.1 would wreck a miniature.
small_eps_lr: 1.0e-3
