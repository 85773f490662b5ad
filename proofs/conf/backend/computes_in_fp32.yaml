description: A 16-bit cell computed in fp32
_target_: proofs.planted.unwitnessed.InFp32
