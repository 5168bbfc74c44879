"""One clip's pictures, spooled to a scratch file so that a film of any length takes flat memory."""

import pickle
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO

import numpy as np


@dataclass
class Shot:
    """`picture` is console palette indices, with any `colours` not seen before, or else RGB."""

    picture: np.ndarray
    score: float
    lives: int
    colours: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    reward: float = 0.0
    died: bool = False
    over: bool = False
    action: int | None = None
    q: np.ndarray | None = None
    returns: np.ndarray | None = None
    saliency: np.ndarray | None = None
    state: np.ndarray | None = None


@dataclass
class Reel:
    """`seconds` is the real time between pictures. The ranges let panels fix their axes."""

    path: str
    count: int = 0
    size: tuple[int, int] = (0, 0)
    seconds: float = 0.0
    step_seconds: float = 0.0
    rewards: list[tuple[int, float]] = field(default_factory=list)  # by picture
    state_shape: tuple[int, ...] = ()
    value_range: tuple[float, float] = (np.inf, -np.inf)
    return_range: tuple[float, float] = (np.inf, -np.inf)
    q_spread: float = 0.0

    def shots(self, first: int = 0) -> Iterator[Shot]:
        """Each shot's picture is valid until the next is read."""
        picture = None
        colours: dict[int, tuple[int, int, int]] = {}
        with open(self.path, "rb") as file:
            for number in range(self.count):
                rows, shot = pickle.loads(zlib.decompress(pickle.load(file)))
                if picture is None:
                    picture = shot.picture
                picture[rows] = shot.picture
                colours |= shot.colours
                if number >= first:
                    shot.picture, shot.colours, colours = picture, colours, {}
                    yield shot


def richest(rewards: Iterable[tuple[int, float]], count: int, length: int) -> int:
    """Where, of `count` places, the stretch of `length` with the most points starts."""
    gains = np.zeros(count + 1)
    for place, reward in rewards:
        gains[max(place, 0) + 1] += reward
    total = gains.cumsum()
    within = total[length:] - total[:-length]
    # Of the equally good starts in a row, the middle one leaves room on both sides.
    best = np.flatnonzero(within == within.max())
    run = np.split(best, np.flatnonzero(np.diff(best) > 1) + 1)[0]
    return int(run[len(run) // 2])


class Spool:
    """Writes only the rows that changed."""

    def __init__(self, reel: Reel, file: IO[bytes]) -> None:
        self._reel, self._file = reel, file
        self._previous: np.ndarray | None = None

    def add(self, shot: Shot) -> None:
        picture = shot.picture
        rows = np.arange(len(picture))
        if self._previous is not None:
            rows = (picture != self._previous).reshape(len(picture), -1).any(1).nonzero()[0]
        self._previous, shot.picture = picture, picture[rows]
        pickle.dump(zlib.compress(pickle.dumps((rows, shot)), 1), self._file)
        if shot.reward:
            self._reel.rewards.append((self._reel.count, shot.reward))
        self._reel.count += 1
        self._reel.size = picture.shape[0], picture.shape[1]
