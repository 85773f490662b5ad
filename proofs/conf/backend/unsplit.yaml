description: Every tp rank runs the whole model
_target_: proofs.planted.unwitnessed.Unsplit
