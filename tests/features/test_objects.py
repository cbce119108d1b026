"""Nyström features of any objects, and the CUR decomposition."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from scalegp.features import Nystrom, cur

WORDS = ["".join(row) for row in np.random.default_rng(0).choice(list("ACGT"), (120, 9))]


def shared_pairs(first, second):
    return sum(first[i : i + 2] == second[j : j + 2] for i in range(8) for j in range(8))


def matrix(left, right):
    return np.array([[shared_pairs(one, other) for other in right] for one in left])


@pytest.mark.parametrize("landmarks", ["greedy", "uniform", WORDS[:7]])
def test_features_of_strings_follow_the_dense_formula(landmarks):
    nystrom = Nystrom(shared_pairs, 7, landmarks=landmarks).fit(WORDS[:80])
    cross, inner = matrix(WORDS, nystrom.landmarks_), matrix(*[nystrom.landmarks_] * 2)
    features = nystrom.transform(WORDS)
    assert features.shape == (120, 7)
    np.testing.assert_allclose(
        features @ features.T, cross @ np.linalg.solve(inner, cross.T), 0, 1e-9
    )


def test_it_stops_at_the_rank_and_serves_a_pipeline():
    labels = ["AC" in word for word in WORDS]
    pipeline = make_pipeline(Nystrom(shared_pairs), LogisticRegression(C=100))
    assert pipeline.fit(pd.Series(WORDS[:80]), labels[:80]).score(WORDS[80:], labels[80:]) > 0.95
    assert len(pipeline[0].get_feature_names_out()) == 16


def test_objects_of_any_shape():
    sets = [{1, 2}, {2, 3, 4}, {5}]
    features = Nystrom(lambda a, b: len(a & b)).fit_transform(sets)
    np.testing.assert_allclose(features @ features.T, [[2, 1, 0], [1, 3, 0], [0, 0, 1]], 0, 1e-12)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda a, b: a != b, "semi-definite"),
        (lambda a, b: 1 + (a != b), "semi-definite"),
        (lambda a, b: np.nan, "finite"),
    ],
)
def test_a_function_that_is_no_kernel_is_refused(function, words):
    with pytest.raises(ValueError, match=words):
        Nystrom(function).fit(WORDS)


@pytest.mark.parametrize("kind", [np.array, sparse.csc_array, pd.DataFrame])
def test_cur_is_near_the_truncated_svd_despite_copied_columns(kind, rng):
    A = rng.normal(size=(60, 5)) @ rng.normal(size=(5, 30)) + 0.01 * rng.normal(size=(60, 30))
    A[:, :6] = 9 * A[:, :1]
    C, U, R = found = cur(kind(A), 5)
    assert (A[:, found.columns] == C).all()
    assert (A[found.rows] == R).all()
    assert np.linalg.norm(A - C @ U @ R) < 3 * np.linalg.norm(np.linalg.svd(A)[1][5:])
    with pytest.raises(ValueError, match="at most 30"):
        cur(A, 31)
