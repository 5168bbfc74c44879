"""From sources and options to runs. Whatever can be wrong is found here, before any scoring."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from evalviz.agents.dialects import recognise
from evalviz.agents.facts import Facts
from evalviz.agents.fit import Evidence, games_that_fit
from evalviz.core.code import Function, UserCode
from evalviz.core.episode import RANDOM, Game
from evalviz.core.errors import BadFile, EvalvizError, UsageError
from evalviz.core.protocol import PROTOCOLS, Protocol
from evalviz.core.recipe import RECIPE_FILE, Fields, Recipe, applicable, check_fields, read_recipe
from evalviz.core.series import Checkpoint, Series
from evalviz.core.settings import short_count
from evalviz.core.text import listing
from evalviz.evaluation import trial
from evalviz.evaluation.context import Context
from evalviz.evaluation.options import Options
from evalviz.evaluation.run import Run
from evalviz.evaluation.survey import Known, survey
from evalviz.games import catalogue
from evalviz.games.catalogue import GameId
from evalviz.series.discover import discover
from evalviz.series.identity import run_identity


class NoGame(UsageError):
    """Neither the file nor its path names a game. `inspect` can still describe it."""

    def __init__(self, series: Series, facts: Facts) -> None:
        self.games = games_that_fit(facts)
        super().__init__(
            f"{series.checkpoints[-1].path}: neither the file nor its path names a game. "
            f"Its head fits {listing(self.games, 30) or 'no known game'}. Pass --game."
        )


def find_series(sources: Sequence[str], options: Options) -> list[Series]:
    """The source `random` is the random policy, unless a file has that name."""
    if not sources:
        raise UsageError("No source given. Name a checkpoint, a folder or a glob.")
    if options.game:
        catalogue.resolve(options.game)
    files = [source for source in sources if source != RANDOM or os.path.exists(source)]
    found = discover(files, options.step_pattern)
    if len(files) < len(sources):
        baseline = Checkpoint(path=RANDOM, sha256=RANDOM)
        found.append(Series(name=RANDOM, folder=".", pattern=RANDOM, checkpoints=(baseline,)))
    return found


def plan(
    context: Context, work: Sequence[tuple[Series, Options]], *, play: bool = True
) -> list[Run]:
    """Without `play`, no trial game is played, though a confirmed recipe is still recalled."""
    context.progress.start("Reading", sum(len(series.checkpoints) for series, _ in work))
    drafts: list[tuple[Run, Evidence | None]] = []
    for series, options in work:
        if series.checkpoints[0].sha256 == RANDOM:
            drafts += _baselines(series, options, [run for run, _ in drafts])
        else:
            drafts += _draft(context, series, options)
    context.progress.finish()
    for path, message in context.strays.items():
        if drafts:
            context.warnings.append(f"{path}: skipped, as it {message}")
        else:
            context.fail(path, message)
    for run, evidence in drafts:
        if evidence and run.status == "unchecked":
            trial.settle(context, run, evidence, play=play and run.options.trial is not False)
        _count_steps(run)
        context.progress.note(run.assumptions())
    context.store.flush()
    return [run for run, _ in drafts]


def user_fields(series: Series, options: Options) -> tuple[Fields, bool]:
    """The user's recipe fields, and whether a recipe file gave them."""
    beside = Path(series.folder) / RECIPE_FILE
    file = Path(options.recipe) if options.recipe else beside if beside.is_file() else None
    return (read_recipe(file) if file else {}) | check_fields(options.set, "set"), file is not None


def user_code(options: Options) -> UserCode:
    return UserCode(
        *(Function.read(text) if text else None for text in (options.model, options.observe))
    )


def _draft(context: Context, found: Series, options: Options) -> Iterator[tuple[Run, Evidence]]:
    (user, from_file), code = user_fields(found, options), user_code(options)
    parts, known = survey(context, found, Recipe(**user), code)
    for series in parts:
        series = _with_progress(series, known, options)
        latest = series.checkpoints[-1]
        facts = known[latest.sha256]
        dialect = recognise(facts, latest.path)
        game_id, warnings = _game(series, facts, options)
        evidence = Evidence(facts, dialect, game_id, user, observed=code.observe is not None)
        try:
            recipe, origins = evidence.recipe()
        except BadFile as error:
            more = len(series.checkpoints) - 1
            context.fail(
                latest.path, f"{error}{f' The same holds for {more} more files.' if more else ''}"
            )
            continue
        settled = from_file or (
            dialect.settled in ("always", recipe.observation) and not facts.warnings
        )
        algorithm, train_seed = run_identity(series)
        protocol, reason = choose_protocol(options, game_id)
        run = Run(
            series=series,
            chosen=choose(series, options),
            options=options,
            algorithm=options.algorithm or facts.algorithm or algorithm,
            train_seed=train_seed or facts.train_seed
            if options.train_seed is None
            else str(options.train_seed),
            game=game_id.game,
            protocol=protocol,
            protocol_reason=reason,
            recipe=recipe,
            origins=origins,
            dialect=dialect.name,
            status="settled" if settled and not options.trial else "unchecked",
            network=(f"{facts.container} file", *facts.description),
            code=code,
            warnings=[
                *warnings,
                *facts.warnings,
                *_duplicates(series, known),
                *_normaliser(series),
            ],
        )
        yield run, evidence


def _baselines(series: Series, options: Options, others: list[Run]) -> list[tuple[Run, None]]:
    """Random play on --game, or else on each game of the runs beside it, under their protocol."""
    if options.game:
        game_id = _variant(catalogue.resolve(options.game), options)
        settings = [(game_id.game, *choose_protocol(options, game_id))]
    else:
        settings = list(
            dict.fromkeys((run.game, run.protocol, run.protocol_reason) for run in others)
        )
    if not settings:
        raise UsageError("The random policy needs a game. Pass --game.")
    runs = []
    for game, protocol, reason in settings:
        plain = Recipe() if game.atari else Recipe(observation="vector", stack=1, scale=1.0)
        user = user_fields(series, options)[0] if options.game else {}
        recipe = Recipe(**applicable(plain.but(**user)))
        run = Run(
            series=replace(series, name=RANDOM if len(settings) == 1 else f"{RANDOM}_{game.name}"),
            chosen=series.checkpoints,
            options=options,
            algorithm=RANDOM,
            train_seed=None if options.train_seed is None else str(options.train_seed),
            game=game,
            protocol=protocol,
            protocol_reason=reason,
            recipe=recipe,
            origins={name: "user" if name in user else "default" for name in applicable(recipe)},
            dialect="random policy",
        )
        runs.append((run, None))
    return runs


def _with_progress(series: Series, known: Known, options: Options) -> Series:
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
        if (step is None and agree) or (facts.self_described and not options.step_pattern):
            step = facts.step
        unit = numbered.unit if numbered else None
        if dialect.unit and (
            unit is None or dialect.name in ("play.py", "Lightning", "Lightning Bolts")
        ):
            unit = dialect.unit
        if step == facts.step and facts.unit:
            unit = facts.unit
        checkpoints.append(
            replace(checkpoint, step=step, unit=None if step is None else options.unit or unit)
        )
    checkpoints.sort(key=lambda checkpoint: (checkpoint.step is None, checkpoint.step or 0))
    return replace(series, checkpoints=tuple(checkpoints))


def _count_steps(run: Run) -> None:
    per_step = {"steps": 1, "frames": run.recipe.skip if run.game.atari else 1}

    def counted(checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.step is None or checkpoint.unit not in per_step:
            return checkpoint
        return replace(checkpoint, agent_steps=checkpoint.step // per_step[checkpoint.unit])

    run.series = replace(run.series, checkpoints=tuple(map(counted, run.series.checkpoints)))
    run.chosen = tuple(map(counted, run.chosen))


def choose(series: Series, options: Options) -> tuple[Checkpoint, ...]:
    every = series.checkpoints
    if options.steps:
        have = {checkpoint.step: checkpoint for checkpoint in every if checkpoint.step is not None}
        if missing := [step for step in options.steps if step not in have]:
            raise EvalvizError(
                f"{series.folder}: has no checkpoint at {short_count(missing[0])}. "
                "Choose from "
                f"{listing([short_count(step) for step in have], 12) or 'none: use --pick'}."
            )
        return tuple(have[step] for step in sorted(set(options.steps)))
    count = min(options.pick or len(every), len(every))
    if count == 1:
        return every[-1:]
    return tuple(every[round(i * (len(every) - 1) / (count - 1))] for i in range(count))


def _game(series: Series, facts: Facts, options: Options) -> tuple[GameId, list[str]]:
    """From --game, else the file, else the path. A source that disagrees earns a warning."""
    named = [catalogue.resolve(options.game)] if options.game else []
    with contextlib.suppress(UsageError):  # a bundle's `env` may be anything
        named += [catalogue.resolve(facts.game)] if facts.game else []
    in_path = list(catalogue.games_in_path(series.checkpoints[-1].path))
    if not named and not in_path:
        raise NoGame(series, facts)
    first, *others = named + in_path
    warnings = []
    rivals = {other.game.name.split("-v")[0] for other in others} - {first.game.name.split("-v")[0]}
    if rivals:
        warnings.append(
            f"played as {first.game.name}, but its file or path names {listing(sorted(rivals))}."
        )
    # A bare `pong` says nothing of the version, so a full id for the same game still counts.
    versions = [
        g for g in (first, *others) if g.game == first.game and re.search(r"v\d$", g.spelling)
    ]
    return _variant((versions or [first])[0], options), warnings


def _variant(game_id: GameId, options: Options) -> GameId:
    if options.mode is None and options.difficulty is None:
        return game_id
    if not game_id.game.atari:
        raise UsageError(f"{game_id.game.name} has no modes or difficulties. Drop those options.")
    from evalviz.games.emulator import variant

    game: Game = variant(game_id.game, options.mode, options.difficulty)
    return game_id._replace(game=game)


def choose_protocol(options: Options, game_id: GameId) -> tuple[Protocol, str]:
    if options.protocol:
        name, reason = options.protocol, "as asked"
    elif game_id.sticky:
        name, reason = "sticky", "chosen because a v5 or v0 id trains with sticky actions"
    else:
        name, reason = "noops", "the default"
    asked = {
        key: value
        for key in Protocol.__struct_fields__
        if (value := getattr(options, key)) is not None
    }
    if asked:
        reason = f"{name} ({reason}) with {', '.join(asked)} set"
    protocol = replace(PROTOCOLS[name], **asked)
    if not game_id.game.atari:  # of the rules, only exploration and a cap mean anything
        protocol = Protocol(epsilon=protocol.epsilon, max_frames=protocol.max_frames)
    return protocol, reason


def _duplicates(series: Series, known: Known) -> list[str]:
    same: dict[str, list[Checkpoint]] = defaultdict(list)
    for checkpoint in series.checkpoints:
        same[known[checkpoint.sha256].digest or checkpoint.sha256].append(checkpoint)
    return [
        f"checkpoints {listing([c.label for c in group])} "
        f"{'are byte-identical' if len({c.sha256 for c in group}) == 1 else 'hold identical weights'}"
        ", so they cannot show progress."
        for group in same.values()
        if len(group) > 1
    ]


def _normaliser(series: Series) -> list[str]:
    saved = (
        Path(series.folder).glob("*vecnormalize*.pkl"),
        Path(series.folder).glob("*/vecnormalize.pkl"),
    )
    if not any(next(files, None) for files in saved):
        return []
    return [
        "trained with VecNormalize, whose statistics are not applied. Apply them with --observe."
    ]
