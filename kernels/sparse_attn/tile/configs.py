"""Launch settings for the portable sliding tile kernels."""

from sparse_attn.core.configs import CRAMPED, FP32, Config, Configs, size_class
from sparse_attn.core.device import Device
from sparse_attn.core.launch import power_of_two

# By the largest head size that each serves.
LARGE_MEMORY = {  # 227 KiB for a program: H100, B200
    64: Configs(Config(128, 128, 8, 3), Config(128, 64, 8, 3), Config(128, 64, 8, 3)),
    128: Configs(Config(128, 128, 8, 3), Config(128, 64, 8, 3), Config(128, 64, 8, 3)),
    256: Configs(Config(128, 64, 8, 2), Config(64, 32, 4, 2), Config(64, 32, 8, 2)),
}
SMALL_MEMORY = {  # 99 KiB or more: A100, RTX 30 to 50 series, L4
    64: Configs(Config(128, 64, 8, 3), Config(64, 32, 4, 2), Config(64, 32, 4, 2)),
    128: Configs(Config(128, 64, 8, 2), Config(64, 32, 4, 2), Config(64, 16, 4, 2)),
    256: Configs(Config(64, 32, 4, 2), Config(32, 32, 4, 1), Config(32, 32, 4, 1)),
}
# The interpreter pays for each step and not for its size.
INTERPRETED = Configs(*3 * [Config(128, 128, 4, 1)])


def tile_configs(device: Device, tile_tokens: int, head_size: int, itemsize: int) -> Configs:
    """The table's entries, with no program owning more tokens than a tile holds."""
    if device.is_interpreter:
        configs = INTERPRETED
    else:
        half = LARGE_MEMORY if device.has_large_memory else SMALL_MEMORY
        table = CRAMPED if device.is_cramped else FP32 if itemsize == 4 else half
        configs = table[size_class(head_size)]
    own = max(16, power_of_two(tile_tokens))

    def cut(config: Config) -> Config:
        step = config.step if device.is_interpreter else min(config.step, 64)
        return config if own >= config.own else Config(own, step, 4, min(config.stages, 2))

    return Configs(*map(cut, configs))
