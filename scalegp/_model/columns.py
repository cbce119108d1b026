"""How a model read each column, and how much each matters."""

import numpy as np

from scalegp._data.columns import NO_LABEL
from scalegp._data.schema import Schema
from scalegp._model.fitted import FittedModel

# So many predictions are made in all, from at least and at most so many rows.
_PREDICTIONS = 6000
_ROWS = (100, 500)
_KINDS = {"number": "a number", "duration": "a duration, in days", "time": "a time, in days"}


def importance(model: FittedModel) -> np.ndarray | None:
    """For each column (d,), the share of the latent mean's variance that it takes part in.

    This is Sobol's total index, by Jansen's (1999) estimate on shuffled training rows. With
    interactions or correlated columns, the shares need not add up to 1. It is None for a plain
    array, and for a model that has neither rows nor a record of it.
    """
    schema, rows = model.schema, model.pseudo.kept_rows
    if rows is None or not (schema.names or schema.encoding):
        return model.record.importance
    n_rows = int(np.clip(_PREDICTIONS // schema.n_columns, *_ROWS))
    chosen = np.random.default_rng(0).permutation(len(rows.y))[:n_rows]
    X = model.scaling.exactly_decoded(rows.X[chosen]).cpu().numpy()
    others = np.roll(X, 1, axis=0)
    owners = np.array([feature.column for feature in schema.features])

    def means(X: np.ndarray) -> np.ndarray:
        if schema.classes is None:
            return model.latent_mean(X)
        return model.in_chunks(lambda points: model.pseudo.latent_marginals(points)[0], X)

    unshuffled = means(X)
    # Shuffling every column at once moves the means by this much, which is twice their variance.
    total = np.square(unshuffled - np.roll(unshuffled, 1, axis=0)).sum()
    moves = [
        np.square(means(np.where(owners == column, others, X)) - unshuffled).sum()
        for column in range(schema.n_columns)
    ]
    # Shuffling one of two related columns leads away from the rows, where the mean may vary more.
    total = max(total, *moves)
    return np.array(moves) / total if total > 0 else np.zeros(len(moves))


def _reading(schema: Schema, place: int) -> str:
    column = schema.column(place)
    if column.kind != "category":
        words = [_KINDS[column.kind]]
    else:
        words = [f"a category of {len(column.levels):,} levels"]
        if NO_LABEL in column.levels:
            words.append("one of them for missing cells")
    if place == schema.time_column:
        words.append("the model's time")
    roles = {feature.role for feature in schema.features if feature.column == place}
    if "straight" in roles:
        words.append("straightened")
    if schema.n_gaps[place]:
        telling = ", which are flagged" if "gap" in roles else ""
        words.append(f"missing in {schema.n_gaps[place]:,} rows{telling}")
    return ", ".join(words)


def describe_columns(schema: Schema, shares: np.ndarray | None) -> list[str]:
    """A line for each column of a table, from the one that matters most."""
    if not (schema.names or schema.encoding):
        return []
    places = range(schema.n_columns)
    lines = [f"{schema.label(place)}: {_reading(schema, place)}" for place in places]
    if shares is None:
        return lines
    order = np.argsort(-shares.round(6), kind="stable")
    return [f"{lines[place]}; importance {shares[place]:.1%}" for place in order]
