"""What a host with a GPU beside moeq uses: expert maps, masks, submit, export, and partitions."""

import gc

import numpy as np
import pytest
import torch

import moeq
from models import relative_l2

RNG = np.random.default_rng(2)
SHAPES = [(4, 256, 128), (4, 256, 128), (4, 128, 256)]
VALUES = [RNG.normal(size=shape).astype(np.float32) / 16 for shape in SHAPES]
BANKS = [moeq.quantize(values, "q8_0") for values in VALUES]
X = RNG.normal(size=(6, 128)).astype(np.float32)
IDS = RNG.integers(0, 4, (6, 2))
SHARES = RNG.uniform(size=(6, 2)).astype(np.float32)
EXPERTS = moeq.Experts(*BANKS)
Y = EXPERTS(X, IDS, SHARES)


def test_partitions_change_no_bit():
    for partitions in (1, 2, 3, 8):
        context = moeq.Context(partitions=partitions)
        assert context.partitions == partitions
        assert np.array_equal(moeq.Experts(*BANKS, context=context)(X, IDS, SHARES), Y)


def test_an_expert_map_renames_and_repeats():
    slots = np.array([3, 0, 3, 1])
    mapped = moeq.Experts(*BANKS, expert_map=torch.tensor(slots))
    assert relative_l2(mapped(X, IDS, SHARES), EXPERTS(X, slots[IDS], SHARES)) < 1e-6
    assert moeq.Experts(*BANKS, expert_map=[2]).num_experts == 1
    for bad in ([4], [], [[0]], [0.5]):
        with pytest.raises(ValueError, match="expert_map"):
            moeq.Experts(*BANKS, expert_map=bad)


def test_a_mask_may_change_in_place_between_calls():
    mask = torch.zeros(4, dtype=torch.bool)
    for expert in (1, 3):
        mask[expert] = True
        assert np.array_equal(EXPERTS(X, IDS, SHARES, mask=mask), EXPERTS(X, np.where(mask[IDS], -1, IDS), SHARES))
    for bad in ([True] * 3, [0, 1, 2, 3]):
        with pytest.raises(ValueError, match="must hold 4 booleans"):
            EXPERTS(X, IDS, SHARES, mask=bad)


def test_a_submitted_call_keeps_its_arrays_and_its_operator():
    pending = [
        moeq.Experts(*BANKS).submit(torch.tensor(X * factor), IDS.copy(), SHARES.tolist()) for factor in range(1, 9)
    ]
    gc.collect()
    for factor, call in reversed(list(enumerate(pending, 1))):
        assert np.array_equal(call.wait().numpy(), EXPERTS(X * factor, IDS, SHARES))
        assert call.ready()


def test_a_submitted_call_reports_bad_arguments_and_leaves_out_alone():
    out = np.ones_like(X)
    with pytest.raises(ValueError, match="ids"):
        EXPERTS.submit(X, IDS + 4, SHARES, out=out).wait()
    assert (out == 1).all()
    assert EXPERTS.submit(X, IDS, SHARES, out=out).wait() is out and np.array_equal(out, Y)


def test_a_layer_submits_and_masks_only_its_routed_experts(model_file):
    model = moeq.Checkpoint(model_file)
    layer = model.layer(model.moe_layers[0], precision="f32")
    x = RNG.normal(size=(5, layer.hidden_size)).astype(np.float32)
    shared = layer.submit(x, mask=np.ones(layer.num_experts, bool)).wait()
    assert relative_l2(shared + layer.experts(x, *layer.route(x)), layer(x)) < 1e-6


@pytest.mark.parametrize("format", ["q8_0", "bf16", "fp8_block", "mxfp4_hf", "int4"])
def test_exported_parts_add_up_to_the_expert(format):
    banks = [moeq.quantize(values, format) for values in VALUES]
    experts = moeq.Experts(*banks)
    for parts in (experts.export(2, parts=2), experts.export(2, ranges=[(0, 128), (128, 256)])):
        for bank, pieces, axis in zip(banks, zip(*parts, strict=True), (0, 0, 1), strict=True):
            assert np.array_equal(np.concatenate([piece.data for piece in pieces], axis), bank.data[2])
            assert np.array_equal(np.concatenate([piece.dequantize() for piece in pieces], axis), bank.dequantize()[2])


def test_export_fills_the_callers_tensors_gate_first():
    gate, up, down = (moeq.quantize(values, "fp8_block") for values in VALUES)
    ranks = [
        moeq.ExportBuffers(
            torch.empty(256, 128, dtype=torch.uint8), torch.empty(128, 128, dtype=torch.uint8), torch.empty(2, 1)
        )
        for _ in range(2)
    ]
    experts = moeq.Experts(gate, up, down, partitions=3)
    experts.export(1, out=ranks)
    assert np.array_equal(ranks[1].gate_up, np.concatenate([gate.data[1, 128:], up.data[1, 128:]]))
    assert np.array_equal(ranks[1].down, down.data[1, :, 128:])
    assert np.array_equal(ranks[1].gate_up_scales, [gate.scales[1, 1], up.scales[1, 1]])
    with pytest.raises(ValueError, match="block"):
        experts.export(1, parts=4)
    with pytest.raises(ValueError, match="bytes"):
        experts.export(1, out=ranks[:1])
