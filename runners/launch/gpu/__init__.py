"""What a job on a GPU needs: CUDA's state, TF32, and messages between ranks that share one."""
