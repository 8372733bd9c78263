"""The Python package with arrays on a GPU."""

import json

import numpy as np
import pytest
import torch

import moeq

pytestmark = pytest.mark.skipif(len(moeq.devices()) == 1, reason="needs a GPU, and a build with CUDA")
EXPERTS, INNER, HIDDEN, TOP_K = 8, 96, 256, 2


@pytest.fixture(scope="module")
def banks():
    rng = np.random.default_rng(0)
    shapes = [(EXPERTS, INNER, HIDDEN), (EXPERTS, INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)]
    return [moeq.quantize(rng.standard_normal(shape, np.float32) / shape[2] ** 0.5, "q4_0") for shape in shapes]


@pytest.fixture(scope="module")
def experts(banks):
    return moeq.Experts(*banks, device="cuda")


def inputs(*leading, dtype=torch.float32):
    weights, ids = torch.rand(*leading, EXPERTS, device="cuda").topk(TOP_K)
    return torch.randn(*leading, HIDDEN, device="cuda", dtype=dtype), ids, weights


def error(y, banks, x, ids, weights):
    gate, up, down = (torch.from_numpy(bank.dequantize()).cuda().double()[ids] for bank in banks)
    column = x.double()[..., None, :, None]
    want = ((down @ (torch.nn.functional.silu(gate @ column) * (up @ column)))[..., 0] * weights[..., None]).sum(-2)
    return float((y - want).norm() / want.norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("leading", [(), (3,), (4, 50)])
def test_the_output_has_the_type_and_device_of_the_input(experts, banks, leading, dtype):
    x, ids, weights = inputs(*leading, dtype=dtype)
    y = experts(x, ids, weights)
    assert (y.dtype, y.device, y.shape) == (dtype, x.device, x.shape)
    assert error(y, banks, x, ids, weights) < 2e-2


def test_host_arrays_and_strided_rows_give_the_same_bits(experts):
    x, ids, weights = inputs(9)
    y = experts(x, ids, weights)
    np.testing.assert_array_equal(experts(x.cpu().numpy(), ids.cpu().numpy(), weights), y.cpu().numpy())
    wide = torch.cat([x[:, :1], x], dim=1)[:, 1:]
    assert experts(wide, ids, weights, out=wide) is wide
    assert torch.equal(wide, y)
    assert experts(*inputs(0)).shape == (0, HIDDEN)


def test_a_call_follows_the_current_stream(experts, banks):
    x, ids, weights = inputs(4)
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        experts(x, ids, weights)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        y = experts(late.copy_(x), ids, weights)
    again = experts(late, ids, weights, stream=stream)
    assert not stream.query()
    stream.synchronize()
    assert torch.equal(y, again) and error(y, banks, x, ids, weights) < 2e-2


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_graph_captures_routing_and_experts(experts, banks, tokens):
    router, logits = moeq.Router(TOP_K, device="cuda"), torch.randn(tokens, EXPERTS, device="cuda")
    x, graph = inputs(tokens)[0], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts(x, *router(logits))
    x.normal_()
    scores, ids = logits.normal_().topk(TOP_K)
    graph.replay()
    assert error(y, banks, x, ids, scores.softmax(-1)) < 2e-2


def test_linear_and_dequantize_share_packed_weights(banks):
    context = moeq.Context(device="cuda")
    packed, (x, ids, _) = banks[0].pack(context), inputs(5)
    values = torch.stack([packed.dequantize(e, out=torch.empty(INNER, HIDDEN, device="cuda")) for e in range(EXPERTS)])
    np.testing.assert_array_equal(values.cpu().numpy(), banks[0].dequantize())
    np.testing.assert_array_equal(packed.unpack(3), banks[0].data[3])
    y = moeq.Linear(packed, context=context, device="cuda", precision="f32")(x, ids)
    torch.testing.assert_close(
        y.double(), (values.double()[ids] @ x.double()[:, None, :, None])[..., 0], rtol=0, atol=1e-5
    )


def test_cupy_gets_cupy(experts):
    cupy = pytest.importorskip("cupy")
    arguments = inputs(3)
    y = experts(*map(cupy.asarray, arguments))
    assert isinstance(y, cupy.ndarray) and torch.equal(torch.from_dlpack(y), experts(*arguments))


def test_routing_counts_carry_a_placement_to_another_run(banks):
    x, ids, weights = inputs(40)
    ids = ids % 3 + 5
    placements, saved = [], None
    for _ in range(2):
        context = moeq.Context(
            device="cuda", vram_budget=sum(bank.pack(moeq.Context(device="cuda")).nbytes for bank in banks) * 3 // 8
        )
        layer = moeq.Experts(*banks, context=context)
        if saved is None:
            assert error(layer(x, ids, weights), banks, x, ids, weights) < 2e-2
            context.rebalance()
            saved = json.dumps(context.routing_counts)
        else:
            context.routing_counts = json.loads(saved)
        placements.append(np.flatnonzero(context.resident_experts[0]).tolist())
    assert placements == [[5, 6, 7]] * 2


def test_mistakes_are_named(experts, banks):
    x, ids, weights = inputs(4)
    for call, text in [
        (lambda: moeq.Experts(*banks)(x, ids, weights), 'device="cuda"'),
        (lambda: experts(x.double(), ids, weights), "x is on a GPU, where it must hold"),
        (lambda: experts(x, weights, weights), "ids holds float32"),
        (lambda: experts(x.T.contiguous().T, ids, weights), "contiguous"),
        (lambda: experts(x.clone().requires_grad_(), ids, weights), "gradients"),
        (lambda: experts(x, ids.cpu() + EXPERTS, weights), r"ids\[0, 0\]"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
    context = moeq.Context(device="cuda")
    assert not moeq.Experts(*banks, context=context)(x, ids + EXPERTS, weights).any()
    assert context.take_bad_id_flag() and not context.take_bad_id_flag()
