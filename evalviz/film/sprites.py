"""Keeps sprites that a game draws in turns, without smearing those that merely move."""

import functools
from collections.abc import Sequence

import numpy as np

CYCLE = 4  # Pacman draws each ghost once in four frames
HISTORY = 2 * CYCLE
CELL = 8


@functools.cache
def _grid(height: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pixel's cell, the steps to the cells around one, and a table of cell by colour."""
    columns = width // CELL + 3
    rows, across = np.indices((height, width)) // CELL + 1
    around = np.array([down * columns + right for down in (-1, 0, 1) for right in (-1, 0, 1)])
    marks = np.zeros((height // CELL + 3) * columns * 256, bool)
    return (rows * columns + across).ravel() * 256, around * 256, marks


def merge(frames: Sequence[np.ndarray]) -> np.ndarray:
    """The newest of `frames` (palette indices, oldest first), with what it happens to leave out.

    A pixel of an earlier frame is kept if its colour is the rarer one, which tells sprite from
    ground on dark and light screens alike, unless that colour has just appeared nearby: then the
    sprite has only moved.
    """
    newest = frames[-1]
    cells, around, marks = _grid(*newest.shape)
    picture = newest.ravel().copy()
    area = None
    for age in range(1, min(CYCLE, len(frames))):
        older = frames[-1 - age].ravel()
        at = (older != picture).nonzero()[0]
        if not len(at):
            continue
        if area is None:
            area = np.bincount(picture[::7], minlength=256) * 7
        old, new, cell = older[at], picture[at], cells[at]
        total = area + np.bincount(old, minlength=256)
        front = (total[old] < total[new]).nonzero()[0]
        appeared = cell + new
        marks[appeared] = True
        at, old = at[front], old[front]
        keep = ~marks[(cell[front] + old)[:, None] + around].any(1)
        marks[appeared] = False
        if len(frames) > age + CYCLE:
            # Two sprites of one colour may take turns side by side: on, off, on again is no move.
            was = [frames[-1 - age - back].ravel()[at] == old for back in range(1, CYCLE + 1)]
            keep |= was[3] & ~(was[0] & was[1] & was[2])
        picture[at[keep]] = old[keep]
    return picture.reshape(newest.shape)
