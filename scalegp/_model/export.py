"""A fitted model as an ONNX file, recorded from `FittedModel.predictive` itself.

The record is of one block of rows, and the file scans its input block by block. So it takes any
number of rows in bounded memory. Only the steps that branch on the rows' values are restated here.
"""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp import __version__
from scalegp._model.fitted import FittedModel
from scalegp._model.state import model_from, state_of
from scalegp._numerics.parameters import as_tensor
from scalegp._numerics.tracing import Traced, Tree, recorded
from scalegp._runtime.arguments import needing
from scalegp._runtime.devices import CPU
from scalegp._runtime.files import PathLike, check_writable, replacing
from scalegp._table.columns import NO_LABEL, label_of
from scalegp._table.encoding import N_STAND_INS, normal_design
from scalegp._table.schema import Schema

_BACKENDS = ("exact", "svgp", "vfe", "fitc", "rff")
_BLOCK_ROWS = 8
_OPSET = 18
# A file holds at most 2 GB, and the exact GP's factor has n^2 numbers.
_MOST_WEIGHTS = 15_000
_CHECKED_ROWS = 50
_TOLERANCE = 1e-5
_MEANINGS = {
    "number": "the number",
    "duration": "days",
    "time": "days since 1970-01-01, in UTC if the times have a zone",
    "category": "the position of its level, from 0; or -1 for a new level",
}
_SCAN = f"""
<ir_version: 8, opset_import: ["" : {_OPSET}]>
scalegp (double[n, WIDTH] X) => (double[n] mean, double[n] std)
<int64[1] zero = {{0}}, int64[1] flat = {{-1}}, int64[1] size = {{{_BLOCK_ROWS}}},
 int64[3] shape = {{-1, {_BLOCK_ROWS}, WIDTH}}>
{{
    count = Shape <end = 1> (X)
    before = Mul(count, flat)
    spare = Mod(before, size)
    least = Sub(size, count)
    added = Max(spare, least)
    pads = Concat <axis = 0> (zero, zero, added, zero)
    padded = Pad(X, pads)
    blocks = Reshape(padded, shape)
    means, stds = Scan <num_scan_inputs = 1> (blocks)
    all_means = Reshape(means, flat)
    all_stds = Reshape(stds, flat)
    mean = Slice(all_means, zero, count)
    std = Slice(all_stds, zero, count)
}}
"""


class _Block(FittedModel):
    """The model at one block of traced features `X`, any of which may be a gap."""

    X: Any

    @cached_property
    def _imputed(self) -> Any:
        """X filled, and then its sigma points, as `Gaps` gives them: (1 + N_STAND_INS, n, D).

        With the precision of the gaps as U U' for an upper U, their covariance has the lower root
        U^-T. ONNX has no factorisation, so that is found by elimination, from the last column.
        """
        gaps, is_gap = self.imputer, np.isnan(self.X)
        mask, eye = is_gap.astype(float), np.eye(self.X.shape[1])
        rest = mask[:, :, None] * (gaps.precision - eye) * mask[:, None] + eye
        # Each row is that of the precision, and then of the identity.
        rest = np.concatenate([rest, 0 * rest + eye], 2)
        rows = []
        for last in reversed(range(len(eye))):
            row = rest[:, last, None]
            rows.append(row / np.sqrt(row[..., last, None]))
            rest = rest - rows[-1][:, 0, : len(eye), None] * rows[-1]
        root = np.concatenate(rows[::-1], 1)[:, :, len(eye) :]
        pull = mask * (np.nan_to_num((self.X - gaps.centre) / gaps.scale) @ gaps.precision)
        mean = -(root * pull[:, None]).sum(2)[:, None] @ root
        design = np.vstack([0 * eye[0], normal_design(len(eye))])
        z = (mean + gaps.spread * (design @ root)).swapaxes(0, 1)
        return np.where(is_gap, (gaps.centre + gaps.scale * z).clip(*gaps.ranges), self.X)

    def filled(self, X: Any) -> Any:
        return self._imputed[0] if self.schema.takes_gaps else X

    def in_chunks(self, function: Callable[[Tensor], Tensor], X: Any, verbose: Any = False) -> Any:
        return Traced(function(self.scaling.encode(X.tensor)))

    def coordinates(self, X: Any) -> Any:
        return self.in_chunks(self.prior.covariance.coordinates, self.filled(X))

    def imputation_variance(self, X: Any, mean: Any, mean_at: Any = None) -> Any:
        if not self.schema.takes_gaps:
            return 0.0
        means = self.latent_mean(self._imputed[1:].reshape(-1, X.shape[1]))
        return self.imputer.variance(X, means.reshape(N_STAND_INS, -1), mean)


def _moments(model: FittedModel, cells: Tensor) -> tuple[Any, Any]:
    block = _Block(**{field.name: getattr(model, field.name) for field in fields(model)})
    vars(block)["imputer"] = model.imputer
    if model.local is not None:
        sizes: Any = Traced(model.local.errors.sizes)
        errors = replace(model.local.errors, sizes=sizes)
        vars(errors)["_tree"] = Tree(errors.points)
        vars(block)["local"] = replace(model.local, errors=errors)
    vars(block)["X"] = model.schema.features_of(Traced(cells))
    found = block.predictive(block.X, {})
    return found.mean, found.std


def _probes(model: FittedModel) -> np.ndarray:
    """Cells (n, d) from all over the rows' box, and with gaps if it takes them."""
    schema, rng = model.schema, np.random.default_rng(0)
    low, high = model.extent.ranges(schema.n_columns)[:-1].T
    cells = rng.uniform(low, high, (_CHECKED_ROWS, schema.n_columns))
    for place in schema.of_kind("category"):
        cells[:, place] = rng.integers(len(schema.column(place).levels), size=len(cells))
    if schema.takes_gaps:
        may_lack = cells[:, 2 * schema.geographic :]
        may_lack[rng.random(may_lack.shape) < 0.1] = np.nan
    return cells


def _listed(levels: tuple[str, ...]) -> list[Any]:
    """As numbers if they all are, and none is written in a way of its own, as "007" is."""
    try:
        values = [label if label == NO_LABEL else json.loads(label) for label in levels]
    except ValueError:
        return list(levels)
    are_numbers = all(
        label == NO_LABEL or (type(value) in (int, float) and label_of(value) == label)
        for label, value in zip(levels, values, strict=True)
    )
    return values if are_numbers else list(levels)


def _described(schema: Schema) -> dict[str, str]:
    columns = [
        {"name": schema.label(place), "kind": one.kind, "value": _MEANINGS[one.kind]}
        | ({"levels": _listed(one.levels)} if one.kind == "category" else {})
        for place, one in enumerate(schema.readers)
    ]
    gaps = "NaN marks a gap" if schema.takes_gaps else "not allowed"
    return {"columns": json.dumps(columns), "gaps": gaps, "written_by": f"scalegp {__version__}"}


@contextmanager
def _quietly() -> Iterator[None]:
    """Torch's exporter talks of its own deprecations, and of torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _contents(model: FittedModel, example: Tensor) -> bytes:
    import onnx

    with _quietly():
        module = recorded(partial(_moments, model), example)
        # Its optimiser takes a tiny term for 0.
        program: Any = torch.onnx.export(
            module, (example,), dynamo=True, opset_version=_OPSET, verbose=False, optimize=False
        )
    body = onnx.compose.add_prefix_graph(program.model_proto.graph, "block.", inplace=True)
    # These name the exporting machine's source files.
    for part in (body, *body.node, *body.value_info, *body.input, *body.output):
        part.ClearField("metadata_props")
    whole = onnx.parser.parse_model(_SCAN.replace("WIDTH", str(example.shape[1])))
    scan = next(node for node in whole.graph.node if node.op_type == "Scan")
    scan.attribute.append(onnx.helper.make_attribute("body", body))
    onnx.helper.set_model_props(whole, _described(model.schema))
    return whole.SerializeToString()


def export(model: FittedModel, path: PathLike) -> None:
    """The file is written only if it predicts as the model does."""
    if model.backend.name not in _BACKENDS or model.posterior.width > _MOST_WEIGHTS:
        raise ValueError(
            f'This model, on backend="{model.backend.name}", cannot be exported. Fit it with '
            f'backend="exact", up to {_MOST_WEIGHTS:,} rows, or "svgp", "vfe", "fitc" or "rff".'
        )
    check_writable(path)
    with needing("onnx"):
        import onnxruntime
        import onnxscript  # noqa: F401  (torch's exporter needs it)

    if model.scaling.device != CPU:
        model = model_from(state_of(model), CPU)
    cells = _probes(model)
    expected = model.predictive(model.schema.features_of(cells), {})
    try:
        contents = _contents(model, as_tensor(cells[:_BLOCK_ROWS]))
        session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
        found = session.run(None, {"X": cells})
    except Exception as error:  # the runtime's errors have no narrower base
        raise ValueError(
            "ONNX cannot express a part of this model, such as a cycle that follows a time zone, a "
            "Matern of unusual nu, a calibration of counts, or outside code. Fit without it, or "
            "serve the file from save()."
        ) from error
    allowed = _TOLERANCE * (abs(expected.mean) + expected.std + expected.mean.std())
    if not (abs(np.array(found) - [expected.mean, expected.std]) <= allowed).all():
        raise ValueError(
            "The ONNX file would not predict as this model does, so it was not written. If the "
            "noise is almost 0, fit with a larger noise=. Or serve the file that save() writes."
        )
    with replacing(path) as temporary:
        temporary.write_bytes(contents)
