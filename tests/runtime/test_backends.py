import os
import subprocess
import sys
import threading

import pytest

import sparse_attn as sa
from sparse_attn.runtime.backends import chosen


def test_blocks_nest_and_unwind():
    with sa.backend("torch"):
        with pytest.raises(KeyError), sa.backend("triton"):
            assert chosen.name == "triton"
            raise KeyError
        assert chosen.name == "torch"
    assert chosen.name == "fastest"


def test_another_thread_keeps_its_own():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(chosen.name))
    with sa.backend("torch"):
        thread.start()
        thread.join()
    assert seen == ["fastest"]


def test_unknown_name():
    with pytest.raises(ValueError, match="one of .*'hopper', 'triton', 'torch'.* got 'cuda'"):
        sa.backend("cuda")


CPU_CALL = """
import torch, sparse_attn as sa
x, lengths = torch.ones(1, 1, 1, 16), torch.ones(1).int()
with sa.backend("torch"):
    print("reference:", sa.decode(x, x, x, lengths).sum().item())
sa.decode(x, x, x, lengths)
"""


@pytest.mark.parametrize(
    ("interpret", "prelude", "phrases"),
    [
        ("0", "", ["ValueError: q is on cpu", "TRITON_INTERPRET=1", 'backend("torch")']),
        (
            "1",
            "import numpy, triton; numpy.__version__, triton.__version__ = '2.4.0', '3.6.0'",
            ["RuntimeError", "install 'numpy<2.4'"],
        ),
    ],
    ids=["no interpreter", "numpy too new"],
)
def test_cpu_tensors_say_what_is_missing(interpret, prelude, phrases):
    env = os.environ | {"TRITON_INTERPRET": interpret, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", prelude + CPU_CALL]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout == "reference: 16.0\n"
    assert all(phrase in done.stderr for phrase in phrases)
