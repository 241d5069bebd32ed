"""Launch settings for the portable sliding tile kernels."""

import triton

from sparse_attn.runtime.device import Device
from sparse_attn.runtime.settings import Settings, size_class
from sparse_attn.tiled.settings import CRAMPED, FP32, AllSettings

# By the largest head size that each serves.
LARGE_MEMORY = {  # 227 KiB for a program: H100, B200
    64: AllSettings(Settings(128, 128, 8, 3), Settings(128, 64, 8, 3), Settings(128, 64, 8, 3)),
    128: AllSettings(Settings(128, 128, 8, 3), Settings(128, 64, 8, 3), Settings(128, 64, 8, 3)),
    256: AllSettings(Settings(128, 64, 8, 2), Settings(64, 32, 4, 2), Settings(64, 32, 8, 2)),
}
SMALL_MEMORY = {  # 99 KiB or more: A100, RTX 30 to 50 series, L4
    64: AllSettings(Settings(128, 64, 8, 3), Settings(64, 32, 4, 2), Settings(64, 32, 4, 2)),
    128: AllSettings(Settings(128, 64, 8, 2), Settings(64, 32, 4, 2), Settings(64, 16, 4, 2)),
    256: AllSettings(Settings(64, 32, 4, 2), Settings(32, 32, 4, 1), Settings(32, 32, 4, 1)),
}
# The interpreter pays for each step and not for its size.
INTERPRETED = AllSettings(*3 * [Settings(128, 128, 4, 1)])


def tile_configs(device: Device, tile_tokens: int, head_size: int, itemsize: int) -> AllSettings:
    """The table's entries, with no program owning more tokens than a tile holds."""
    if device.is_interpreter:
        configs = INTERPRETED
    else:
        half = LARGE_MEMORY if device.has_large_memory else SMALL_MEMORY
        table = CRAMPED if device.is_cramped else FP32 if itemsize == 4 else half
        configs = table[size_class(head_size)]
    own = max(16, triton.next_power_of_2(tile_tokens))

    def cut(config: Settings) -> Settings:
        step = config.BLOCK_N if device.is_interpreter else min(config.BLOCK_N, 64)
        return config if own >= config.BLOCK_M else Settings(own, step, 4, min(config.stages, 2))

    return AllSettings(*map(cut, configs))
