"""The options of a film: flags, keyword arguments and job-file keys."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from evalviz.core.errors import UsageError
from evalviz.core.settings import parse_size
from evalviz.film.template import check_template

Overlay = Literal["q", "value", "curve", "saliency", "input"]
ANIMATED, STILL = (".gif", ".mp4", ".webp"), (".png", ".pdf")
STEP_SECONDS = 0.02


class FilmOptions(msgspec.Struct, frozen=True, kw_only=True):
    """docs/commands.md gives each one's meaning. None leaves the choice to evalviz."""

    format: Literal["gif", "mp4", "webp", "png", "pdf"] | None = None
    layout: Literal["sequence", "grid"] = "sequence"
    show: Literal["median", "best", "worst"] | Annotated[int, Meta(ge=0)] | None = None
    clip_steps: Annotated[int, Meta(ge=0)] = 480
    start: Annotated[int, Meta(ge=0)] = 0
    highlight: bool = False
    hold: Annotated[float, Meta(ge=0, le=60)] = 0.5
    speed: Annotated[float, Meta(ge=0.01, le=1000)] | None = None
    smooth: bool = False
    scale: Annotated[int, Meta(ge=1, le=12)] | None = None
    aspect: Literal["square", "tv"] = "square"
    theme: Literal["dark", "light"] | None = None
    label: Annotated[str, Meta(max_length=300)] | None = None
    overlay: tuple[Overlay, ...] = ()
    saliency: Literal["gradient", "perturbation"] = "gradient"
    max_size: str | int | None = None

    def __post_init__(self) -> None:
        if self.highlight and (self.start or not self.clip_steps):
            raise UsageError("--highlight picks a stretch itself. Drop --start and --clip-steps 0.")
        if self.label:
            check_template(self.label)
        _ = self.budget

    @property
    def budget(self) -> int | None:
        return None if self.max_size is None else parse_size(str(self.max_size))

    @property
    def needs_network(self) -> bool:
        return bool({"q", "value", "saliency"} & set(self.overlay))
