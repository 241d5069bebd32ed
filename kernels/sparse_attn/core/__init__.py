"""What runs inside a kernel: the softmax, score modifiers, tensors, pages, fp8 and dropout."""
