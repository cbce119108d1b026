"""Opening a posterior that may be one of pools."""

from scalegp._data.pools import Pools
from scalegp._data.rows import Batch
from scalegp.backends._base import Backend
from scalegp.backends._pooling.posterior import PooledPosterior
from scalegp.backends._pooling.streamed import StreamedPosterior
from scalegp.backends._posterior import Posterior, State
from scalegp.backends._prior import Prior


def restored(backend: Backend, prior: Prior, state: State) -> Posterior:
    """The posterior whose `state()` this was."""
    state = dict(state)
    pools, cells = state.pop("pools", None), state.pop("cells", None)
    inner = backend._restore(prior, state)
    if pools is not None:
        return PooledPosterior(inner, Pools(Batch(**pools["rows"]), pools["cell_width"]))
    return inner if cells is None else StreamedPosterior.restore(inner, cells)
