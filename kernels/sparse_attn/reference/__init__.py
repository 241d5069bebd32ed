"""Each call in plain PyTorch. It shares no index arithmetic with the kernels."""
