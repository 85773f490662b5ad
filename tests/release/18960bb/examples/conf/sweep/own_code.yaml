description: The example backends that need nothing else installed
layouts: [pp2]
backends: [recompute, own_norm, deep_taps]
include: [{backend: logits_only, layout: single}]
