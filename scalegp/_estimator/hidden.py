"""A constructor's argument that is no attribute.

Scikit-learn takes whatever has an attribute `transform` for a transformer, and calls it.
"""

from types import SimpleNamespace
from typing import Any

from sklearn.base import BaseEstimator


class HiddenArgument:
    """It can be set as ever, and is kept in the object's `vars`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, estimator: object, value: Any) -> None:
        vars(estimator)[self._name] = value

    def __get__(self, estimator: object, owner: type) -> Any:
        raise AttributeError(
            f"{owner.__name__} is not a transformer. For its argument, read "
            f'get_params()["{self._name}"], or after a fit {self._name}_.'
        )


def params_with_hidden(estimator: BaseEstimator, deep: bool) -> dict[str, Any]:
    """`get_params`, read from the object's `vars`."""
    in_plain_view = SimpleNamespace(**vars(estimator), _get_param_names=estimator._get_param_names)
    return BaseEstimator.get_params(in_plain_view, deep)
