"""A slider's path as a polyline, measured by arc length as the game measures it."""

import itertools

import numpy as np


def polyline(kind: str, controls: np.ndarray) -> np.ndarray:
    """(n, 2) points along the whole curve of kind L, P, C or B. Never fewer than two."""
    controls = np.asarray(controls, np.float64)
    if kind == "L" or len(controls) < 3:
        return np.concatenate([controls[:1], controls])
    if kind == "P" and len(controls) == 3 and (arc := _arc(*controls)) is not None:
        return arc
    if kind == "C":
        padded = np.concatenate([controls[:1], controls, 2 * controls[-1:] - controls[-2:-1]])
        spans = (padded[i : i + 4] for i in range(len(controls) - 1))
        return np.concatenate([_bezier(np.array([b, b + (c - a) / 6, c - (d - b) / 6, c])) for a, b, c, d in spans])
    corners = np.flatnonzero((controls[1:] == controls[:-1]).all(axis=1)) + 1  # a repeated point starts a new curve
    return np.concatenate([_bezier(controls[a:b]) for a, b in itertools.pairwise([0, *corners, len(controls)])])


def _bezier(controls: np.ndarray) -> np.ndarray:
    t = np.linspace(0, 1, 2 if len(controls) < 3 else 64)[:, None, None]
    points = np.broadcast_to(controls, (len(t), *controls.shape))
    while points.shape[1] > 1:  # de Casteljau
        points = (1 - t) * points[:, :-1] + t * points[:, 1:]
    return points[:, 0]


def _arc(*controls: np.ndarray) -> np.ndarray | None:
    """None if the three points are collinear."""
    a, b, c = (complex(*point) for point in controls)
    turn = ((b - a).conjugate() * (c - a)).imag
    if abs(turn) < 1e-3:
        return None
    centre = a + (abs(b - a) ** 2 * (c - a) - abs(c - a) ** 2 * (b - a)) / (2j * turn)
    sweep = np.sign(turn) * (np.sign(turn) * np.angle((c - centre) / (a - centre)) % (2 * np.pi))
    points = centre + (a - centre) * np.exp(1j * np.linspace(0, sweep, 128))
    return np.stack([points.real, points.imag], axis=1)


def _arc_lengths(line: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.linalg.norm(np.diff(line, axis=0), axis=1).cumsum()])


def position_at(line: np.ndarray, length: float) -> np.ndarray:
    """Past its end, a path goes straight on."""
    along = _arc_lengths(line)
    if length > along[-1] > 1e-6:
        before = line[np.flatnonzero(along < along[-1] - 1e-9)[-1]]
        return line[-1] + (line[-1] - before) / np.linalg.norm(line[-1] - before) * (length - along[-1])
    return np.array([np.interp(length, along, line[:, axis]) for axis in (0, 1)])


def length_to(line: np.ndarray, target: np.ndarray, usual: float) -> float:
    """The length at which the path comes closest to `target`. Near ties, as on a loop, go towards `usual`."""
    along = _arc_lengths(line)
    lengths = np.linspace(0, along[-1], int(min(2 * along[-1], 20_000)) + 2)
    misses = np.hypot(*(np.interp(lengths, along, line[:, axis]) - target[axis] for axis in (0, 1)))
    if np.linalg.norm(position_at(line, usual) - target) <= misses.min() + 0.25:
        return usual
    close = lengths[misses <= misses.min() + 0.25]
    return float(close[np.abs(close - usual).argmin()])
