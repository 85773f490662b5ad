# AdamW for `step` and `reload`. A large eps keeps the update proportional to the gradient: with 1e-8,
# Adam keeps only its sign, which hides a wrong clip and turns noise near zero into false alarms.
eps: 1.0e-2
betas: [0.9, 0.95]
weight_decay: 0.1
clip_fraction: 0.25
miniature_lr: 0.1
checkpoint_lr: 1.0e-4
# A longer run shares out the distance that this many steps cover, so that it does not turn chaotic.
full_lr_steps: 3
