"""Launch settings for the portable dense kernels."""

from sparse_attn.runtime.device import Device
from sparse_attn.runtime.settings import Settings, size_class
from sparse_attn.tiled.settings import CRAMPED, FP32, AllSettings

# By the largest head size that each serves.
HOPPER = {  # chosen by timing: three of these spill, and still beat the settings that do not
    64: AllSettings(Settings(128, 64, 8, 3), Settings(128, 64, 4, 3), Settings(64, 64, 4, 3)),
    128: AllSettings(Settings(128, 128, 8, 3), Settings(128, 64, 8, 3), Settings(128, 64, 8, 3)),
    256: AllSettings(Settings(128, 64, 8, 2), Settings(64, 32, 4, 2), Settings(64, 16, 4, 2)),
}
LARGE_MEMORY = {  # 227 KiB for a program: B200
    64: AllSettings(Settings(128, 64, 8, 3), Settings(64, 64, 4, 3), Settings(64, 64, 4, 3)),
    128: AllSettings(Settings(128, 64, 8, 3), Settings(128, 64, 8, 3), Settings(128, 32, 8, 4)),
    256: HOPPER[256],
}
SMALL_MEMORY = {  # 99 KiB or more: A100, RTX 30 to 50 series, L4
    64: AllSettings(Settings(128, 64, 8, 3), Settings(64, 64, 4, 2), Settings(64, 32, 4, 2)),
    128: AllSettings(Settings(128, 64, 8, 2), Settings(64, 32, 4, 2), Settings(64, 16, 4, 2)),
    256: AllSettings(Settings(64, 32, 4, 2), Settings(32, 32, 4, 1), Settings(32, 32, 4, 1)),
}
COMPACT = {  # for short sequences, and where a bias or dropout needs the room
    64: AllSettings(Settings(64, 64, 4, 2), Settings(64, 64, 4, 2), Settings(64, 32, 4, 2)),
    128: AllSettings(Settings(64, 64, 4, 2), Settings(64, 32, 4, 2), Settings(64, 32, 4, 2)),
    256: AllSettings(Settings(64, 32, 4, 2), Settings(32, 32, 4, 1), Settings(32, 32, 4, 1)),
}
# The interpreter pays for each step and not for its size.
INTERPRETED = AllSettings(*3 * [Settings(128, 64, 4, 1)])


def dense_configs(device: Device, head_size: int, itemsize: int, is_light: bool) -> AllSettings:
    """`is_light`: there is no bias or dropout, and sequences can be longer than a small tile."""
    if device.is_interpreter:
        return INTERPRETED
    if device.is_cramped:
        table = CRAMPED
    elif itemsize == 4:
        table = FP32
    elif not is_light:
        table = COMPACT
    elif device.is_hopper:
        table = HOPPER
    else:
        table = LARGE_MEMORY if device.has_large_memory else SMALL_MEMORY
    return table[size_class(head_size)]
