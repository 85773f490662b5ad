# The largest error that passes, in multiples of the floor. docs/verdicts.md gives the method.
calibrated_on: cpu
half: # bf16 and fp16
  rms: 3
  position: 8
  parameter: 5
  scale: 5
  norm: 3
  regret: 3
fp8: # its floors are high and steady. At the limits of bf16, gradients of zero would pass
  rms: 2
  position: 4
  parameter: 2.5
  scale: 5
  norm: 3
  regret: 3
fp32:
  rms: 16
  position: 16
  parameter: 16
  scale: 16
  norm: 16
  regret: 16
