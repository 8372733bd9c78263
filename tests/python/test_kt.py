"""moeq.kt, called as SGLang calls kt-kernel."""

import collections
import contextlib
import ctypes
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import moeq
from models import experts_output, relative_l2
from moeq.kt import KTMoEWrapper, _streams, generate_gpu_experts_masks
from quantized import QUANTIZERS

LAYERS, EXPERTS, TOP_K, HIDDEN, INNER = 3, 8, 4, 128, 256
BF16 = 8e-3  # products in bf16, and a result in bf16


def write_model(folder, kind="fp8", layers=LAYERS):
    """Returns each layer's decoded gate, up and down."""
    config, _, quantize = QUANTIZERS.get(kind, (None, None, lambda w: ({"weight": w.bfloat16()}, w.bfloat16())))
    torch.manual_seed(4)
    tensors, decoded = {}, [[] for _ in range(layers)]
    for layer in range(layers):
        block = f"model.layers.{layer}.mlp."
        tensors[block + "gate.weight"] = torch.zeros(EXPERTS, HIDDEN)
        for name, shape in (("gate", (INNER, HIDDEN)), ("up", (INNER, HIDDEN)), ("down", (HIDDEN, INNER))):
            made = [quantize(torch.randn(shape) / shape[1] ** 0.5) for _ in range(EXPERTS)]
            decoded[layer].append(np.stack([values.float().numpy() for _, values in made]))
            for expert, (parts, _) in enumerate(made):
                tensors |= {f"{block}experts.{expert}.{name}_proj.{k}": v.contiguous() for k, v in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    sizes = {"num_hidden_layers": layers, "hidden_size": HIDDEN, "num_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", **sizes, "quantization_config": config}))
    return decoded


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    return folder, write_model(folder)


def wrapper(folder, layer=0, slots=None, **keywords):
    made = KTMoEWrapper(
        layer_idx=layer,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        hidden_size=HIDDEN,
        moe_intermediate_size=INNER,
        cpuinfer_threads=2,
        threadpool_count=2,
        weight_path=str(folder),
        chunked_prefill_size=64,
        **{"method": "FP8", **keywords},
    )
    made.load_weights(torch.arange(EXPERTS) if slots is None else slots)
    return made


def batch(tokens, dtype=torch.bfloat16):
    weights, ids = torch.rand(tokens, EXPERTS).topk(TOP_K, sorted=False)
    return torch.randn(tokens, HIDDEN).to(dtype), ids.int(), weights


def reference(matrices, x, ids, weights, skipped=False):
    live = (ids >= 0) & (ids < EXPERTS) & ~torch.as_tensor(skipped)
    return experts_output(*matrices, x.float().numpy(), (ids * live).numpy(), (weights * live).numpy())


class EmulatedStream(_streams.CudaStream):
    """Nothing runs until it is synchronized. Host functions reach it through the driver's entry point."""

    HANDLE = 0x7F00_1234_5678

    def __init__(self):
        super().__init__(torch.device("cuda"), self.HANDLE)
        self.queue = collections.deque()

    def run(self, work):
        self.queue.append(work)

    def cuLaunchHostFunc(self, stream, function, argument):
        assert stream.value == self.HANDLE
        # PYFUNCTYPE keeps the GIL, as the thread that feeds a real stream may.
        self.queue.append(lambda: ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(function.value)(argument))
        return 0

    def synchronize(self):
        while self.queue:
            self.queue.popleft()()

    def capture(self, record):
        self.synchronize()
        record()
        graph, self.queue = self.queue, collections.deque()
        return graph


@pytest.fixture
def stream(monkeypatch):
    emulated = EmulatedStream()
    monkeypatch.setattr(_streams, "stream_for", lambda device, handle: {emulated.HANDLE: emulated}[handle])
    monkeypatch.setattr(_streams, "driver", lambda: emulated)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    yield emulated
    KTMoEWrapper.set_capture_batch_sizes([])


def step(stream, layers, inputs, outputs):
    """Each layer's input appears only when the stream gets there, in one buffer that the GPU's experts then spoil."""
    staging = torch.empty_like(inputs[0][0])
    for layer, (x, ids, weights), output in zip(layers, inputs, outputs, strict=True):
        stream.run(lambda x=x: staging.copy_(x))
        layer.submit_forward(staging, ids, weights, stream.HANDLE)
        stream.run(lambda: staging.fill_(torch.nan))
        result = layer.sync_forward(staging, stream.HANDLE)
        stream.run(lambda output=output, result=result: output.copy_(result))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_both_kinds_of_selection_skip_the_gpus_experts_and_ids_out_of_range(fp8, dtype):
    folder, decoded = fp8
    x, ids, weights = batch(7, dtype)
    ids[0, :3] = torch.tensor([-1, -7, EXPERTS])
    odd = torch.arange(EXPERTS) % 2 == 1
    for selection, skipped in (({"num_gpu_experts": 3}, ids < 3), ({"gpu_experts_mask": odd}, ids % 2 == 1)):
        y = wrapper(folder, 1, **selection).forward(x, ids, weights, 0)
        assert y.dtype == dtype and relative_l2(y.float(), reference(decoded[1], x, ids, weights, skipped)) < BF16


def test_an_unknown_family_runs_unless_its_activation_is_another(tmp_path):
    (matrices,) = write_model(tmp_path, layers=1)
    path = tmp_path / "config.json"
    config = json.loads(path.read_text()) | {"model_type": "next_years_moe"}
    path.write_text(json.dumps(config))
    x, ids, weights = batch(5)
    y = wrapper(tmp_path).forward(x, ids, weights, 0)
    assert relative_l2(y.float(), reference(matrices, x, ids, weights)) < BF16
    path.write_text(json.dumps(config | {"hidden_act": "gelu"}))
    with pytest.raises(moeq.UnsupportedError, match="SwiGLU"):
        wrapper(tmp_path)


def test_the_map_names_the_checkpoints_expert_for_each_id(fp8):
    folder, decoded = fp8
    (x, ids, weights), layer = batch(5), wrapper(folder)
    layer.forward(x, ids, weights, 0)
    slots = torch.tensor([7, 7, 0, 2, 1, 6, 3, 3])
    layer.load_weights(slots)
    for _ in range(2):
        assert (
            relative_l2(layer.forward(x, ids, weights, 0).float(), reference(decoded[0], x, slots[ids], weights)) < BF16
        )


@pytest.mark.parametrize("deferred", [0, 2, TOP_K])
def test_sglangs_sequence_with_graph_replay_and_a_mask_that_changes(fp8, stream, deferred):
    folder, decoded = fp8
    masks = generate_gpu_experts_masks(torch.rand(LAYERS, EXPERTS), 7)
    layers = [
        wrapper(folder, n, gpu_experts_mask=masks[n], max_deferred_experts_per_token=deferred * (n < LAYERS - 1))
        for n in range(LAYERS)
    ]
    KTMoEWrapper.set_capture_batch_sizes([1, 2])

    def tensors(tokens):
        return [batch(tokens) for _ in layers], [torch.zeros(tokens, HIDDEN) for _ in layers]

    def check(inputs, outputs):
        carried = 0
        for n, ((x, ids, weights), output) in enumerate(zip(inputs, outputs, strict=True)):
            urgent = TOP_K - layers[n].max_deferred_experts_per_token
            now, on_gpu = torch.isin(ids, ids.gather(1, weights.topk(urgent).indices)), masks[n][ids]
            want = reference(decoded[n], x, ids, weights, on_gpu | ~now) + carried
            assert np.linalg.norm(output.numpy() - want) <= BF16 * np.linalg.norm(want)
            carried = reference(decoded[n], x, ids, weights, on_gpu | now)

    static, graphs = {tokens: tensors(tokens) for tokens in (2, 1)}, {}
    for tokens, (inputs, outputs) in static.items():
        step(stream, layers, inputs, outputs)  # the warm-up
        graphs[tokens] = stream.capture(lambda: step(stream, layers, inputs, outputs))  # noqa: B023

    for prefill_tokens in (3, 70, 9):
        # The prefill, which outgrows the buffers, is still queued when the graphs are launched.
        prefill = tensors(prefill_tokens)
        step(stream, layers, *prefill)
        for tokens, (inputs, _) in static.items():
            for old in inputs:
                for tensor, new in zip(old, batch(tokens), strict=True):
                    tensor.copy_(new)
            stream.queue.extend(graphs[tokens])
        assert not prefill[1][-1].any()
        stream.synchronize()
        for inputs, outputs in (prefill, *static.values()):
            check(inputs, outputs)
        masks = generate_gpu_experts_masks(torch.rand(LAYERS, EXPERTS), 7)
        for layer, mask in zip(layers, masks, strict=True):
            layer.gpu_experts_mask.copy_(mask)


def test_deferred_experts_cross_a_dense_layer_and_are_never_lost_after_the_last(tmp_path):
    decoded, (x, ids, weights) = write_model(tmp_path), batch(1, torch.float32)
    layers = [wrapper(tmp_path, n, max_deferred_experts_per_token=2, precision="f32") for n in (0, 2)]
    for _ in range(2):
        total = sum(layer.forward(x, ids, weights, 0).clone() for layer in layers)
        assert relative_l2(total, sum(reference(decoded[n], x, ids, weights) for n in (0, 2))) < 1e-5
    KTMoEWrapper.clear_buffer_cache()
    assert layers[1].forward(x[:0], ids[:0], weights[:0], 0).shape == (0, HIDDEN)


def test_a_queued_call_that_fails_gives_nan_and_then_an_error(fp8, stream):
    layer, inputs = wrapper(fp8[0]), batch(3)
    y = layer.forward(*inputs, stream.HANDLE)
    one = moeq.Weights(np.ones((EXPERTS, 1, 1), np.float32), "f32", (EXPERTS, 1, 1))
    for call in layer._calls.values():
        call.set_experts(moeq.Experts(one, one, one)._core)
    stream.synchronize()
    assert y.isnan().all()
    with pytest.raises(ValueError, match="x has"):
        layer.forward(*inputs, stream.HANDLE)


def test_the_global_mask_has_the_most_used_experts():
    counts = torch.tensor([[1.0, 9, 3], [8, 2, 7]])
    assert generate_gpu_experts_masks(counts, 3).tolist() == [[False, True, False], [True, False, True]]
    assert not generate_gpu_experts_masks(counts, -1).any() and generate_gpu_experts_masks(counts, 99).all()


@pytest.mark.parametrize(("method", "format", "limit"), [("AMXINT8", "q8_0", 0.03), ("amxint4", "q4_0", 0.2)])
def test_the_amx_methods_quantize_the_original_weights(tmp_path, method, format, limit):
    (matrices,), inputs = write_model(tmp_path, "bf16", layers=1), batch(6)
    layer = wrapper(tmp_path, method=method)
    assert f" {format} x" in layer._experts.explain(1)
    assert relative_l2(layer.forward(*inputs, 0).float(), reference(matrices, *inputs)) < limit


def test_a_folder_with_a_gguf_file(model, model_file):
    layer = moeq.Checkpoint(model_file).layer(0)
    sizes = layer.num_experts, layer.top_k, layer.hidden_size, layer.intermediate_size
    made = KTMoEWrapper(0, *sizes, None, 2, 1, model_file.parent, 64, method="LLAMAFILE")
    made.load_weights(torch.arange(layer.num_experts))
    x = torch.randn(3, layer.hidden_size)
    assert torch.equal(made.forward(x, *layer.route(x), 0), layer(x))


@pytest.mark.parametrize("alpha", [0, 1.7])
def test_the_hosts_clamp_applies(fp8, alpha):
    folder, decoded = fp8
    x, ids, weights = batch(4, torch.float32)
    gate, up, down = (torch.from_numpy(bank).double()[ids] for bank in decoded[0])
    g, u = (torch.einsum("tkrc,tc->tkr", bank, x.double()).clamp(max=0.5) for bank in (gate, up))
    h = g * torch.sigmoid((alpha or 1) * g) * (u.clamp(min=-0.5) + bool(alpha))
    y = wrapper(folder, swiglu_limit=0.5, swiglu_alpha=alpha, precision="f32").forward(x, ids, weights, 0)
    assert relative_l2(y, torch.einsum("tkrc,tkc,tk->tr", down, h, weights.double())) < 1e-5


EXPORTS = {
    "FP8": ("fp8", "weight", "weight_scale_inv", torch.float32),
    "FP8_PERCHANNEL": ("fp8_channel", "weight", "weight_scale", torch.float32),
    "RAWINT4": ("int4", "weight_packed", "weight_scale", torch.bfloat16),
    "MXFP4": ("mxfp4", "weight_packed", "weight_scale", torch.bfloat16),
    "MXFP8": ("mxfp8", "weight", "weight_scale", torch.uint8),
    "BF16": ("bf16", "weight", None, None),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("method", EXPORTS)
def test_an_expert_is_written_to_each_ranks_buffers(tmp_path, method, ranks):
    kind, codes, scales, scale_type = EXPORTS[method]
    write_model(tmp_path, kind, layers=1)
    stored = load_file(tmp_path / "model.safetensors")

    def wanted(key, rank):
        gate, up, down = (stored[f"model.layers.0.mlp.experts.5.{name}_proj.{key}"] for name in ("gate", "up", "down"))
        whole = method == "FP8_PERCHANNEL" and key == scales
        pair = (
            torch.cat([gate.chunk(ranks)[rank], up.chunk(ranks)[rank]]),
            down if whole else down.chunk(ranks, 1)[rank],
        )
        if key == scales:
            pair = [(2.0 ** (t.float() - 127) if method == "MXFP4" else t).to(scale_type) for t in pair]
        return [tensor.flatten().view(torch.uint8) for tensor in pair]

    # In the order of the arguments: w13, its scales, w2, its scales.
    expected = [[wanted(key or codes, rank)[i] for rank in range(ranks)] for i in (0, 1) for key in (codes, scales)]
    buffers = [[torch.full((len(want) + 1,), 99, dtype=torch.uint8) for want in some] for some in expected]
    layer = wrapper(tmp_path, slots=torch.arange(EXPERTS).flip(0), method=method)
    layer.submit_write_weight_scale_to_buffer(ranks, 2, *([one.data_ptr() for one in some] for some in buffers))
    layer.sync_write_weight_scale_to_buffer()
    for index in (0, 1, 2, 3) if scales else (0, 2):
        for got, want in zip(buffers[index], expected[index], strict=True):
            assert torch.equal(got[:-1], want) and got[-1] == 99


def test_mistakes_are_named(fp8):
    folder, _ = fp8
    for keywords, message in (
        ({"method": "FP9"}, "FP9"),
        ({"mode": "sft", "lora_rank": 8}, "inference only"),
        ({"numa_nodes": [1]}, "numactl"),
        ({"gpu_experts_mask": torch.zeros(3)}, "gpu_experts_mask"),
        ({"layer": 9}, "layer 9"),
        ({"slots": torch.arange(EXPERTS) + 1}, "expert_map"),
    ):
        with pytest.raises(ValueError, match=message):
            wrapper(folder, **keywords)
    with pytest.raises(RuntimeError, match="load_weights"):
        KTMoEWrapper(0, EXPERTS, TOP_K, HIDDEN, INNER, weight_path=folder).forward(*batch(1), 0)
    layer, (x, ids, weights) = wrapper(folder), batch(2)
    with pytest.raises(ValueError, match="topk_ids"):
        layer.forward(x, ids[:1], weights, 0)
    with pytest.raises(RuntimeError, match="submit_forward"):
        layer.sync_forward(x, 0)
    room = torch.empty(4, 4, 1 << 16, dtype=torch.uint8)
    addresses = [[one.data_ptr() for one in some] for some in room]
    with pytest.raises(moeq.UnsupportedError, match="no GPU layout"):
        wrapper(folder, method="RAWINT4").submit_write_weight_scale_to_buffer(4, 0, *addresses)
    layer.submit_write_weight_scale_to_buffer(4, 0, *addresses)
    with pytest.raises(ValueError, match="block"):
        layer.sync_write_weight_scale_to_buffer()


def test_a_layer_with_its_shared_expert_fused_is_refused(fp8):
    with pytest.raises(moeq.UnsupportedError, match="--disable-shared-experts-fusion"):
        KTMoEWrapper(0, EXPERTS + 1, TOP_K + 1, HIDDEN, INNER, weight_path=fp8[0])


@pytest.mark.parametrize(("given", "seen"), [({}, "0"), ({"SGLANG_AUTO_NUMA_BIND": "1"}, "1")])
def test_the_launcher_keeps_sglang_from_binding_to_one_node(given, seen):
    command = [sys.executable, "-m", "moeq.kt", "printenv", "SGLANG_AUTO_NUMA_BIND"]
    assert subprocess.check_output(command, text=True, env=os.environ | given).strip() == seen


def test_the_launcher_reaches_a_programs_child_processes():
    inner = "from kt_kernel import KTMoEWrapper, generate_gpu_experts_masks; print(KTMoEWrapper.__module__)"
    outer = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}])"
    printed = subprocess.check_output([sys.executable, "-m", "moeq.kt", sys.executable, "-c", outer], text=True)
    assert printed.startswith("moeq.kt")


# One program, for both libraries. kt-kernel asks for pinned memory and a stream, which exist only beside a GPU.
PROGRAM = f"""
import os, sys, torch
os.environ["KT_FORCE_SYNC_SUBMIT"] = "1"
for name in ("zeros", "empty", "full"):
    setattr(torch, name, lambda *a, made=getattr(torch, name), **k: made(*a, **k | dict(pin_memory=False)))
from kt_kernel import KTMoEWrapper
folder, results = sys.argv[1], []
slots, masks, steps = torch.load(folder + "/inputs.pt")
sizes = {EXPERTS, TOP_K, HIDDEN, INNER}
layers = [
    KTMoEWrapper(n, *sizes, masks[n], 2, 1, folder, 64, max_deferred_experts_per_token=2 * (n < 2), method="FP8")
    for n in range({LAYERS})
]
for layer in layers:
    layer.load_weights(slots)
for inputs in steps:
    results += [layer.forward(*one, 0).clone() for layer, one in zip(layers, inputs)]
    layers[1].gpu_experts_mask.copy_(masks[0])
buffers = [torch.zeros(2, {2 * HIDDEN * INNER}, dtype=torch.uint8) for _ in range(4)]
layers[0].submit_write_weight_scale_to_buffer(2, 3, *([row.data_ptr() for row in both] for both in buffers))
layers[0].sync_write_weight_scale_to_buffer()
torch.save((results, buffers), sys.argv[2])
"""


@pytest.mark.skipif("MOEQ_TEST_KT_PYTHON" not in os.environ, reason="set MOEQ_TEST_KT_PYTHON to one with kt-kernel")
def test_the_real_kt_kernel_agrees(tmp_path):
    write_model(tmp_path)
    masks = generate_gpu_experts_masks(torch.rand(LAYERS, EXPERTS), 5)
    steps = [[batch(tokens) for _ in range(LAYERS)] for tokens in (1, 2, 40)]
    torch.save((torch.randperm(EXPERTS), masks, steps), tmp_path / "inputs.pt")
    starts = [sys.executable, "-m", "moeq.kt", sys.executable], [os.environ["MOEQ_TEST_KT_PYTHON"]]
    for number, start in enumerate(starts):
        subprocess.run([*start, "-c", PROGRAM, tmp_path, tmp_path / f"{number}.pt"], check=True, timeout=200)
    (our_results, our_buffers), (their_results, their_buffers) = (torch.load(tmp_path / f"{n}.pt") for n in (0, 1))
    for ours, theirs in zip(our_results, their_results, strict=True):
        assert (ours.float() - theirs.float()).norm() <= 1.5e-2 * theirs.float().norm()
    assert all(map(torch.equal, our_buffers, their_buffers))
