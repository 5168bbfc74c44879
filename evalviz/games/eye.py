"""Takes screens from the emulator and makes frames of them, by a plain way and a quick one."""

from typing import Any

import numpy as np

from evalviz.core.code import Function
from evalviz.core.episode import Game
from evalviz.core.recipe import Recipe
from evalviz.games import bands
from evalviz.games.pixels import Pixels


class Eye:
    """`look` keeps the screen, and `frame` makes a frame of the last two kept."""

    def __init__(self, ale: Any, recipe: Recipe, observe: Function | None) -> None:
        height, width = ale.getScreenDims()
        grey = recipe.grey == "ale" and observe is None
        self._ale, self._recipe, self._observe = ale, recipe, observe
        self._pixels = Pixels(recipe, height)
        self._grab = ale.getScreenGrayscale if grey else ale.getScreenRGB
        self._screens = list(
            np.zeros((2, height, width) if grey else (2, height, width, 3), np.uint8)
        )

    def look(self) -> None:
        if self._recipe.observation != "ram":
            self._screens.reverse()
            self._grab(self._screens[1])

    def frame(self) -> np.ndarray:
        if self._recipe.observation == "ram":
            ram = self._ale.getRAM()
            return np.array(self._observe(ram), np.float32) if self._observe else ram
        older, newer = self._screens
        if self._observe is None:
            return self._pixels.frame(older, newer)
        screen = newer.copy() if self._recipe.pool == "none" else np.maximum(older, newer)
        frame = np.array(self._observe(screen), np.float32)
        return frame[None] if frame.ndim == 2 else frame


class QuickEye(Eye):
    """The same bytes, from palette indices and from only the bands of rows that changed.

    While the picture stands still it returns the very same array, which spares a forward pass.
    """

    def __init__(self, ale: Any, game: Game, recipe: Recipe) -> None:
        super().__init__(ale, recipe, None)
        self._bands = bands.shared(game, recipe)
        self._older = self._newer = [bands.UNSEEN] * bands.COUNT
        self._changed: dict[int, bytes] = {}
        self._stale: set[int] = set()
        self._small = [b""] * bands.COUNT
        self._frame = np.zeros(0, np.uint8)

    def look(self) -> None:
        self._ale.getScreen(self._bands.screen)
        changed = self._bands.changes(self._newer, self._picture)
        self._stale.update(changed, self._changed)  # the screen that was newer is now the older
        self._older, self._newer, self._changed = self._newer, self._newer.copy(), changed
        for i, band in changed.items():
            self._newer[i] = band

    def _picture(self) -> np.ndarray:
        picture: np.ndarray = self._screens[0]
        self._grab(picture)
        return picture

    def frame(self) -> np.ndarray:
        if self._stale:
            older = self._newer if self._recipe.pool == "none" else self._older
            pairs = [(older[i], self._newer[i]) for i in self._stale]
            for i, small in zip(self._stale, self._bands.shrink(pairs), strict=True):
                self._small[i] = small
            self._stale.clear()
            whole = np.ndarray(self._recipe.size, np.uint8, b"".join(self._small))
            self._frame = self._pixels.arrange(whole)
        return self._frame


def eye_for(ale: Any, game: Game, recipe: Recipe, observe: Function | None) -> Eye:
    if observe is None and bands.suits(recipe, ale.getScreenDims()[0]):
        return QuickEye(ale, game, recipe)
    return Eye(ale, recipe, observe)
