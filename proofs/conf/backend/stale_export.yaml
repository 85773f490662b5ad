description: The export keeps the weights from before the step
extends: hf
export: proofs.planted.hf.export_once
