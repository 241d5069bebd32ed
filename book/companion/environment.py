"""Where a chapter runs, and what suits that machine."""

import os
import sys
import warnings

import torch

ON_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = "cuda" if ON_GPU else "cpu"

# Newer releases of Triton warn unless they are told whether to fuse a product with a sum.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
# PyTorch says this once if a backward pass starts with a matrix product, and then carries on.
warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context")

if not ON_GPU:
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(
            "import companion before Triton: restart the kernel and run from the top"
        )
    os.environ["TRITON_INTERPRET"] = "1"
    # The interpreter computes with numpy, which warns of the overflows that a GPU takes quietly.
    warnings.filterwarnings("ignore", module="triton.runtime.interpreter")

import triton  # noqa: E402

from sparse_attn.runtime.device import describe  # noqa: E402
from sparse_attn.tiled.hopper.support import has_pipeline  # noqa: E402


def _gibibytes() -> float:
    """The GPU memory that this process may use."""
    total = torch.cuda.get_device_properties().total_memory
    return total * torch.cuda.get_per_process_memory_fraction() / 2**30


_FACTS = describe(torch.empty(0, device=DEVICE).device)
HOPPER = has_pipeline(_FACTS)  # the Gluon kernels can run
HALF = _FACTS.half_dtype  # bf16, or fp16 on a T4
CRAMPED = _FACTS.is_cramped  # 64 KiB of shared memory, and room for small tiles only
ROOMY = ON_GPU and _gibibytes() >= 32  # the largest examples fit; all others fit in 16 GB


def banner() -> None:
    """Print what produced this chapter's outputs, and how it differs from the text's H100."""
    where = torch.cuda.get_device_name() if ON_GPU else "a CPU, at small sizes in the interpreter"
    print(f"Run on {where}, with torch {torch.__version__} and Triton {triton.__version__}.")
    if ON_GPU and not HOPPER:
        print(
            "The Hopper pipeline needs an sm_90 GPU and Triton 3.6 to 3.9, so the portable kernels "
            "run here. The text describes an H100's timings, and yours will differ."
        )
    if _FACTS.capability == 75:
        print("Triton's maintainers do not support this GPU, so a release of Triton may fail here.")
    if torch.float16 == HALF:
        print("This GPU has no bf16 arithmetic. Where the text says bf16, the cells use fp16.")
    if ON_GPU and not ROOMY:
        print(f"With {_gibibytes():.0f} GiB of memory, the largest examples are cut down.")
