"""The options of a report: flags and job-file keys."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta


class ReportOptions(msgspec.Struct, frozen=True, kw_only=True):
    """docs/commands.md gives each one's meaning."""

    select: Literal["final", "best"] = "final"
    protocol: str | None = None
    replicates: Annotated[int, Meta(ge=100, le=1_000_000)] = 50_000
    seed: Annotated[int, Meta(ge=0)] = 0
    films: bool = False
