"""Intervals, and the human and random scores that normalise a game."""

import csv
import functools
import math
import statistics
from collections.abc import Sequence
from importlib import resources

from evalviz.core.episode import Game

REFERENCE = "dqn_zoo's human and random scores (no-op starts, 108,000 frames)"


@functools.cache
def baselines() -> dict[str, tuple[float, float]]:
    """Random and human score by game."""
    lines = resources.files(__package__).joinpath("human_random.csv").read_text().splitlines()
    return {
        row["game"]: (float(row["random"]), float(row["human"])) for row in csv.DictReader(lines)
    }


def normalise(score: float, game: Game) -> float | None:
    """None for other modes and difficulties too: the table holds only the default ones."""
    if game.label not in baselines():
        return None
    random, human = baselines()[game.label]
    return (score - random) / (human - random)


def spread(values: Sequence[float]) -> float | None:
    if len(values) < 2:
        return None
    mean = statistics.fmean(values)
    return math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1))


@functools.cache
def t_multiplier(freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def t_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The 95% interval of the mean. One value has none."""
    deviation = spread(values)
    if deviation is None:
        return None
    mean, half = (
        statistics.fmean(values),
        t_multiplier(len(values) - 1) * deviation / math.sqrt(len(values)),
    )
    return mean - half, mean + half
