import numpy as np
import pytest
import torch
from sklearn import cluster, decomposition, kernel_ridge
from sklearn.datasets import make_circles
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import check_estimator

from scalegp import GPRegressor, load
from scalegp._bases.fourier import FourierDraw
from scalegp.backends import RFF, SVGP, VFE
from scalegp.features import (
    FourierLayer,
    KernelPCA,
    KernelRidge,
    Nystrom,
    RandomFourier,
    SpectralClustering,
    kernel_product,
)
from scalegp.kernels import (
    RBF,
    Cauchy,
    Clusters,
    Deep,
    Laplacian,
    Linear,
    Matern,
    Periodic,
    RationalQuadratic,
)
from scalegp.kernels._kernel import bind_alone
from tests.helpers import assert_agree, held, wavy

X, y = wavy(400, d=3)
METHODS = ["iid", "sobol", "orthogonal", "fastfood"]
LANDMARKS = ["uniform", "stratified", "kmeans", "mixed", "leverage", "greedy", "grid"]
ISOTROPIC = [
    RBF([0.5, 1, 2], 2.0),
    Matern(0.5, 0.7),
    RationalQuadratic(0.5, alpha=0.7) + RBF(0.2),
    Cauchy(0.8) * Matern(1.5, 1.0),
]


def error(features, kernel, rows=X):
    values = features.fit(X, y).transform(rows)
    return values @ values.T - kernel(rows)


def assert_unbiased(draws, expected):
    errors = np.array(draws) @ np.array(draws).mT - expected
    assert (np.abs(errors.mean(0)) < 4 * errors.std(0) / len(draws) ** 0.5 + 1e-12).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kernel", [*ISOTROPIC, Laplacian(0.9), Periodic(0.7, 1.5)], ids=repr)
def test_random_features_are_unbiased(kernel, method):
    if method in ("orthogonal", "fastfood") and kernel not in ISOTROPIC:
        with pytest.raises(ValueError, match="isotropic"):
            RandomFourier(kernel, method=method).fit(X)
        return
    covariance, scaling = bind_alone(kernel, torch.from_numpy(X), None)
    points = scaling.encode(torch.from_numpy(X[:5]))
    draws = (FourierDraw(covariance.spectrum(), 10, method, seed) for seed in range(250))
    assert_unbiased([draw.basis().features(points).numpy() for draw in draws], kernel(X[:5]))


def test_an_odd_number_of_them_is_unbiased_too():
    maps = (RandomFourier(ISOTROPIC[0], 3, method="iid", random_state=seed) for seed in range(250))
    assert_unbiased([features.fit_transform(X[:5]) for features in maps], ISOTROPIC[0](X[:5]))


def test_error_falls_as_the_root_of_the_size_and_faster_when_structured():
    def typical(size, method="iid"):
        maps = (RandomFourier(RBF(1.0), size, method=method, random_state=s) for s in range(40))
        return np.sqrt(np.mean([error(features, RBF(1.0), X[:30]) ** 2 for features in maps]))

    assert typical(32) / typical(2048) == pytest.approx(8, rel=0.25)
    assert max(typical(256, "sobol"), typical(256, "orthogonal")) < 0.7 * typical(256)


@pytest.mark.parametrize("kernel", [Matern(1.5, 0.5), RBF(0.3) + Linear()], ids=repr)
def test_nystrom_on_every_row_is_the_kernel(kernel):
    assert_agree(error(Nystrom(kernel, 1000), kernel), 0, 1e-6)


@pytest.mark.parametrize("method", LANDMARKS)
def test_each_choice_of_landmarks_serves_the_map_and_the_backends(method):
    features = Nystrom(RBF(0.5), 64, landmarks=method)
    assert np.abs(error(features, RBF(0.5))).mean() < 1e-3
    assert len(np.unique(features.landmarks_, axis=0)) == 64
    gp = held(RBF(0.5, 1.0), 0.01, VFE(n_inducing=64, inducing=method)).fit(X, y)
    assert gp.score(X, y) > 0.97
    if method != "stratified":
        assert_agree(gp.backend_.inducing, features.landmarks_, 1e-9)


def test_landmarks_find_what_uniform_ones_miss():
    rows, labels = np.r_[X, [[9, 9, 9]]], np.r_[np.zeros(400), 1]
    for method in ("stratified", "greedy"):
        assert Nystrom(RBF(1.0), 30, landmarks=method).fit(rows, labels).landmarks_.max() > 8


@pytest.mark.parametrize("method", METHODS)
def test_the_rff_backend_is_ridge_regression_on_the_same_features(method):
    gp = held(RBF(0.5, 1.0), 0.1, RFF(n_features=40, method=method)).fit(X, y)
    ridge = KernelRidge(RBF(0.5, 1.0), alpha=0.1, features=RandomFourier(None, 40, method=method))
    assert_agree(ridge.fit(X, y).predict(X), gp.predict(X), 1e-8)


def test_exact_ridge_equals_scikit_learns():
    Y, peer = np.c_[y, X[:, 0]], kernel_ridge.KernelRidge(alpha=0.3, kernel="rbf", gamma=2)
    assert_agree(
        KernelRidge(RBF(0.5), alpha=0.3).fit(X, Y).predict(X + 0.1),
        peer.fit(X, Y).predict(X + 0.1),
        1e-9,
    )


def test_falkon_equals_the_direct_solve_in_few_iterations():
    rows, targets = wavy(2500, d=3)
    direct, falkon = (
        KernelRidge(
            Matern(2.5, 0.5), alpha=0.01, features=Nystrom(None, 150), solver=solver, tol=1e-11
        ).fit(rows, targets)
        for solver in ("direct", "falkon")
    )
    assert_agree(falkon.predict(X), direct.predict(X), 1e-6)
    assert falkon.n_iter_ < 40


def test_blocked_product(rng):
    B, V, kernel = (
        rng.uniform(size=(5000, 3)),
        rng.normal(size=(5000, 2)),
        Matern(0.5, 0.3) + Linear(),
    )
    assert_agree(kernel_product(kernel, X, B, V), kernel(X, B) @ V, 1e-8)


@pytest.mark.parametrize("features", ["exact", Nystrom(None, 150)])
def test_pca_and_clustering_agree_with_scikit_learn(features):
    scores = KernelPCA(RBF([0.5, 1, 2]), 3, features=features).fit_transform(X)
    expected = decomposition.KernelPCA(3, kernel="rbf", gamma=0.5).fit_transform(X / [0.5, 1, 2])
    assert_agree(np.abs(scores), np.abs(expected), 1e-5)
    rings = make_circles(500, noise=0.05, factor=0.4, random_state=0)[0]
    ours = SpectralClustering(RBF(0.1), 2, features=features).fit(rings)
    theirs = cluster.SpectralClustering(2, gamma=50, random_state=0).fit_predict(rings)
    assert adjusted_rand_score(ours.labels_, theirs) == 1
    assert (ours.predict(rings) == ours.labels_).all()


@pytest.mark.parametrize(
    "estimator",
    [
        RandomFourier(n_features=31),
        Nystrom(n_features=20),
        KernelRidge(),
        KernelRidge(features=Nystrom(n_features=60), solver="falkon"),
        KernelPCA(),
        SpectralClustering(n_clusters=2),
    ],
    ids=repr,
)
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35


def test_layer_starts_at_the_kernel_and_has_true_gradients():
    layer, points = FourierLayer(3, 2048, RBF(0.7)).double(), torch.from_numpy(X[:20])
    values = layer(points).detach()
    assert_agree(values @ values.T, RBF(0.7)(X[:20]), 0.02)
    layer = FourierLayer(3, 6).double()

    def output(frequencies):
        return torch.func.functional_call(layer, {"frequencies": frequencies}, points)

    assert torch.autograd.gradcheck(output, layer.frequencies)
    assert [name for name, _ in layer.named_parameters()] == ["frequencies"]


def network(activation=torch.nn.Tanh):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 16), activation(), torch.nn.Linear(16, 2))


def test_a_deep_kernel_learns_a_step_and_loads_given_its_network(rng, tmp_path):
    rows = rng.normal(size=(2000, 4))
    targets = np.sign(rows.sum(1)) + 0.05 * rng.standard_normal(2000)
    given, backend = network(), SVGP(n_inducing=20, batch_size=500)
    deep, plain = (
        GPRegressor(k, backend=backend).fit(rows[:1500], targets[:1500])
        for k in (Deep(given), RBF())
    )
    errors = [gp.evaluate(rows[1500:], targets[1500:]).mae for gp in (deep, plain)]
    assert errors[0] < 0.5 * errors[1]
    assert torch.equal(given[0].weight, network()[0].weight)
    deep.save(tmp_path / "model.sgp")
    loaded = load(tmp_path / "model.sgp", kernel=Deep(network()))
    assert_agree(loaded.predict(rows, True), deep.predict(rows, True), 1e-10)
    for wrong in (None, Deep(network(torch.nn.ReLU))):
        with pytest.raises(ValueError, match=r"kernel=\.\.\..*Tanh"):
            load(tmp_path / "model.sgp", kernel=wrong)


def test_beside_clusters_a_network_reads_each_point_at_its_centre(rng):
    centres, deep = rng.normal(size=(3, 4)), Deep(network(), RBF(1.0, 1.0))
    jitter = rng.normal(0, 0.01, (3, 4))
    found = (deep + Clusters(centres, 0.1, 2.0))(np.r_[centres + jitter, centres - jitter])
    assert_agree(found[:3, 3:], deep(centres) + 2 * np.eye(3), 1e-9)
