"""Quadrature for many densities at once, each with one peak whose place and width are unknown.

A search finds the peak. The nodes are then `peak + width * sinh(u)` for evenly spaced u, which lie
close together near it and reach far into any tail. No row's result depends on another's.
"""

from collections.abc import Callable

import numpy as np

# Takes points (n, m) to the logs of n densities there, up to a constant for each.
LogDensities = Callable[[np.ndarray], np.ndarray]

_COARSE_STEP = 1.0
_BISECTIONS = 8
# In nats: where the width is measured, and where nothing is left.
_FALLS = np.array([0.5, 30.0, 0.5, 30.0])
_SIDES = np.array([-1.0, -1.0, 1.0, 1.0])
_GOLDEN = 0.382


def find_peaks(
    logs: LogDensities, start: np.ndarray, scale: np.ndarray, reach: float, are_whole: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The peaks (n,) within `scale * sinh(reach)` of `start`, and the logs there."""
    snap = np.rint if are_whole else np.asarray
    offsets = np.sinh(np.arange(-reach, reach + _COARSE_STEP / 2, _COARSE_STEP))
    coarse = snap(start[:, None] + scale[:, None] * offsets)
    values = logs(coarse)
    rows, place = np.arange(len(start)), values.argmax(1)
    best, height = coarse[rows, place], values[rows, place]
    # Rounding may have merged neighbours.
    low = np.minimum(coarse[rows, (place - 1).clip(0)], best - are_whole)
    high = np.maximum(coarse[rows, (place + 1).clip(max=len(offsets) - 1)], best + are_whole)
    for _ in range(int(reach) + 14):
        is_right = high - best > best - low
        step = _GOLDEN * np.where(is_right, high - best, low - best)
        probe = best + (np.sign(step) * np.ceil(np.abs(step)) if are_whole else step)
        value = logs(probe[:, None])[:, 0]
        is_better = value > height
        dropped = np.where(is_better, best, probe)
        low = np.where(is_right == is_better, dropped, low)
        high = np.where(is_right != is_better, dropped, high)
        best, height = np.where(is_better, probe, best), np.where(is_better, value, height)
    return best, height


def spreads(
    logs: LogDensities, peak: np.ndarray, height: np.ndarray, least: np.ndarray, most: np.ndarray
) -> np.ndarray:
    """(n, 4): to the left and then to the right of each peak, its width and its whole reach."""
    near, far = (np.repeat(np.log(end)[:, None], len(_SIDES), 1) for end in (least, most))
    for _ in range(_BISECTIONS):
        middle = (near + far) / 2
        has_fallen = logs(peak[:, None] + _SIDES * np.exp(middle)) < height[:, None] - _FALLS
        near, far = np.where(has_fallen, near, middle), np.where(has_fallen, middle, far)
    return np.exp(far)


def rule_about(peak: np.ndarray, spread: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights (n, count), from the `spreads` of each peak."""
    width = np.minimum(spread[:, 0], spread[:, 2])
    first, last = -np.arcsinh(spread[:, 1] / width), np.arcsinh(spread[:, 3] / width)
    u, step = np.linspace(first, last, count, retstep=True, axis=1)
    return peak[:, None] + width[:, None] * np.sinh(u), (width * step)[:, None] * np.cosh(u)
