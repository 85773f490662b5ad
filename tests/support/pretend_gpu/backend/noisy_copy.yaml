extends: noisy
