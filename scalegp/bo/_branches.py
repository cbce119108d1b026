"""A space in which some parameters exist only for some values of earlier ones."""

from functools import cached_property

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from scalegp.bo._parameters import Parameter
from scalegp.bo._space import Space


class Branches(Space):
    """An absent parameter rests at one value, so that points in its branch do not differ in it.

    When each is present is learned from numbers X (n, d), in which NaN marks the absent ones.
    """

    def __init__(self, parameters: list[Parameter], X: np.ndarray) -> None:
        super().__init__(parameters)
        self._at_rest = super().snap(self.from_cube(np.full((1, self.width), 0.5)))[0]
        is_present = ~np.isnan(X)
        self._rules: dict[int, tuple[np.ndarray, DecisionTreeClassifier]] = {}
        U = self.encode(X)
        for column in np.flatnonzero(~is_present.all(axis=0)):
            earlier = np.arange(self.width) < column
            # Among a few trials, some range would tell the branches apart by chance.
            for read in (earlier & ~self.is_fine, earlier):
                features = self._features(U, is_present, read)
                tree = DecisionTreeClassifier(random_state=0).fit(features, is_present[:, column])
                if tree.score(features, is_present[:, column]) == 1:
                    self._rules[int(column)] = read, tree
                    break

    def _features(self, U: np.ndarray, is_present: np.ndarray, read: np.ndarray) -> np.ndarray:
        return np.c_[np.zeros(len(U)), np.where(is_present, U, -1)[:, read]]

    def encode(self, X: np.ndarray) -> np.ndarray:
        U = super().encode(X)
        return np.where(np.isnan(U), self._at_rest, U) if np.isnan(U).any() else U

    def snap(self, U: np.ndarray) -> np.ndarray:
        U = super().snap(U)
        is_present = np.ones(U.shape, bool)
        for column, (read, tree) in self._rules.items():
            is_present[:, column] = tree.predict(self._features(U, is_present, read))
        return np.where(is_present, U, self._at_rest)

    @cached_property
    def listed(self) -> np.ndarray | None:
        X = self._combinations()
        return None if X is None else np.unique(self.snap(self.encode(X)), axis=0)
