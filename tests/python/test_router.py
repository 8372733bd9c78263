import numpy as np
import pytest

import moeq
from models import softmax

SCORES = {
    "softmax": softmax,
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "sqrt_softplus": lambda z: np.sqrt(np.logaddexp(0, z)),
}


@pytest.mark.parametrize("scoring", SCORES)
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("biased", [True, False])
@pytest.mark.parametrize("group_scoring", [None, "top2_sum", "max"])
def test_matches_numpy(scoring, normalize, biased, group_scoring):
    rng = np.random.default_rng(1)
    logits = rng.normal(size=(100, 160)).astype(np.float32)
    bias = rng.normal(0, 0.05, 160).astype(np.float32) if biased else None

    scores = SCORES[scoring](logits.astype(np.float64))
    keys = scores + (bias if biased else 0)
    grouping = {}
    if group_scoring:
        grouping = {"groups": 8, "top_groups": 3, "group_scoring": group_scoring}
        leaders = np.sort(keys.reshape(100, 8, 20))[..., -2 if group_scoring == "top2_sum" else -1 :].sum(-1)
        keys[(leaders < np.sort(leaders)[:, [-3]]).repeat(20, 1)] = -np.inf
    want_ids = np.argsort(-keys, kind="stable")[:, :6]
    want = np.take_along_axis(scores, want_ids, -1)
    want *= 2.5 / (want.sum(-1, keepdims=True) if normalize else 1)

    ids, weights = moeq.Router(6, scoring=scoring, normalize=normalize, bias=bias, scale=2.5, **grouping)(logits)
    assert ids.dtype == np.int32
    assert np.array_equal(ids, want_ids)
    np.testing.assert_allclose(weights, want, rtol=1e-6)


def test_takes_leading_axes_halves_and_out():
    logits = np.tile(np.arange(4, dtype=np.float16), (2, 3, 1))
    out = np.empty((2, 3, 1), np.int64), np.empty((2, 3, 1), np.float16)
    ids, weights = moeq.Router(1)(logits, out=out)
    assert ids is out[0] and weights is out[1]
    assert (ids == 3).all() and (weights == 1).all()
