"""Checkpoints, and the runs they belong to."""

from pathlib import PurePath

import msgspec

from evalviz.core.settings import short_count

UNITS = ("steps", "frames", "episodes", "epochs", "updates", "iterations")


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """`step` is the number as its author wrote it, and `unit` what it counts, if known."""

    path: str
    step: int | None = None
    unit: str | None = None
    agent_steps: int | None = None
    sha256: str = ""

    @property
    def label(self) -> str:
        if self.step is None:
            return PurePath(self.path).stem
        return f"{short_count(self.step)} {self.unit or ''}".strip()


class Series(msgspec.Struct, frozen=True, kw_only=True):
    """One training run's checkpoints in order. `folder` and `pattern` say which files."""

    name: str
    folder: str
    pattern: str
    checkpoints: tuple[Checkpoint, ...]


class Problem(msgspec.Struct, frozen=True):
    """A file that was left out, and why."""

    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"
