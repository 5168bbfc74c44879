"""One checkpoint's part in a film: what is said about it, and its reel."""

from collections.abc import Callable
from dataclasses import dataclass

from evalviz.core.recipe import Recipe
from evalviz.film.reel import Reel, Shot


@dataclass
class Clip:
    """`curve` is the run's (position from 0 to 1, mean) points, and `share` this one's position.

    `reel` waits until the clip has been shot, and gives None if that failed.
    """

    run: str
    game: str
    progress: str
    step: int | None
    share: float
    mean: float | None
    actions: tuple[str, ...]
    recipe: Recipe
    curve: list[tuple[float, float]]
    reel: Callable[[], Reel | None]

    def fields(self, shot: Shot | None, speed: str) -> dict[str, str | float | None]:
        """Values for a label. Without a shot they are wide ones, for measuring."""
        return {
            "progress": self.progress,
            "step": self.step,
            "score": shot.score if shot else -8.0 * 10 ** len(f"{abs(self.mean or 100):.0f}"),
            "mean": self.mean,
            "run": self.run,
            "game": self.game,
            "lives": shot.lives if shot else 8,
            "speed": speed,
        }
