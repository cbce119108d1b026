"""A merge or shuffle reorders rows at each computation, which must never part X from y."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from scalegp.kernels import Matern
from tests.helpers import assert_agree, held, small, wavy

X, y = wavy(3000)
TABLE = pd.DataFrame({"id": range(3000), "a": X[:, 0], "b": X[:, 1], "y": y, "v": X[:, 1] / 50})
POINTS = TABLE[["a", "b"]][:20]


def scattered(columns, parts):
    return dd.from_pandas(TABLE[columns].sample(frac=1, random_state=parts), parts, sort=False)


REORDERED = {
    "merge": lambda: scattered(["id", "a", "b"], 5).merge(scattered(["id", "y", "v"], 4), on="id"),
    "shuffle": lambda: scattered(list(TABLE), 5).shuffle("id"),
    "set_index": lambda: scattered(list(TABLE), 5).set_index("id"),
}


@pytest.fixture(autouse=True)
def threads():
    with dask.config.set({"scheduler": "threads", "dataframe.shuffle.method": "disk"}):
        yield


def model():
    return held(Matern(1.5, 0.5, 1.0), 0.01, small("vfe").set_params(inducing=POINTS))


@pytest.mark.parametrize("step", REORDERED)
def test_columns_of_one_frame_stay_together(step):
    frame = REORDERED[step]()
    gp = model().fit(frame[["a", "b"]], frame.y, noise_var=frame.v)
    expected = model().fit(TABLE[["a", "b"]], TABLE.y, noise_var=TABLE.v)
    assert_agree(gp.predict(POINTS, True), expected.predict(POINTS, True), 1e-7)
    report = gp.evaluate(frame[["a", "b"]], 1.0 * frame.y, noise_var=0.01)
    assert report.nll == pytest.approx(gp.evaluate(TABLE[["a", "b"]], y, noise_var=0.01).nll)


def test_rows_that_cannot_be_paired_are_refused_until_persisted():
    frame = REORDERED["merge"]()
    inputs = frame[["a", "b"]]
    for pair in ((inputs.to_dask_array(), frame.y.to_dask_array()), (inputs, y)):
        with pytest.raises(ValueError, match=r"cannot be paired.*persist\(\)"):
            model().fit(*pair)
    kept = frame.persist()
    gp = model().fit(kept[["a", "b"]], kept.y.to_dask_array())
    assert gp.score(TABLE[["a", "b"]], y) > 0.97
    with pytest.raises(ValueError, match=r"no fixed order.*persist\(\)"):
        gp.evaluate(inputs, frame.y, groups=np.arange(3000) % 2)
    with pytest.warns(UserWarning, match=r"will not line up.*persist\(\)"):
        gp.predict(inputs)


def test_slices_of_one_array_need_no_persisting():
    table = REORDERED["shuffle"]()[["a", "b", "y"]].to_dask_array(lengths=True)
    gp = held(Matern(1.5, 0.5, 1.0), 0.01, small("rff"))
    assert gp.fit(table[:, :2], table[:, 2]).score(X, y) > 0.97
