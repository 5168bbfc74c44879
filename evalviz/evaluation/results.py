"""Scores planned runs, and reads their results back from the store."""

import functools
import os
from collections.abc import Sequence

from msgspec.structs import replace

from evalviz.core.episode import RANDOM, Outcome
from evalviz.core.errors import UsageError
from evalviz.core.series import Checkpoint
from evalviz.evaluation.context import Context
from evalviz.evaluation.run import Run
from evalviz.evaluation.scoring import fill
from evalviz.evaluation.survey import current_hash
from evalviz.results.doubts import doubts
from evalviz.results.history import record_runs
from evalviz.results.runs import Point, StoredRun
from evalviz.results.scores import t_interval
from evalviz.results.summary import Best, CheckpointResult, Result, SeriesResult, summarise

SHORTLIST = 5


def results_of(context: Context, run: Run) -> SeriesResult:
    """What is stored of a run that has just been scored."""
    games = complete(context, run, run.chosen, run.options.seed)
    checkpoints = [summarise(checkpoint, outcomes, run.game) for checkpoint, outcomes in games]
    return run.result(
        checkpoints,
        doubts(games, run.game, run.random_score, baseline=run.chosen[0].sha256 == RANDOM),
    )


def score(
    context: Context, runs: Sequence[Run], *, best: bool = False, study: bool = False
) -> list[SeriesResult]:
    """One result a run. A checkpoint with games missing is left out: short games end first.

    `study` says that the scores are the point, and not just a step towards a film.
    """
    # Runs are recorded first, so that the games of a job that is killed belong to one.
    planned = [run.stored(run.warnings, scored=study) for run in runs if run.options.episodes]
    _check_distinct(planned)
    hash_of = functools.partial(current_hash, context)
    context.warnings += record_runs(context.store, planned, hash_of)[1]
    fill(
        context, [(run, checkpoint, run.options.seed) for run in runs for checkpoint in run.chosen]
    )
    results, stored = [], []
    for run in runs:
        result = results_of(context, run)
        winner, point = _best(context, run, result.checkpoints) if best else (None, None)
        results.append(replace(result, best=winner))
        if run.options.episodes:
            stored.append(run.stored(result.warnings, point, study))
    for own, whole in zip(stored, record_runs(context.store, stored, hash_of)[0], strict=True):
        context.recorded[whole.id] = replace(whole, points=own.points, best=own.best)
    return results


def _check_distinct(runs: list[StoredRun]) -> None:
    seen: dict[str, StoredRun] = {}
    for run in runs:
        if not seen.setdefault(run.id, run).same_recipe(run):
            raise UsageError(
                f"{run.folder}: is scored under two recipes as {run.algorithm}, and a report "
                "could show only one. Give each its own algorithm."
            )


def complete(
    context: Context, run: Run, checkpoints: Sequence[Checkpoint], seed: int
) -> list[tuple[Checkpoint, list[Outcome]]]:
    count = run.options.episodes
    games = [(c, context.store.outcomes(run.agent(c).setup.key, seed, count)) for c in checkpoints]
    return [(checkpoint, outcomes) for checkpoint, outcomes in games if len(outcomes) == count]


def _best(
    context: Context, run: Run, first: Sequence[CheckpointResult]
) -> tuple[Best | None, Point | None]:
    """Three sets of games: one shortlists, one picks the winner, and one only measures it.

    The highest of several noisy means is too high, so the games that choose never also report.
    """
    pick_seed, report_seed = -2 - 2 * run.options.seed, -3 - 2 * run.options.seed

    def again(
        some: list[Checkpoint], seed: int, label: str
    ) -> list[tuple[Checkpoint, CheckpointResult]]:
        fill(context, [(run, checkpoint, seed) for checkpoint in some], label)
        return [
            (c, summarise(c, outcomes, run.game))
            for c, outcomes in complete(context, run, some, seed)
        ]

    by_path = {checkpoint.path: checkpoint for checkpoint in run.chosen}
    ranked = sorted(
        ((by_path[result.path], result) for result in first), key=lambda pair: -(pair[1].mean or 0)
    )
    shortlist = again(
        [checkpoint for checkpoint, _ in ranked[:SHORTLIST]], pick_seed, "Scoring the shortlist"
    )
    if not shortlist:
        return None, None
    winner, top = max(shortlist, key=lambda pair: pair[1].mean or 0)
    ties = []
    for checkpoint, other in shortlist:
        gap = t_interval([a - b for a, b in zip(top.returns, other.returns, strict=True)])
        if checkpoint is not winner and (gap is None or gap[0] <= 0):
            ties.append(checkpoint.path)
    for _, measured in again([winner], report_seed, "Measuring the winner"):
        summary = Best(
            winner=measured, shortlist=tuple(result for _, result in shortlist), ties=tuple(ties)
        )
        return summary, run.point(winner, report_seed)
    return None, None


def gather(
    context: Context,
    series: Sequence[SeriesResult],
    outputs: Sequence[os.PathLike[str]] = (),
    films: Sequence[os.PathLike[str]] = (),
) -> Result:
    warnings = [
        *context.warnings,
        *(f"{s.name}: {warning}" for s in series for warning in s.warnings),
    ]
    return Result(
        errors=tuple(context.errors),
        warnings=tuple(dict.fromkeys(warnings)),
        series=tuple(series),
        films=tuple(map(os.fspath, films)),
        outputs=tuple(map(os.fspath, (*films, *outputs))),
        played=context.played,
    )
