"""What the tables of launch settings have in common."""

from typing import NamedTuple

from sparse_attn.runtime.settings import Settings


class AllSettings(NamedTuple):
    forward: Settings
    queries: Settings  # the backward kernel that owns queries
    keys: Settings


# For any pattern of keys on a cramped device, by the largest head size that each serves.
CRAMPED = {
    64: AllSettings(Settings(32, 32, 8, 1), *2 * [Settings(32, 16, 8, 1)]),
    128: AllSettings(Settings(32, 32, 8, 1), *2 * [Settings(16, 16, 8, 1)]),
    256: AllSettings(Settings(16, 16, 8, 1), *2 * [Settings(8, 16, 8, 1)]),
}
FP32 = {  # true fp32 products run on the ordinary cores, from registers
    64: AllSettings(*3 * [Settings(32, 32, 8, 1)]),
    128: AllSettings(*3 * [Settings(16, 16, 4, 1)]),
    256: AllSettings(*3 * [Settings(16, 16, 8, 1)]),
}
