"""Arranges clips in time and on the canvas. Each layout yields (canvas, seconds) pictures."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from evalviz.core.errors import UsageError
from evalviz.film.clip import Clip
from evalviz.film.options import STEP_SECONDS, FilmOptions
from evalviz.film.paint import Painter
from evalviz.film.reel import Reel, Shot, richest
from evalviz.film.tile import Label, Tile, picture_size

MAX_SIDE = 16_000
MAX_PIXELS = 40_000_000
ROW_LENGTH = 6
SHEET_MOMENTS = 3
Pictures = Iterator[tuple[np.ndarray, float]]
Row = list[tuple[Clip, Reel]]


@dataclass
class Stage:
    """`shortest` is the briefest picture the format can hold; `keep` caps each clip's pictures."""

    options: FilmOptions
    paint: Painter
    scale: int
    shortest: float
    keep: int | None = None

    def seconds(self, reel: Reel) -> float:
        """How long the film takes over each of the reel's pictures."""
        return reel.seconds / self.speed(reel)

    def speed(self, reel: Reel) -> float:
        return self.options.speed or (
            1.0 if self.options.smooth else reel.step_seconds / STEP_SECONDS
        )

    def speed_text(self, reel: Reel) -> str:
        return f"{round(self.speed(reel), 1 if self.speed(reel) >= 1 else 2):g}×"

    def count(self, reel: Reel) -> int:
        return min(reel.count, self.keep or reel.count)

    def shots(self, reel: Reel) -> Iterator[Shot]:
        """A clip that is shortened keeps its opening, or a highlight its best part."""
        count = self.count(reel)
        first = richest(reel.rewards, reel.count, count) if self.options.highlight else 0
        return itertools.islice(reel.shots(first), count)

    def size(self, clip: Clip, reel: Reel) -> tuple[int, int]:
        return picture_size(reel, self.options, self.scale, clip.recipe.observation != "vector")

    def tile(self, clip: Clip, reel: Reel, label: Label) -> Tile:
        return Tile(
            self.paint,
            clip,
            reel,
            self.count(reel),
            self.size(clip, reel),
            label,
            self.options.overlay,
        )

    def canvas(self, height: int, width: int) -> np.ndarray:
        if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
            raise UsageError(
                f"The film would be {width} by {height} pixels, over the limit of "
                f"{MAX_PIXELS // 10**6} megapixels or {MAX_SIDE:,} a side. Lower --scale or --pick."
            )
        return np.full((height, width), self.paint.ground, np.uint8)

    def beats(self, count: int, seconds: float) -> Iterator[float]:
        """How long each picture shows: 0 for those dropped to keep the speed in this format."""
        every, pending = math.ceil(self.shortest / seconds - 1e-9), 0
        for left in range(count - 1, -1, -1):
            pending += 1
            shown = left == 0 or (pending >= every and left >= every)
            yield pending * seconds + (self.options.hold if left == 0 else 0) if shown else 0
            pending *= not shown


def sequence(stage: Stage, clips: list[Clip]) -> Pictures:
    canvas = label = None
    for clip in clips:
        if (reel := clip.reel()) is None:
            continue
        width = stage.size(clip, reel)[1]
        label = label or Label(
            stage.paint, stage.options.label, clips, width, stage.speed_text(reel), brief=False
        )
        tile = stage.tile(clip, reel, label)
        canvas = stage.canvas(tile.height, tile.width) if canvas is None else canvas
        tile.begin(canvas)
        for seconds, shot in zip(
            stage.beats(stage.count(reel), stage.seconds(reel)), stage.shots(reel), strict=True
        ):
            tile.note(shot)
            if seconds:
                tile.draw(shot)
                yield canvas, seconds


def grid(stage: Stage, runs: list[list[Clip]]) -> Pictures:
    rows = _rows(runs)
    if not rows:
        return
    title = [f"{row[0][0].run} · {row[0][0].game}" for row in rows]
    if len(rows) == 1 and len(rows[0]) > ROW_LENGTH:
        length = math.ceil(len(rows[0]) / math.ceil(len(rows[0]) / ROW_LENGTH))
        rows = [rows[0][i : i + length] for i in range(0, len(rows[0]), length)]
        title += [""] * (len(rows) - 1)
    pace = min((reel for row in rows for _, reel in row), key=lambda reel: reel.seconds)
    canvas, tiles = _arrange(stage, rows, title, stage.speed_text(pace))
    # Runs with different frame skips keep the same clock.
    players = [
        _Player(tile, stage.shots(reel), reel.seconds / pace.seconds) for tile, reel in tiles
    ]
    count = max(round(stage.count(reel) * reel.seconds / pace.seconds) for _, reel in tiles)
    for tick, seconds in enumerate(stage.beats(count, stage.seconds(pace)), 1):
        if seconds:
            for player in players:
                player.show(max(round(tick / player.stretch), 1))
            yield canvas, seconds


def sheet(stage: Stage, runs: list[list[Clip]]) -> Pictures:
    """One run gets a row for each of a few moments; several get a row each, at their clips' end."""
    rows = _rows(runs)
    if not rows:
        return
    longest = max((reel for row in rows for _, reel in row), key=lambda reel: reel.count)
    moments = [longest.count] * len(rows)
    titles = [f"{row[0][0].run} · {row[0][0].game}" for row in rows]
    if len(rows) == 1:
        moments = sorted(
            {math.ceil(longest.count * (i + 1) / SHEET_MOMENTS) for i in range(SHEET_MOMENTS)}
        )
        titles = [f"{titles[0]} · {moment * longest.seconds:.3g} s of play" for moment in moments]
        rows *= len(moments)
    canvas, tiles = _arrange(stage, rows, titles, "")
    at = [moment for moment, row in zip(moments, rows, strict=True) for _ in row]
    for (tile, reel), moment in zip(tiles, at, strict=True):
        _Player(tile, stage.shots(reel), 1).show(moment)
    yield canvas, 1.0


class _Player:
    """Moves one tile on through its reel. A game that has ended keeps its last picture."""

    def __init__(self, tile: Tile, shots: Iterator[Shot], stretch: float) -> None:
        self.tile, self.stretch = tile, stretch
        self._shots, self._shown = shots, 0

    def show(self, number: int) -> None:
        shot: Shot | None = None
        for shot in itertools.islice(self._shots, max(number - self._shown, 0)):
            self._shown += 1
            self.tile.note(shot)
        if shot:
            self.tile.draw(shot)


def _rows(runs: list[list[Clip]]) -> list[Row]:
    rows = [[(clip, reel) for clip in clips if (reel := clip.reel())] for clips in runs]
    return [row for row in rows if row]


def _columns(rows: list[Row]) -> list[list[int]]:
    """A column is one stage of training, if the runs were saved on much the same schedule."""
    steps = [[clip.step or 0 for clip, _ in row] for row in rows]
    every = sorted({step for row in steps for step in row})
    if len(every) <= max(map(len, rows)) + 1 and all(len(set(row)) == len(row) for row in steps):
        return [[every.index(step) for step in row] for row in steps]
    return [list(range(len(row))) for row in rows]


def _arrange(
    stage: Stage, rows: list[Row], titles: list[str], speed: str
) -> tuple[np.ndarray, list[tuple[Tile, Reel]]]:
    """Each row under its title. Stages head the first row, and any row whose stages differ."""
    paint, bare = stage.paint, stage.options.label == "none"
    gap = 2 * paint.unit if bare else 2 * paint.pad
    edge = 0 if bare else gap
    clips = [clip for row in rows for clip, _ in row]
    narrowest = min(stage.size(*cell)[1] for row in rows for cell in row)
    label = Label(paint, stage.options.label, clips, narrowest, speed, brief=True)
    tiles = [[stage.tile(clip, reel, label) for clip, reel in row] for row in rows]
    pitch = max(tile.width for row in tiles for tile in row) + gap

    stages, headed = _columns(rows), []
    stated: dict[int, str] = {}
    for row, columns in zip(rows, stages, strict=True):
        own = {column: clip.progress for column, (clip, _) in zip(columns, row, strict=True)}
        headed.append(not bare and not own.items() <= stated.items())
        stated |= own
    heading = paint.large_line + 6 * paint.unit
    title_heights = [0 if bare or not title else paint.line + 2 * paint.unit for title in titles]
    heights = [
        above + heading * head + max(tile.height for tile in row) + (gap if bare else paint.pad)
        for above, head, row in zip(title_heights, headed, tiles, strict=True)
    ]
    canvas = stage.canvas(
        edge + sum(heights) - gap * bare, 2 * edge + pitch * (1 + max(map(max, stages))) - gap
    )
    placed, top = [], edge
    for i, row in enumerate(rows):
        area = canvas[top : top + heights[i], edge : canvas.shape[1] - edge]
        if title_heights[i]:
            paint.pair(area, titles[i], "" if i else speed, "muted")
        for column, (clip, reel), tile in zip(stages[i], row, tiles[i], strict=True):
            cell = area[title_heights[i] :, column * pitch : column * pitch + tile.width]
            if headed[i]:
                over = cell[:heading, : stage.size(clip, reel)[1]]
                paint.text(over, clip.progress, large=True)
                paint.bar(over[-5 * paint.unit : -3 * paint.unit], clip.share)
            tile.begin(cell[heading * headed[i] :][: tile.height])
            placed.append((tile, reel))
        top += heights[i]
    return canvas, placed
