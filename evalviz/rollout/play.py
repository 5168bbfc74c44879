"""The one play loop: a few games in lockstep behind a batched forward pass."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from evalviz.agents.greedy import Greedy
from evalviz.agents.incremental import incremental
from evalviz.agents.network import Network
from evalviz.core.code import NO_CODE, UserCode
from evalviz.core.episode import Episode, Setup
from evalviz.games.session import Session, chance
from evalviz.games.start import open_session

# On a CPU the cost a state stops falling at about this batch, and each lane costs a ROM load.
LANES = 16


class _Lane:
    def __init__(self, session: Session, shortcut: Callable[[], None] | None) -> None:
        self.session, self.shortcut = session, shortcut
        self.explore = chance(session.seed, session.index, "epsilon").random
        self.frames: list[np.ndarray] = []
        self.best = 0
        self._noise: np.random.RandomState | None = None

    def noise(self, size: int) -> np.ndarray:
        if self._noise is None:
            draw = chance(self.session.seed, self.session.index, "noise").random()
            self._noise = np.random.RandomState(int(draw * 2**32))  # its stream never changes
        normal = self._noise.standard_normal(size).astype(np.float32)
        return np.asarray(np.sign(normal) * np.sqrt(np.abs(normal)))


def play(
    setup: Setup,
    network: Network | None,
    seed: int,
    indices: Iterable[int],
    *,
    code: UserCode = NO_CODE,
    limit: int | None = None,
    lanes: int = LANES,
    watch: Callable[[Session], None] | None = None,
) -> Iterator[Episode]:
    """Yield each game as it ends, or after `limit` steps. No network means random play.

    `watch` is shown each game at its first decision, and again after each step. Only
    unwatched games take shortcuts.
    """
    waiting = iter(indices)
    greedy = None
    epsilon = setup.protocol.epsilon if network else 1.0
    playing: list[_Lane] = []
    try:
        while True:
            while len(playing) < lanes and (index := next(waiting, None)) is not None:
                session = open_session(setup, seed, index, code, see=bool(network or watch))
                by_chance = bool(epsilon or setup.recipe.noise)
                playing.append(
                    _Lane(session, None if watch or limit else session.shortcut(by_chance))
                )
                session.begin()
                if watch:
                    watch(session)
            if not playing:
                return
            if network:
                greedy = greedy or Greedy(incremental(network, playing[0].session.state()))
                _decide(playing, greedy)
            for lane in playing.copy():
                session, action = lane.session, lane.best
                if not session.done:
                    if epsilon and lane.explore() < epsilon:
                        action = int(lane.explore() * len(session.choices))
                    # In a frozen game no choice matters, and one action makes it quick to skip.
                    session.step(0 if session.frozen else action)
                    if lane.shortcut and not session.done:
                        lane.shortcut()
                    if watch:
                        watch(session)
                if session.done or len(session.actions) == limit:
                    playing.remove(lane)
                    session.close()
                    yield session.record()
    finally:
        for lane in playing:
            lane.session.close()


def _decide(playing: list[_Lane], greedy: Greedy) -> None:
    noise_size = greedy.network.noise_size
    asking, frames = [], []
    for lane in playing:
        stack = lane.session.stacked()
        # While the picture stands still the frames are the same objects, and the answer stands.
        if noise_size or list(map(id, stack)) != list(map(id, lane.frames)):
            lane.frames = stack
            asking.append(lane)
            frames += stack
    if asking:
        states = np.concatenate(frames).reshape(len(asking), -1, *frames[0].shape[1:])
        noise = np.stack([lane.noise(noise_size) for lane in asking]) if noise_size else None
        for lane, best in zip(asking, greedy(states, noise), strict=True):
            lane.best = best
