"""Compares algorithms. The unit is always the training seed, never the single game."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from evalviz.core.errors import EvalvizError, suggest
from evalviz.core.text import listing, natural
from evalviz.report.options import ReportOptions
from evalviz.report.runs import Curve
from evalviz.results.aggregates import METRICS, Estimate, aggregates, improvement, profile
from evalviz.results.scores import REFERENCE, baselines, t_interval

REPORT_FORMAT = 1
FEW_SEEDS = 5
BAND_REPLICATES = 2000
THRESHOLDS = np.arange(161) / 20
CURVE_POINTS, IQM_POINTS = 200, 40
MAX_ALGORITHMS = 50


class Cell(msgspec.Struct, frozen=True):
    """One algorithm on one game: the mean and t interval across `n` training seeds."""

    mean: float
    ci95: tuple[float, float] | None
    n: int


class Band(msgspec.Struct, frozen=True):
    x: list[float]
    estimates: list[Estimate]


class Algorithm(msgspec.Struct, frozen=True):
    iqm: Estimate | None
    mean: Estimate | None
    median: Estimate | None
    optimality_gap: Estimate | None
    games: dict[str, Cell]
    curves: dict[str, Band]
    performance_profile: Band | None
    iqm_curve: Band | None
    probability_of_improvement: dict[str, Estimate]


class Study(msgspec.Struct, frozen=True, kw_only=True):
    """`games` entered the aggregates; `excluded` gives the reason for each that did not."""

    format: int = REPORT_FORMAT
    checkpoint: str
    protocol: str
    reference: str = REFERENCE
    replicates: int
    seed: int
    unit: str | None
    games: list[str]
    excluded: dict[str, str]
    algorithms: dict[str, Algorithm]
    warnings: list[str]
    files: list[str] = []

    @property
    def caption(self) -> str:
        which = (
            "the final checkpoint"
            if self.checkpoint == "final"
            else "the best checkpoint, scored again on fresh games"
        )
        return f"Scores are of {which}. Protocol: {self.protocol}."

    @property
    def all_games(self) -> list[str]:
        return sorted([*self.games, *self.excluded])


def comparable(curves: Sequence[Curve], options: ReportOptions) -> tuple[list[Curve], list[str]]:
    """The runs that may be pooled, and doubts about them. Runs that must not be are refused."""
    warnings = [
        f"{c.name}: {w}" for c in curves for w in c.warnings if not c.scores or "lack games" in w
    ]
    offered = {c.protocol: c.rules for c in curves if c.protocol}
    kept = [
        c for c in curves if c.scores and options.protocol in (None, c.protocol or options.protocol)
    ]
    if not kept or (options.protocol and options.protocol not in offered):
        raise EvalvizError(
            (
                f"No finished run was scored under {options.protocol}. "
                f"Choose from {listing(list(offered))}."
            )
            if options.protocol and offered
            else "No input holds a finished run. Score some with `evalviz eval`."
        )
    protocols = {c.protocol: c.rules for c in kept if c.protocol}
    if len(protocols) > 1:
        raise EvalvizError(
            "The runs were scored under different protocols, which cannot be pooled: "
            + "; ".join(f"{name} ({rules.partition('(')[2]}" for name, rules in protocols.items())
            + ". Choose one with --protocol."
        )
    if protocols and not all(c.protocol for c in kept):
        warnings.append(
            "Tables and logs do not state their protocol, "
            "so they may not be comparable with the stored runs."
        )
    if options.select == "best" and (lacking := [c.name for c in kept if c.best is None]):
        raise EvalvizError(
            f"{listing(lacking)}: no best checkpoint was scored again. Run `evalviz eval --best`."
        )

    warnings += _tell_apart(kept)
    seeds: dict[tuple[str, str, str | None], Curve] = {}
    for curve in kept:
        other = seeds.setdefault((curve.algorithm, curve.game, curve.seed), curve)
        if other is not curve and curve.seed is not None:
            raise EvalvizError(
                f"{other.name} ({other.source}) and {curve.name} ({curve.source}) "
                f"are both {curve.algorithm} on "
                f"{curve.game}, seed {curve.seed}. "
                "Tell them apart with --algorithm or --train-seed."
            )
    if len({curve.algorithm for curve in kept}) > MAX_ALGORITHMS:
        raise EvalvizError(f"A report holds {MAX_ALGORITHMS} algorithms at most. Split the inputs.")
    return sorted(
        kept, key=lambda c: (natural(c.algorithm), c.game, natural(c.seed or ""))
    ), warnings


def _tell_apart(curves: Sequence[Curve]) -> list[str]:
    """Runs whose paths differ in more than game, seed and time are not seeds of one algorithm."""
    groups: dict[tuple[str, str], list[Curve]] = defaultdict(list)
    for curve in curves:
        if curve.trail:
            groups[curve.algorithm, curve.game].append(curve)
    renamed = []
    for group in groups.values():
        parts = [[word for part in curve.trail for word in part.split("_")] for curve in group]
        common = set(parts[0]).intersection(*parts)
        for curve, words in zip(group, parts, strict=True):
            if own := [word for word in dict.fromkeys(words) if word not in common]:
                curve.algorithm = "_".join([curve.algorithm, *own])
                renamed.append(curve.algorithm)
    advice = "If they are seeds of one, score them with the same --algorithm."
    return [f"Paths tell these apart: {listing(sorted(set(renamed)))}. {advice}"] if renamed else []


def compare(curves: Sequence[Curve], options: ReportOptions, warnings: list[str]) -> Study:
    runs: dict[str, dict[str, list[Curve]]] = defaultdict(lambda: defaultdict(list))
    for curve in curves:
        runs[curve.algorithm][curve.game].append(curve)
    games, excluded = _common_games(runs)
    units = Counter(curve.unit for curve in curves if curve.placed)
    unit = units.most_common(1)[0][0] if units else None
    warnings = [*warnings, *_doubts(curves, runs, excluded, unit)]

    def result(curve: Curve) -> float:
        return (curve.best if options.select == "best" and curve.best else curve.final).mean

    def normalised(game: str, values: Any) -> np.ndarray:
        random, human = baselines()[game]
        return np.asarray((np.array(values) - random) / (human - random))

    scores = {
        name: [normalised(g, [result(c) for c in own[g]]) for g in games]
        for name, own in runs.items()
    }
    some = min(options.replicates, BAND_REPLICATES)
    chances: dict[str, dict[str, Estimate]] = {name: {} for name in runs}
    for first, second in itertools.combinations(runs if games else (), 2):
        chance = chances[first][second] = improvement(
            scores[first], scores[second], some, options.seed
        )
        chances[second][first] = Estimate(
            1 - chance.point, chance.ci95 and (1 - chance.ci95[1], 1 - chance.ci95[0])
        )

    algorithms = {}
    for name, own in runs.items():
        totals = aggregates(scores[name], options.replicates, options.seed) if games else {}
        alike = {
            game: [c for c in group if c.unit == unit and c.placed] for game, group in own.items()
        }
        steps = (
            shared_steps([c for game in games for c in alike[game]], IQM_POINTS)
            if all(alike[g] for g in games)
            else []
        )
        history = [normalised(game, values_at(alike[game], steps)) for game in games if steps]
        iqms = [
            aggregates([game[:, i] for game in history], some, options.seed)["iqm"]
            for i in range(len(steps))
        ]
        algorithms[name] = Algorithm(
            **{metric: totals.get(metric) for metric in METRICS},
            games={game: _cell([result(curve) for curve in group]) for game, group in own.items()},
            curves={game: band for game, group in alike.items() if (band := _band(group)).x},
            performance_profile=Band(
                THRESHOLDS.tolist(), profile(scores[name], THRESHOLDS, some, options.seed)
            )
            if games
            else None,
            iqm_curve=Band(steps, iqms) if len(steps) > 1 else None,
            probability_of_improvement=chances[name],
        )
    return Study(
        checkpoint=options.select,
        protocol=next(
            (curve.rules for curve in curves if curve.protocol), "not stated by the inputs"
        ),
        replicates=options.replicates,
        seed=options.seed,
        unit=unit,
        games=games,
        excluded=excluded,
        algorithms=algorithms,
        warnings=warnings,
    )


def _cell(values: list[float]) -> Cell:
    return Cell(statistics.fmean(values), t_interval(values), len(values))


def _common_games(runs: dict[str, dict[str, list[Curve]]]) -> tuple[list[str], dict[str, str]]:
    """Aggregates over different games would not be comparable, so all must have each."""
    games, excluded = [], {}
    for game in sorted({game for own in runs.values() for game in own}):
        lacking = [name for name, own in runs.items() if game not in own]
        if game not in baselines():
            excluded[game] = (
                f"no human baseline.{suggest(game.lower(), baselines()) if '(' not in game else ''}"
            )
        elif lacking:
            excluded[game] = f"missing from {listing(lacking)}."
        else:
            games.append(game)
    return games, excluded


def shared_steps(curves: Sequence[Curve], most: int) -> list[float]:
    """The steps that any of the runs has, within the stretch that all of them cover."""
    steps = [[step for step, _ in curve.placed] for curve in curves]
    if not steps:
        return []
    first, last = max(own[0] for own in steps), min(own[-1] for own in steps)
    inside = sorted({step for own in steps for step in own if first <= step <= last})
    return [
        inside[i]
        for i in np.linspace(0, len(inside) - 1, min(len(inside), most)).round().astype(int)
    ]


def values_at(curves: Sequence[Curve], steps: list[float]) -> np.ndarray:
    """(runs, steps), joining each run's own checkpoints by straight lines."""
    return np.array([np.interp(steps, *np.array(curve.placed).T) for curve in curves])


def _band(curves: Sequence[Curve]) -> Band:
    steps = shared_steps(curves, CURVE_POINTS)
    cells = [_cell(column) for column in values_at(curves, steps).T.tolist()] if steps else []
    return Band(steps, [Estimate(cell.mean, cell.ci95) for cell in cells])


def _doubts(
    curves: Sequence[Curve],
    runs: dict[str, dict[str, list[Curve]]],
    excluded: dict[str, str],
    unit: str | None,
) -> list[str]:
    groups = {
        f"{name} on {game}": group for name, own in runs.items() for game, group in own.items()
    }
    all_seeds = {
        name: {c.seed for group in own.values() for c in group} - {None}
        for name, own in runs.items()
    }
    checks = {
        "One training seed gives no interval, and makes any interval across games too narrow": [
            key for key, group in groups.items() if len(group) == 1
        ],
        (
            f"Fewer than {FEW_SEEDS} training seeds make bootstrap intervals too narrow (with 3, "
            "they cover about 75%)"
        ): [key for key, group in groups.items() if 1 < len(group) < FEW_SEEDS],
        "Seeds are missing, and the rest stand alone": [
            f"{key} (no seed {listing(sorted(map(str, lost)))})"
            for key, group in groups.items()
            if (lost := all_seeds[group[0].algorithm] - {c.seed for c in group})
        ],
        (
            "Runs with no training seed were each counted as one; "
            "name them with --algorithm if they differ otherwise"
        ): [
            key
            for key, group in groups.items()
            if len(group) > 1 and any(c.seed is None for c in group)
        ],
        "Seeds end in the same weights, so they are not independent": [
            key
            for key, group in groups.items()
            if len({c.weights or id(c) for c in group}) < len(group)
        ],
        "Runs end at different amounts of training": [
            game
            for game in dict.fromkeys(c.game for c in curves)
            if (
                ends := [
                    c.final.step
                    for c in curves
                    if c.game == game and c.final.step and c.unit == unit
                ]
            )
            and min(ends) < 0.95 * max(ends)
        ],
        f"Progress is not counted in {unit or 'the same unit'}, so these are left off the curves": [
            c.name for c in curves if c.placed and c.unit != unit
        ],
        "A mean curve covers only the stretch that all its seeds have, which these shorten": [
            c.name
            for group in groups.values()
            if (spans := {id(c): c.placed[-1][0] - c.placed[0][0] for c in group if c.placed})
            for c in group
            if spans.get(id(c), math.inf) < 0.75 * max(spans.values())
        ],
        "Runs carry warnings of their own, shown on the page": [
            c.name for c in curves if c.warnings
        ],
        "Games left out of the aggregates": [
            f"{game} ({reason.rstrip('.')})" for game, reason in excluded.items()
        ],
    }
    return [f"{text}: {listing(items, 8)}." for text, items in checks.items() if items]
