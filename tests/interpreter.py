"""Sparing Triton's interpreter work whose results it throws away. That is most of its time.

This reaches into Triton, so it is done only for the releases that it was read against. Another
release runs the same tests more slowly.
"""

import dataclasses
import functools
import gc

import triton
import triton.language as tl
from triton.runtime import interpreter

from sparse_attn.runtime.device import INTERPRETED, release

RELEASES = (3, 6), (3, 7), (3, 8), (3, 9)


@functools.cache
def speed_up():
    if not INTERPRETED or release(triton.__version__) not in RELEASES:
        return
    # It repeats each integer operation in 64 bits, for an assertion that is off unless debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch_once_a_launch()
    remember_numpy_dtypes()
    remember_shapes()
    gc.set_threshold(100_000)  # it makes millions of small objects, and few are in cycles


def remember_shapes():
    """Each operation builds its result's type and shape again, and spells out their names."""
    make_type, make_tensor, known = tl.block_type.__init__, tl.tensor.__init__, {}

    def type_like_the_last(self, element, shape):
        if (key := (element.name, *[getattr(n, "value", n) for n in shape])) not in known:
            make_type(self, element, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key])

    def tensor_like_the_last(self, handle, type):
        if type.name not in known:
            make_tensor(self, None, type)
            known[type.name] = dict(vars(self))
        vars(self).update(known[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = type_like_the_last, tensor_like_the_last


def remember_numpy_dtypes():
    """Each operation builds the whole table of dtypes to look one up."""
    look_up, known = interpreter._get_np_dtype, {}

    def remembered(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = remembered


def patch_once_a_launch():
    """Each call of a helper searches `triton.language` for functions that are already replaced."""
    patch, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def modules_seen_by(fn):
        return frozenset(x for x in fn.__globals__.values() if x is tl or x is tl.core)

    def patch_if_new(fn):
        if (modules := modules_seen_by(fn)) not in done:
            done.add(modules)
            return patch(fn)

    def launch_afresh(*args, **kwargs):
        done.clear()  # the launch before this one undid its replacements
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh
