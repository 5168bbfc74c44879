"""How far into training each checkpoint is, and which of them to use."""

import contextlib
import os
from collections.abc import Collection

from msgspec.structs import replace

from evalviz.agents.dialects import recognise
from evalviz.core.errors import EvalvizError
from evalviz.core.series import Checkpoint, Series, final
from evalviz.core.settings import short_count
from evalviz.core.text import listing
from evalviz.evaluation.options import Options
from evalviz.evaluation.run import Run
from evalviz.evaluation.survey import Known

LEFT_OVER_SECONDS = 1800  # copying a folder also reorders its times, but by less


def with_progress(series: Series, known: Known, options: Options) -> Series:
    """A name's number stands, with its trainer's unit. A file's own count fills in for none."""
    last = series.checkpoints[-1]
    dialect = recognise(known[last.sha256], series.checkpoints[0].path)
    numbered = next((c for c in series.checkpoints if c.step is not None), None)
    # The file's count and the name's number are one measure only if they agree somewhere.
    agree = numbered is None or known[numbered.sha256].step == numbered.step
    checkpoints = []
    for checkpoint in series.checkpoints:
        facts = known[checkpoint.sha256]
        step = checkpoint.step
        if (step is None and agree) or (facts.ours and not options.step_pattern):
            step = facts.step
        unit = numbered.unit if numbered else None
        if dialect.unit and (
            unit is None or dialect.name in ("play.py", "Lightning", "Lightning Bolts")
        ):
            unit = dialect.unit
        if step == facts.step and facts.unit:
            unit = facts.unit
        unit = None if step is None else options.unit or unit
        best = os.path.basename(checkpoint.path) == dialect.best_file
        checkpoints.append(replace(checkpoint, step=step, unit=unit, best_by_trainer=best))
    checkpoints.sort(key=lambda checkpoint: checkpoint.order)
    return replace(series, checkpoints=tuple(checkpoints))


def order_doubts(series: Series) -> list[str]:
    """Reasons to think that the final checkpoint is not the end of this training."""
    last, doubts = final(series.checkpoints), []
    if (
        len(series.checkpoints) > 1
        and last.step is None
        and not (last.said_final or last.kept_as_best)
    ):
        doubts.append(
            f"{os.path.basename(last.path)} has no number, and is taken as the final checkpoint. "
            "If the trainer keeps its best there, put `best` in its name."
        )
    with contextlib.suppress(OSError):  # training may be deleting files
        times = {c: os.path.getmtime(c.path) for c in series.checkpoints if not c.kept_as_best}
        newest = max(times, key=times.__getitem__, default=last)
        if last in times and times[newest] - times[last] > LEFT_OVER_SECONDS:
            doubts.append(
                f"its final checkpoint ({last.label}) was written before {newest.label}, so it "
                "may be left from an earlier training. If so, move it away."
            )
    return doubts


def count_steps(run: Run) -> None:
    def counted(checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.counted(checkpoint.unit, run.recipe.skip if run.game.atari else 1)

    run.series = replace(run.series, checkpoints=tuple(map(counted, run.series.checkpoints)))
    run.chosen = tuple(map(counted, run.chosen))


def choose(
    series: Series, options: Options, excused: Collection[int | None] = ()
) -> tuple[Checkpoint, ...]:
    every = series.checkpoints
    if options.steps:
        have = {checkpoint.step: checkpoint for checkpoint in every if checkpoint.step is not None}
        if missing := [step for step in options.steps if step not in have and step not in excused]:
            raise EvalvizError(
                f"{series.folder}: has no checkpoint at {short_count(missing[0])}. "
                "Choose from "
                f"{listing([short_count(step) for step in have], 12) or 'none: use --pick'}."
            )
        return tuple(have[step] for step in sorted(set(options.steps) & set(have)))
    if options.pick and options.pick < len(every):  # it must end on the true last one
        every = tuple(c for c in every if not c.kept_as_best) or every
    count = min(options.pick or len(every), len(every))
    if count == 1:
        return every[-1:]
    return tuple(every[round(i * (len(every) - 1) / (count - 1))] for i in range(count))
