"""A `FittedModel` as the named contents of a model file. `docs/file-format.md` lists them."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from scalegp._model.fitted import FitRecord, FittedModel
from scalegp._model.preparation import with_features
from scalegp._model.staleness import Watch
from scalegp._runtime.devices import CPU
from scalegp._search.local_scale import LocalScale
from scalegp._table.encoding import Gaps
from scalegp._table.scaling import Extent, Scaling, TargetTransform, Warp
from scalegp._table.schema import Schema
from scalegp._table.trend import Trend
from scalegp._validation.calibration import Calibration
from scalegp.backends._problem import Prior
from scalegp.backends._pseudo_observations import PseudoObservations


def state_of(model: FittedModel) -> dict[str, Any]:
    prior = model.prior
    return {
        "schema": asdict(model.schema),
        "inputs": {"centre": model.scaling.centre, "scale": model.scaling.scale},
        "target": asdict(model.target),
        "trend": asdict(prior.trend),
        "kernel": prior.kernel,
        "noise": model.noise,
        "likelihood": model.likelihood,
        "backend": model.backend,
        "pseudo": model.pseudo.state(),
        "extent": asdict(model.extent),
        "record": asdict(model.saved_record),
        "mean_noise_var": model.mean_noise_var,
        "has_exposure": model.has_exposure,
        "calibration": None if model.calibration is None else asdict(model.calibration),
        "watch": None if model.watch is None else model.watch.state(),
        "local": None if model.local is None else asdict(model.local),
        "transform": None if model.warp is None else model.warp.name,
        "log_jacobian": model.log_jacobian,
        "gaps": None if model.gaps is None else asdict(model.gaps),
    }


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value


def scaling_from(inputs: dict[str, Tensor], schema: Schema, device: torch.device) -> Scaling:
    """From its centre and scale. It leaves y as it is."""
    columns = schema.geographic, schema.names
    scaling = Scaling(inputs["centre"], inputs["scale"], TargetTransform(), *columns, device)
    return with_features(scaling, schema)


def model_from(state: dict[str, Any], device: torch.device) -> FittedModel:
    device = device if state["backend"]._takes_gpu else CPU
    schema = Schema.restore(state["schema"])
    scaling = scaling_from(state["inputs"], schema, device)
    scaling = replace(scaling, target=TargetTransform(**state["target"]))
    prior = Prior.held(state["kernel"], state["noise"], Trend(**state["trend"]), scaling)
    backend, calibration, watch = state["backend"], state["calibration"], state["watch"]
    return FittedModel(
        schema=schema,
        pseudo=PseudoObservations.restore(
            backend, prior, state["likelihood"], moved(state["pseudo"], device)
        ),
        backend=backend,
        extent=Extent(**state["extent"]),
        record=FitRecord.restore(state["record"]),
        mean_noise_var=state["mean_noise_var"],
        has_exposure=state["has_exposure"],
        calibration=None if calibration is None else Calibration(**calibration),
        watch=None if watch is None else Watch(**watch),
        local=None if state["local"] is None else LocalScale.restore(state["local"]),
        warp=Warp.named(state["transform"]),
        log_jacobian=state["log_jacobian"],
        gaps=None if state["gaps"] is None else Gaps(**state["gaps"]),
    )
