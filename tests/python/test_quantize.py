"""The quantizers, against ggml, `gguf` and `ml_dtypes`."""

import ml_dtypes
import numpy as np
import pytest

import ggml
import moeq
from models import GGUF_FORMATS, decode, relative_l2

CODEBOOKS = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
WRITABLE = [format for format in moeq.formats() if format not in CODEBOOKS]
E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn

_rng = np.random.RandomState(1)  # whose streams never change
SHAPE = (128, 1024)
DATA = [
    (0.02 * values).astype(np.float32)
    for values in (_rng.normal(size=SHAPE), _rng.standard_t(4, SHAPE), _rng.uniform(-0.5, 1.5, SHAPE))
]
IMPORTANCE = _rng.lognormal(0, 1.5, SHAPE[1]).astype(np.float32)
CASES = [(values, importance) for importance in (None, IMPORTANCE) for values in DATA]

# ggml's errors on CASES. test_the_recorded_errors_are_ggmls holds them to the library.
GGML_ERRORS = {
    "q8_0": [0.00536, 0.00725, 0.004219, 0.005378, 0.007333, 0.004233],
    "q5_0": [0.04272, 0.05761, 0.0334, 0.03663, 0.05248, 0.02771],
    "q5_1": [0.03791, 0.0452, 0.02217, 0.02833, 0.03431, 0.01618],
    "q4_0": [0.08617, 0.1152, 0.06743, 0.07394, 0.1043, 0.05591],
    "q4_1": [0.07846, 0.09349, 0.04587, 0.05844, 0.07082, 0.03344],
    "q2_0": [0.7201, 0.7335, 0.5123, 0.7232, 0.7236, 0.5117],
    "q1_0": [0.6001, 0.7015, 0.5716, 0.5993, 0.7046, 0.5703],
    "q6_k": [0.01781, 0.02276, 0.01494, 0.01528, 0.02047, 0.0126],
    "q5_k": [0.03614, 0.0437, 0.02057, 0.03073, 0.03836, 0.01695],
    "q4_k": [0.07146, 0.0864, 0.04103, 0.05954, 0.07304, 0.03377],
    "q3_k": [0.1508, 0.184, 0.1212, 0.1254, 0.1591, 0.09971],
    "q2_k": [0.2967, 0.3441, 0.1739, 0.2117, 0.2443, 0.1329],
    "tq2_0": [0.8068, 0.8457, 0.5226, 0.8094, 0.8324, 0.522],
    "tq1_0": [0.8068, 0.8457, 0.5226, 0.8094, 0.8324, 0.522],
    "iq4_nl": [0.07625, 0.09293, 0.06364, 0.06632, 0.08241, 0.05535],
    "iq4_xs": [0.07684, 0.09386, 0.06419, 0.06716, 0.08404, 0.05613],
    "mxfp4": [0.1143, 0.1326, 0.1278, 0.1142, 0.1336, 0.1278],
    "nvfp4": [0.1031, 0.09609, 0.1244, 0.1044, 0.09597, 0.1244],
}


def error(got, values, importance):
    weight = 1 if importance is None else np.sqrt(importance)
    return relative_l2(got * weight, values * weight)


def outer_scale(weights):
    return 1 if weights.expert_scales is None else weights.expert_scales[0]


def ggml_errors(format):
    return [error(ggml.decode(ggml.quantize(v, format, i), format, SHAPE), v, i) for v, i in CASES]


@ggml.needed
@pytest.mark.parametrize("format", GGML_ERRORS)
def test_the_recorded_errors_are_ggmls(format):
    assert ggml_errors(format) == pytest.approx(GGML_ERRORS[format], rel=2e-3)


@pytest.mark.parametrize("format", GGML_ERRORS)
def test_the_error_is_no_more_than_ggmls(format):
    for (values, importance), theirs in zip(CASES, GGML_ERRORS[format], strict=True):
        weights = moeq.quantize(values, format, importance)
        assert error(decode(weights.data, format) * outer_scale(weights), values, importance) <= 1.02 * theirs


@ggml.needed
@pytest.mark.parametrize("format", [*GGML_ERRORS, "q8_k", "f8_e4m3"])
def test_ggml_reads_the_bytes(format):
    weights = moeq.quantize(DATA[1], format)
    data = np.ascontiguousarray(weights.data)
    assert np.array_equal(ggml.decode(data, format, SHAPE) * outer_scale(weights), weights.dequantize())
    assert ggml.library().ggml_validate_row_data(ggml.type_of(format), ggml.pointer(data), data.size) & 255


def test_the_sums_of_q8_1_and_q8_k():
    blocks = moeq.quantize(DATA[0], "q8_k").data.reshape(-1, 292)
    assert np.array_equal(blocks[:, 4:260].view(np.int8).reshape(-1, 16, 16).sum(-1), blocks[:, 260:].view(np.int16))
    weights = moeq.quantize(DATA[0], "q8_1")
    sums = weights.data.reshape(-1, 36).view(np.float16)[:, 1]
    assert np.array_equal(sums, weights.dequantize().reshape(-1, 32).sum(-1, np.float64).astype(np.float16))


@pytest.mark.parametrize(
    ("format", "dtype"), [("f32", np.float32), ("f16", np.float16), ("bf16", ml_dtypes.bfloat16), ("f8_e4m3", E4M3)]
)
def test_floats_round_to_nearest(format, dtype):
    values = np.concatenate([DATA[1].ravel() * 100, DATA[1].ravel() / 10, np.arange(-448, 448, 0.25)])[None]
    values = values.astype(np.float32)
    assert np.array_equal(moeq.quantize(values, format).data, values.astype(dtype).view(np.uint8))


@pytest.mark.parametrize(
    ("format", "block", "limit"),
    [
        ("fp8_block", None, 0.027),
        ("fp8_block", (48, 96), 0.027),
        ("fp8_channel", None, 0.027),
        ("mxfp8", None, 0.027),
        ("mxfp4_hf", None, 0.115),
        ("nvfp4_hf", None, 0.085),
        ("int4", None, 0.1),
        ("int4", (1, 32), 0.085),
    ],
)
def test_formats_with_side_scales(format, block, limit):
    values = DATA[0].reshape(2, 64, -1)[:, :50, :928] * np.float32([1e-3, 1e3])[:, None, None]
    weights = moeq.quantize(values, format, block=block)
    assert all(relative_l2(got, want) < limit for got, want in zip(weights.dequantize(), values, strict=True))
    again = moeq.Weights(
        weights.data,
        format,
        values.shape,
        scales=weights.scales,
        block=weights.block,
        expert_scales=weights.expert_scales,
    )
    assert np.array_equal(again.dequantize(), weights.dequantize())


@pytest.mark.parametrize("deviation", [1e-20, 1e-4, 1e-3, 1, 3000, 1e20])
@pytest.mark.parametrize("format", ["f8_e4m3", "fp8_block", "fp8_channel", "mxfp8", "nvfp4", "nvfp4_hf", "mxfp4"])
def test_the_error_does_not_depend_on_the_size_of_the_weights(format, deviation):
    values, x = DATA[0] * np.float32(deviation / 0.02), DATA[1][:5]
    weights = moeq.quantize(values, format)
    limit = 0.03 if "8" in format else 0.09 if format.startswith("nv") else 0.12
    assert relative_l2(weights.dequantize(), values.astype(float)) < limit
    assert relative_l2(moeq.Linear(weights)(x), x @ values.T.astype(float)) < 1.1 * limit


@pytest.mark.parametrize("format", ["nvfp4_hf", "nvfp4", "f8_e4m3", "fp8_block", "fp8_channel"])
@pytest.mark.parametrize("precision", ["auto", "f32"])
@pytest.mark.parametrize(("of_weights", "of_tokens"), [(1e35, 1e-3), (1e-3, 1e35)])
def test_values_near_the_largest_float_give_finite_products(format, precision, of_weights, of_tokens):
    values, x = DATA[0] * np.float32(of_weights * 50), DATA[0][:9] * np.float32(of_tokens * 50)
    weights = moeq.quantize(values, format)
    assert relative_l2(weights.dequantize(), values.astype(float)) < 0.1
    want = x.astype(float) @ weights.dequantize().T
    for count in (1, 9):
        assert relative_l2(moeq.Linear(weights, precision=precision)(x[:count]), want[:count]) < 1e-2


@pytest.mark.parametrize("format", WRITABLE)
def test_threads_and_neighbours_change_nothing(format):
    values = DATA[1].reshape(4, 32, -1)
    importance = np.stack([np.roll(IMPORTANCE, e) for e in range(4)])
    together = moeq.quantize(values, format, importance, threads=3).dequantize()
    assert np.array_equal(together[2], moeq.quantize(values[2], format, importance[2], threads=1).dequantize())


@pytest.mark.parametrize("format", WRITABLE)
def test_zeros_constants_and_tiny_values(format):
    values = np.float32([0, 0.5, -0.5, 1e-42])[:, None].repeat(256, 1)
    for importance in (None, np.zeros(256), np.arange(256) % 2):
        got = moeq.quantize(values, format, None if importance is None else importance.astype(float)).dequantize()
        assert np.abs(got - values).max() < 0.02 and not got[0].any()


@pytest.mark.parametrize("format", ["tq1_0", "tq2_0", "q2_0"])
def test_ternary_weights_are_kept_exactly(format):
    values = np.random.default_rng(1).integers(-1, 2, (8, 512)).astype(np.float32) * 0.375
    assert np.array_equal(moeq.quantize(values, format).dequantize(), values)


@pytest.mark.parametrize("format", WRITABLE)
def test_values_that_cannot_be_held_are_an_error(format):
    values = DATA[0][:6].reshape(2, 3, -1).copy()
    for bad in (np.nan, -np.inf):
        values[1, 2, 70] = bad
        with pytest.raises(ValueError, match=r"expert 1, row 2 have -?(nan|inf) in column 70"):
            moeq.quantize(values, format)
    values[1, 2, 70] = 1e30
    if format in {"int4", "uint5", "uint6", "uint8", *GGUF_FORMATS} - {
        "f32",
        "bf16",
        "q8_k",
        "mxfp4",
        "f8_e4m3",
        "nvfp4",
    }:
        with pytest.raises(ValueError, match=f"row 2 reach 1e\\+30, which is too large for {format}"):
            moeq.quantize(values, format)
    else:
        assert moeq.quantize(values, format).dequantize()[1, 2, 70] == pytest.approx(1e30, rel=0.25)


def test_bad_arguments_are_named():
    for format in CODEBOOKS:
        with pytest.raises(moeq.UnsupportedError, match=f"{format}.*llama-quantize"):
            moeq.quantize(DATA[0], format)
    for arguments, keywords, message in [
        ((DATA[0][:, :100], "q4_k"), {}, "multiple of 256 columns"),
        ((DATA[0][0], "q4_k"), {}, "values has shape"),
        ((DATA[0][:0], "q4_k"), {}, "shape"),
        ((DATA[0], "q4_k", IMPORTANCE[:5]), {}, "importance has shape"),
        ((DATA[0], "q4_k", -IMPORTANCE), {}, "importance has -"),
        ((DATA[0], "q4_k"), {"block": (1, 32)}, "takes no block"),
        ((DATA[0], "mxfp8"), {"block": (1, 64)}, "must be 1 x 32"),
    ]:
        with pytest.raises(ValueError, match=message):
            moeq.quantize(*arguments, **keywords)
    with pytest.raises(ValueError, match="precision is f32"):
        moeq.quantize_activations(DATA[0], "f32")


X = (DATA[1][:24, :512] * np.logspace(-3, 6, 24)[:, None]).astype(np.float32)


def blocks_of(size):
    blocks = X.reshape(len(X), -1, size)
    return blocks, np.abs(blocks).max(-1, keepdims=True)


def nibbles(codes):
    return np.stack([codes & 15, codes >> 4], -1).view(E2M1).reshape(X.shape)


def test_int8_activations():
    blocks, largest = blocks_of(32)
    codes, scales = np.rint(blocks * (127 / largest)), largest[..., 0] / 127
    got = moeq.quantize_activations(X, "int8")
    assert np.array_equal(got.codes, codes.reshape(X.shape)) and np.array_equal(got.scales, scales)
    assert np.array_equal(got.sums, scales * codes.sum(-1)) and got.row_scales is None


def test_fp8_activations():
    blocks, largest = blocks_of(128)
    got = moeq.quantize_activations(X, "fp8")
    assert np.array_equal(got.codes, (blocks * (448 / largest)).astype(E4M3).reshape(X.shape))
    assert np.array_equal(got.scales, largest[..., 0] / 448)
    assert np.array_equal(got.values, got.codes.astype(np.float32) * got.scales.repeat(128, -1))


def test_mxfp4_activations():
    blocks, largest = blocks_of(32)
    scales = np.exp2(np.rint(np.log2(largest.astype(float))) - 2)
    got = moeq.quantize_activations(X, "mxfp4")
    assert np.array_equal(got.scales.astype(float), scales[..., 0])
    assert np.array_equal(nibbles(got.codes), (blocks / scales).astype(E2M1).reshape(X.shape))
    assert np.array_equal(got.values, nibbles(got.codes).astype(float) * scales.repeat(32, -1).reshape(X.shape))


def test_nvfp4_activations_get_the_best_of_five_scales():
    blocks, largest = blocks_of(16)
    got = moeq.quantize_activations(X, "nvfp4")
    assert np.array_equal(got.row_scales, np.abs(X).max(-1) / (6 * 448))
    row = got.row_scales[:, None, None]
    nearest = (largest / 6 / row).astype(E4M3).view(np.uint8).astype(int)
    errors = []
    for offset in range(-2, 3):
        scales = np.clip(nearest + offset, 1, 0x7E).astype(np.uint8).view(E4M3).astype(float) * row
        errors.append(((np.clip(blocks / scales, -6, 6).astype(E2M1) * scales - blocks) ** 2).sum(-1))
    assert np.allclose(
        ((got.values.reshape(blocks.shape) - blocks.astype(float)) ** 2).sum(-1), np.min(errors, 0), 1e-4, 0
    )
    scales = got.scales.astype(np.float32) * got.row_scales[:, None]
    assert np.array_equal(got.values, nibbles(got.codes).astype(np.float32) * scales.repeat(16, -1))


def test_half_precision_activations():
    assert np.array_equal(moeq.quantize_activations(X, "bf16").codes, X.astype(ml_dtypes.bfloat16))
    got = moeq.quantize_activations(X, "f16")
    assert np.abs(X).max() > 65504 and got.row_scales[12] == 1
    assert np.array_equal(got.codes, (X / got.row_scales[:, None]).astype(np.float16))
    assert all(relative_l2(row, want) < 3e-4 for row, want in zip(got.values, X, strict=True))


@pytest.mark.parametrize("precision", ["int8", "fp8", "mxfp4", "nvfp4", "bf16", "f16"])
def test_activations_of_any_shape_and_value(precision):
    x = np.ones((2, 3, 45), np.float32)
    x[0, 0], x[0, 1], x[0, 2, 3] = 0, 1e-40, np.nan
    got = moeq.quantize_activations(x, precision).values
    assert not got[0, 0].any() and np.all(np.abs(got[0, 1]) < 1e-37) and np.isnan(got[0, 2, 3])
    assert np.allclose(got[1], 1)
    assert moeq.quantize_activations(x[:0], precision).values.shape == (0, 3, 45)
