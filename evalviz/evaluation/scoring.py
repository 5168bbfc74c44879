"""Plays the games that the store lacks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from evalviz.core.episode import RANDOM, Episode
from evalviz.core.series import Checkpoint
from evalviz.evaluation.context import Context
from evalviz.evaluation.run import Run
from evalviz.evaluation.tasks import Agent, Failure, Play
from evalviz.games.session import noop_count

SHARD_BLOCK = 4


@dataclass
class Gap:
    """Games to play for one agent. `twins` maps a game to others certain to be identical."""

    agent: Agent
    seed: int
    indices: list[int]
    twins: dict[int, list[int]] = field(default_factory=dict)

    @property
    def games(self) -> int:
        return len(self.indices) + sum(map(len, self.twins.values()))


Wanted = Sequence[tuple[Run, Checkpoint, int]]


def gaps(context: Context, wanted: Wanted) -> list[Gap]:
    """What is missing of each (run, checkpoint, seed). Identical files are played once."""
    needs: dict[tuple[str, int], tuple[Agent, set[int]]] = {}
    for run, checkpoint, seed in wanted:
        agent, options = run.agent(checkpoint), run.options
        key = agent.setup.key
        stored = (
            set()
            if options.fresh
            else {o.index for o in context.store.outcomes(key, seed, options.episodes)}
        )
        # Shards go by hash, not by place in a list, so they agree even if new files appear.
        (shard, shards), offset = options.part, int(key[:8], 16)
        mine = {i for i in range(options.episodes) if (offset + i // SHARD_BLOCK) % shards == shard}
        if mine - stored:
            needs.setdefault((key, seed), (agent, set()))[1].update(mine - stored)
    return [
        _without_twins(agent, seed, sorted(indices))
        for (_, seed), (agent, indices) in needs.items()
    ]


def _without_twins(agent: Agent, seed: int, indices: list[int]) -> Gap:
    """With no other randomness, games that start with the same no-ops are one game."""
    setup = agent.setup
    chance = (
        setup.protocol.epsilon
        or setup.protocol.sticky
        or setup.recipe.skip_jitter
        or setup.recipe.noise
    )
    if chance or setup.code or setup.weights == RANDOM or not setup.game.atari:
        return Gap(agent, seed, indices)
    starts: dict[int, list[int]] = {}
    for index in indices:
        starts.setdefault(noop_count(setup.protocol.noops, seed, index), []).append(index)
    twins = {first: others for first, *others in starts.values()}
    return Gap(agent, seed, list(twins), twins)


def fill(context: Context, wanted: Wanted, label: str = "Scoring") -> None:
    """Each game is stored as it ends. A file that fails is noted, and the rest go on."""
    missing = gaps(context, wanted)
    if not missing:
        return
    context.consider_gpu(missing[0].agent, sum(len(gap.indices) for gap in missing))
    twins = {(gap.agent.setup, gap.seed): gap.twins for gap in missing}
    executor = context.executor
    context.progress.start(label, sum(gap.games for gap in missing))

    def tasks() -> Iterator[Play]:
        left = sum(len(gap.indices) for gap in missing)
        for gap in missing:
            # Large tasks keep batches full. Checkpoints differ in how long they last, so with
            # several, the last tasks are smaller, to keep every core busy to the end.
            share = math.ceil(left / executor.size / min(len(missing), 2))
            count = math.ceil(len(gap.indices) / min(share, executor.chunk))
            for first in range(count):
                yield Play(gap.agent, gap.seed, tuple(gap.indices[first::count]))
            left -= len(gap.indices)

    for results in executor.run(tasks()):
        played = []
        for task, result in results:
            if isinstance(result, Failure):
                context.fail(task.agent.path, result.message)
                continue
            copies = twins[task.agent.setup, task.seed].get(result.outcome.index, [])
            played += [
                (task.agent.setup, game)
                for game in (result, *(_as_game(result, i) for i in copies))
            ]
        context.store.add(played)
        context.played += len(played)
        context.progress.advance(len(played))
    context.progress.finish()


def _as_game(episode: Episode, index: int) -> Episode:
    return replace(episode, outcome=replace(episode.outcome, index=index))
