"""Repeating a call's launches with new addresses, which spares the host its checks and its plan.

Two calls whose arguments differ only in their tensors' addresses pass the same checks and make the
same launches.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd import forward_ad

from sparse_attn.runtime import checks
from sparse_attn.runtime.backends import chosen
from sparse_attn.runtime.device import INTERPRETED, release
from sparse_attn.runtime.launch import Launch, map_leaves, plain_int

# A replay calls Triton's launcher, whose arguments may change between releases.
IS_SUPPORTED = not INTERPRETED and not torch.version.hip and release(triton.__version__) == (3, 6)
ALIGNMENT = 256  # bytes, of each buffer in the scratch memory
NUMBERS = int, bool, float
Binder = Callable[[list[int]], Any]


def is_watched() -> bool:
    """Whether anything needs to see the call as a PyTorch operator, or its launches."""
    hook = triton.knobs.runtime.launch_enter_hook
    return (
        chosen.name == "torch"
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or bool(getattr(hook, "calls", hook))  # a chain of functions, one function, or None
        or torch._C._get_deterministic_algorithms()  # which fills new memory, scratch too
        or triton.knobs.getenv(checks.SWITCH, "") not in checks.OFF  # os.environ is slower
    )


def sort_arguments(arguments: Sequence[Any]) -> tuple[Hashable, list[Tensor]]:
    """A key for all but the tensors, and the tensors. The key is None if there can be no replay."""
    if torch.compiler.is_compiling() or not IS_SUPPORTED or is_watched():
        return None, []
    tensors, key = [], [*map(type, arguments)]
    for x in arguments:
        if x is None:
            continue
        if (kind := type(x)) is Tensor:
            tensors.append(x)
        elif kind in NUMBERS or (kind is tuple and all(type(each) is int for each in x)):
            key.append(x)
        else:
            return None, []
    if len(tensors) < 2 or not tensors[0].is_cuda:
        return None, []
    state = torch._C._cuda_getDevice(), torch.is_grad_enabled()
    return (tensors[0].shape, tensors[1].shape, state, *key), tensors


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """What tells whether other tensors have these ones' shapes, strides, dtypes and devices.

    It is torch.compile's own test, which takes a tenth of the time that Python would.
    """
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def leaves(x: Any) -> list[Tensor]:
    if isinstance(x, tuple):
        return [leaf for each in x for leaf in leaves(each)]
    return [x] if isinstance(x, Tensor) else []


def binder(arguments: tuple[Any, ...], places: dict[int, int]) -> Binder:
    """What rebuilds the arguments with an address from a list in place of each tensor.

    It is compiled to one expression, such as `((a[0], c[0]), c[1])`, with no call for each tensor.
    """
    constants: list[Any] = []

    def spell(x: Any) -> str:
        if isinstance(x, Tensor):
            return f"a[{places[x.data_ptr()]}]"
        if leaves(x):
            return f"({', '.join(map(spell, x))},)"
        constants.append(x)
        return f"c[{len(constants) - 1}]"

    return eval(f"lambda a: {spell(arguments)}", {"c": constants})


class Recording:
    """Launches whose tensors each start at one of the `given` addresses, or are scratch.

    The given addresses must differ, and the plan must have done nothing to scratch but allocate it.
    No tensor is kept alive.
    """

    def __init__(self, launches: Sequence[Launch], given: Sequence[int], device: torch.device):
        places = {address: place for place, address in enumerate(given)}
        self.device, self.offsets, self.scratch_bytes = device.index, [], 0
        for x in leaves(tuple(launch.args for launch in launches)):
            if x.data_ptr() not in places:
                places[x.data_ptr()] = len(places)
                self.offsets.append(self.scratch_bytes)
                self.scratch_bytes += ALIGNMENT * triton.cdiv(
                    x.untyped_storage().nbytes(), ALIGNMENT
                )
        self.steps = [_prepare(launch, places) for launch in launches]

    def run(self, addresses: list[int]) -> None:
        """On the current stream. The device must be the current one. The list is used up."""
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        size = max(self.scratch_bytes, 1)  # cudaMallocAsync cannot free an empty allocation
        scratch = torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        try:
            addresses += map(scratch.__add__, self.offsets)
            for launch, programs, fixed, bind in self.steps:
                launch(programs, 1, 1, stream, *fixed, *bind(addresses))
        finally:
            torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)


def _prepare(launch: Launch, places: dict[int, int]) -> tuple[Any, int, tuple[Any, ...], Binder]:
    """The launcher's C function, with no hooks and none of Triton's own scratch memory."""
    kernel = launch.compile()
    launcher = kernel.run
    fixed = kernel.function, False, launcher.launch_pdl, None, None, kernel.packed_metadata
    return (
        launcher.launch,
        launch.programs,
        (*fixed, None, None, None),
        binder(map_leaves(plain_int, launch.args), places),
    )
