"""`diagnose`."""

import sys
from pathlib import Path
from typing import Any

import click
from click import option

from evalviz.cli.console import print_json, remarks, table, working
from evalviz.cli.options import FILE, GAME, JSON, SCORING, SOURCES, apply, given, output

OWN = [
    *output("The folder for tables and plots. [default: diagnosis/]", default="diagnosis"),
    option("--data", type=FILE, help="The data set to measure on. [default: record some]"),
    option("--states", type=int, help="How many of its transitions to use. [default: 1000]"),
    option("--discount", type=float, help="The discount assumed. [default: 0.99]"),
    option(
        "--clip/--no-clip",
        default=None,
        help="Assume rewards clipped to their sign. [default: for Atari]",
    ),
    option(
        "--life-ends/--no-life-ends",
        default=None,
        help="Assume that a lost life ends the return. [default: as the recipe refills]",
    ),
]


@click.command()
@apply(SOURCES, OWN, GAME, SCORING, JSON)
def diagnose(sources: tuple[str, ...], output: str, as_json: bool, **options: Any) -> None:
    """Measure what training did to the Q values."""
    from evalviz.results.diagnosis import MEASURES
    from evalviz.workflows.diagnose import diagnose

    with working() as progress:
        result = diagnose(list(sources), Path(output), given(options), progress)
    if as_json:
        print_json(result)
    for series in () if as_json else result.series:
        rows = (
            (
                f.label,
                *("-" if (v := getattr(f, name)) is None else f"{v:.3f}" for name in MEASURES),
            )
            for f in series.checkpoints
        )
        table(
            f"{series.name}: {series.states:,} states; assumed {series.assumptions.describe()}",
            ("checkpoint", *MEASURES),
            rows,
        )
    remarks(result.warnings, result.errors, result.outputs)
    sys.exit(1 if result.errors else 0)
