"""Takes screens from the emulator and makes frames of them, by a plain way and a quick one."""

from typing import Any

import cv2
import numpy as np

from evalviz.core.code import Function
from evalviz.core.recipe import Recipe
from evalviz.games.pixels import Pixels

# Shrinking 210 rows to 84 by area maps each band of 5 rows to 2, whatever its neighbours hold.
BANDS, BAND_IN, BAND_OUT, WIDTH = 42, 5, 2, 160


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

    def __init__(self, ale: Any, recipe: Recipe) -> None:
        super().__init__(ale, recipe, None)
        self._colours = np.zeros((256, *self._screens[0].shape[2:]), np.uint8)
        self._known = b""
        self._greys = np.zeros(0, np.uint8)  # by the older screen's index, then the newer's
        self._older, self._newer = np.zeros((2, BANDS, BAND_IN * WIDTH), np.uint8)
        self._changed, self._changed_before = np.ones((2, BANDS), bool)
        self._small = np.zeros((BANDS, BAND_OUT * recipe.size[1]), np.uint8)
        self._frame = self._small

    def look(self) -> None:
        screen = self._ale.getScreen().reshape(BANDS, -1)
        moved = (screen.view(np.uint64) != self._newer.view(np.uint64)).any(1)
        if not self._known or screen.compress(moved, 0).tobytes().translate(None, self._known):
            self._learn(screen)
        self._changed |= moved
        self._changed |= self._changed_before  # the screen that was newer is now the older
        self._older, self._newer, self._changed_before = self._newer, screen, moved

    def _learn(self, screen: np.ndarray) -> None:
        """Palettes differ by ROM, so each colour is taken from the emulator when it first shows."""
        self._grab(self._screens[0])
        indices, first = np.unique(screen, return_index=True)
        self._colours[indices] = self._screens[0].reshape(screen.size, *self._colours.shape[1:])[
            first
        ]
        self._known = bytes({*self._known, *indices.tolist()})
        known = np.frombuffer(self._known, np.uint8)
        older, newer = (
            np.ascontiguousarray(self._colours[i]) for i in np.meshgrid(known, known, indexing="ij")
        )
        table = np.zeros((256, 256), np.uint8)
        table[np.ix_(known, known)] = self._pixels.grey(self._pixels.pool(older, newer))
        self._greys = table.ravel() if self._recipe.pool != "none" else table[known[0]]

    def frame(self) -> np.ndarray:
        bands = self._changed.nonzero()[0]
        if len(bands):
            self._changed[:] = False
            indices = self._newer.take(bands, 0)
            if self._recipe.pool != "none":
                indices = self._older.take(bands, 0) * np.uint16(256) + indices
            size = self._recipe.size[1], len(bands) * BAND_OUT
            small = cv2.resize(
                self._greys.take(indices).reshape(-1, WIDTH), size, interpolation=cv2.INTER_AREA
            )
            self._small[bands] = small.reshape(len(bands), -1)
            self._frame = self._pixels.arrange(self._small.reshape(self._recipe.size))
        return self._frame


def eye_for(ale: Any, recipe: Recipe, observe: Function | None) -> Eye:
    banded = (
        (recipe.observation, observe, ale.getScreenDims()[0]) == ("pixels", None, BANDS * BAND_IN)
        and (recipe.size[0], recipe.resize, recipe.crop) == (BANDS * BAND_OUT, "area", ())
        and recipe.size[1] <= WIDTH
        and recipe.grey_order == "before"
        and recipe.grey in ("opencv", "ale", "bgr")
        and recipe.pool != "resized"
    )
    return QuickEye(ale, recipe) if banded else Eye(ale, recipe, observe)
