"""Each model with narrow windows, against the stock one under a mask. Full ones hide an order."""

import copy
from unittest import mock

import diffusers
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import sparse_attn as sa
from sparse_attn.integrations.diffusers import disable, enable, passes
from tests.integrations.tiny_video import (
    OTHERS,
    TEXT,
    VARIANTS,
    assert_same,
    make_inputs,
    make_model,
    make_pipeline,
    masked,
    output_and_gradients,
)

CANVAS, TILE = (3, 5, 7), (2, 4, 4)
MIXED = [[(1, 1, 1), (2, 1, 1), (1, 2, 2)], [(1, 1, 2), (2, 2, 2), (1, 1, 1)]]  # [layer][head]
NARROW = dict(strategy=sa.WindowStrategy(CANVAS, TILE, [MIXED]), dense_steps=0)
EVERY = [
    *VARIANTS, *OTHERS, "wan, image", "vace", "animate", "chronoedit", "cogvideox, 2b",
    "cogvideox, 1.5", "ltx, condition", "ltx, a timestep for each token", "mochi, a hole",
]  # fmt: skip


@pytest.fixture(autouse=True)
def exactly():
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        sdpa_kernel(SDPBackend.MATH),  # a GPU's fused kernel is less exact in fp32
        sa.backend("torch"),
    ):
        yield


@pytest.mark.parametrize("kind", EVERY)
def test_each_head_gets_its_window(device, kind):
    model, inputs = make_model(kind, device), make_inputs(kind, CANVAS, device)
    stock = model(**inputs).sample
    with masked(model, [MIXED], CANVAS, TILE):
        expected = output_and_gradients(model, inputs)
    assert (expected["out"] - stock).abs().max() > 1e-3
    enable(model, **NARROW)
    assert_same(output_and_gradients(model, inputs), expected)
    disable(model)
    assert torch.equal(model(**inputs).sample, stock)


@torch.no_grad()
def test_text_that_stands_first_reaches_the_kernels_where_it_was_projected(device):
    canvas, tile, projected = (2, 2, 3), (1, 2, 3), []
    model, inputs = make_model("cogvideox", device, 1), make_inputs("cogvideox", canvas, device)
    with masked(model, [[3 * [(1, 1, 1)]]], canvas, tile):
        expected = model(**inputs).sample
    enable(model, reach=(0, 0, 0), tile=tile, dense_steps=0)
    model.transformer_blocks[0].attn1.to_v.register_forward_hook(lambda *x: projected.append(x[2]))
    with sa.backend("triton"), mock.patch.object(passes, "attend", wraps=passes.attend) as attend:
        assert_same({"out": model(**inputs).sample}, {"out": expected})
    assert attend.call_args.args[2].data_ptr() == projected[0].data_ptr()


@torch.no_grad()
def test_cogvideox_with_fused_projections(device):
    model, inputs = make_model("cogvideox", device), make_inputs("cogvideox", CANVAS, device)
    model.fuse_qkv_projections()
    model.transformer_blocks[0].attn1.to_q.weight.zero_()
    with masked(model, [MIXED], CANVAS, TILE):
        expected = model(**inputs).sample
    enable(model, **NARROW)
    assert_same({"out": model(**inputs).sample}, {"out": expected})


def test_a_checkpointed_block_with_no_rotary_tables_keeps_its_own_canvas(device):
    def gradients(model):
        batches = [make_inputs("cogvideox, 2b", each, device) for each in (CANVAS, (5, 3, 7))]
        sum(model(**inputs).sample.square().mean() for inputs in batches).backward()
        return {name: x.grad for name, x in model.named_parameters()}

    plain = make_model("cogvideox, 2b", device).train()
    enable(plain, reach=(0, 0, 0), tile=TILE, dense_steps=0)
    checkpointed = copy.deepcopy(plain)
    checkpointed.enable_gradient_checkpointing(
        lambda block, *args: torch.utils.checkpoint.checkpoint(
            sa.backend("torch")(block.__call__), *args, use_reentrant=False
        )
    )
    assert_same(gradients(checkpointed), gradients(plain))


@pytest.mark.parametrize("kind", ["wan", "ltx", "cogvideox", "mochi"])
@torch.no_grad()
def test_a_direct_call_of_forward_is_right_or_refused(device, kind):
    model, inputs = make_model(kind, device), make_inputs(kind, CANVAS, device)
    enable(model, **NARROW)
    expected = model(**inputs).sample
    if kind in ("wan", "ltx"):
        assert torch.equal(model.forward(**inputs).sample, expected)
    else:
        with pytest.raises(ValueError, match="not its forward"):
            model.forward(**inputs)


def test_inputs_that_have_no_windows_are_refused(device):
    model, inputs = make_model("ltx", device), make_inputs("ltx, condition", CANVAS, device)
    enable(model, **NARROW)
    with pytest.raises(ValueError, match="video_coords must end with a whole video"):
        model(**inputs | {"video_coords": inputs["video_coords"].flip(2)})
    model, inputs = make_model("cogvideox", device), make_inputs("cogvideox", CANVAS, device)
    enable(model, **NARROW)
    with pytest.raises(ValueError, match="attention_mask must be None"):
        model(**inputs, attention_kwargs={"attention_mask": torch.ones(2, TEXT)})


@pytest.mark.parametrize("name", ["Flux", "SkyReelsV2", "WanAnimate2", "HunyuanVideoFramepack"])
def test_another_model_is_refused_by_name_and_its_pipeline_is_left_alone(name):
    kind = getattr(diffusers, name + f"Transformer{2 if name == 'Flux' else 3}DModel")
    torch.nn.Module.__init__(other := object.__new__(kind))
    pipeline = make_pipeline("wan", make_model("wan"), transformer_2=other)
    processors = pipeline.transformer.attn_processors
    for model in (other, pipeline):
        with pytest.raises(TypeError, match=f"{kind.__name__} cannot have sliding tiles"):
            enable(model)
    assert pipeline.transformer.attn_processors == processors
