"""Folds: which training rows are barred when each is predicted. A row always bars its own fold.

Near folds bar much the same rows. So the folds are halved again and again into `Branch`es, and a
row that every fold of a branch bars is taken out once for all of them. That keeps the work for
overlapping folds, such as all the futures of a series, close to that of one factorisation.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np


class Reach(NamedTuple):
    """For each of some rows, whether several folds bar it. Both are exact for a single fold.

    Attributes:
        by_all: True only if all of them do.
        by_any: False only if none does.
    """

    by_all: np.ndarray
    by_any: np.ndarray


@dataclass(frozen=True, eq=False)
class Folds(ABC):
    """Rows are named by their positions.

    Attributes:
        number: (n,), each row's fold, below n. Rows of one fold are predicted together.
    """

    # Whether a fold bars all those with higher numbers.
    is_nested: ClassVar[bool] = False
    number: np.ndarray

    @abstractmethod
    def bars(self, predicted: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether each of the rows `predicted` bars the one in `others`. They broadcast."""

    @abstractmethod
    def reach(self, predicted: np.ndarray, others: np.ndarray) -> Reach:
        """Which of the rows `others` are barred by the rows `predicted`."""

    def first_half(self, predicted: np.ndarray) -> np.ndarray:
        """A mask that parts rows of several folds, and keeps each fold and its like together."""
        numbers = self.number[predicted]
        return numbers <= (numbers.min() + numbers.max()) // 2

    def among(self, rows: np.ndarray) -> Self:
        """The same folds for a table of only these rows."""
        _, number = np.unique(self.number[rows], return_inverse=True)
        return replace(self, number=number)

    def trunk(self, predicted: np.ndarray, watched: np.ndarray | None = None) -> "Branch":
        """The branch of all the rows `predicted`. It follows the rows `watched`, by default all."""
        if watched is None:
            watched = np.arange(len(self.number))
        return Branch.of(self, predicted, watched)


@dataclass(frozen=True, eq=False)
class Blocks(Folds):
    """Each fold bars itself alone."""

    def bars(self, predicted: np.ndarray, others: np.ndarray) -> np.ndarray:
        return self.number[predicted] == self.number[others]

    def reach(self, predicted: np.ndarray, others: np.ndarray) -> Reach:
        own = self.number[predicted]
        by_any = np.isin(self.number[others], own)
        return Reach(by_any & (own.min() == own.max()), by_any)


@dataclass(frozen=True, eq=False)
class Futures(Folds):
    """The folds are times, in their order, and each bars itself and all later ones."""

    is_nested = True

    def bars(self, predicted: np.ndarray, others: np.ndarray) -> np.ndarray:
        return self.number[others] >= self.number[predicted]

    def reach(self, predicted: np.ndarray, others: np.ndarray) -> Reach:
        own = self.number[predicted]
        times = self.number[others]
        return Reach(by_all=times >= own.max(), by_any=times >= own.min())


@dataclass(frozen=True, eq=False)
class Discs(Folds):
    """The folds are places, and each bars those within `radius`. `places` (n, k) are the rows'."""

    places: np.ndarray
    radius: float

    def bars(self, predicted: np.ndarray, others: np.ndarray) -> np.ndarray:
        offsets = self.places[others] - self.places[predicted]
        return np.linalg.norm(offsets, axis=-1) <= self.radius

    def reach(self, predicted: np.ndarray, others: np.ndarray) -> Reach:
        """By the triangle inequality, from a ball that holds the predicted rows."""
        own = self.places[predicted]
        centre = (own.min(0) + own.max(0)) / 2
        spread = np.linalg.norm(own - centre, axis=1).max()
        distances = np.linalg.norm(self.places[others] - centre, axis=1)
        return Reach(distances + spread <= self.radius, distances - spread <= self.radius)

    def first_half(self, predicted: np.ndarray) -> np.ndarray:
        own = self.places[predicted]
        along = own[:, np.ptp(own, axis=0).argmax()]
        # The second condition matters if the middle rounds to the upper end.
        return (along <= (along.min() + along.max()) / 2) & (along < along.max())

    def among(self, rows: np.ndarray) -> Self:
        return replace(super().among(rows), places=self.places[rows])


@dataclass(frozen=True, eq=False)
class Branch:
    """Some folds, and what became of the rows that were pending before. All arrays are sorted.

    Attributes:
        predicted: The rows of these folds that are to be predicted.
        dropped: The other rows that all these folds bar.
        pending: The rows that only some of them may bar, and the predicted ones.
    """

    folds: Folds
    predicted: np.ndarray
    dropped: np.ndarray
    pending: np.ndarray

    @classmethod
    def of(cls, folds: Folds, predicted: np.ndarray, pending_before: np.ndarray) -> "Branch":
        reach = folds.reach(predicted, pending_before)
        is_predicted = np.isin(pending_before, predicted, assume_unique=True)
        is_dropped = reach.by_all & ~is_predicted
        is_pending = (reach.by_any | is_predicted) & ~is_dropped
        return cls(folds, predicted, pending_before[is_dropped], pending_before[is_pending])

    @property
    def is_one_fold(self) -> bool:
        """If so, only predicted rows are pending."""
        numbers = self.folds.number[self.predicted]
        return numbers.min() == numbers.max()

    def halves(self) -> list["Branch"]:
        in_first = self.folds.first_half(self.predicted)
        parts = self.predicted[in_first], self.predicted[~in_first]
        return [Branch.of(self.folds, part, self.pending) for part in parts]
