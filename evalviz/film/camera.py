"""Turns a game into a reel. This runs in the workers, while the command draws earlier reels."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from evalviz.core.episode import Episode
from evalviz.core.errors import EvalvizError, one_line
from evalviz.evaluation.tasks import Accelerate, Agent
from evalviz.film.options import FilmOptions
from evalviz.film.reel import Reel, Shot, Spool, richest
from evalviz.film.sprites import HISTORY, Sprites
from evalviz.games.session import Session

LEAD_STEPS = HISTORY  # even at one frame a step, enough to see sprites take turns


@dataclass(frozen=True)
class Shoot:
    """Films `episode`, or with none, game `index` of `seed` as it is played."""

    agent: Agent
    episode: Episode | None
    seed: int
    index: int
    options: FilmOptions
    path: str

    def run(self, accelerate: Accelerate | None = None) -> Iterator[Reel]:
        from evalviz.rollout.play import play
        from evalviz.rollout.replay import replay

        agent, options, episode = self.agent, self.options, self.episode
        limit = (
            options.start + options.clip_steps
            if options.clip_steps and not options.highlight
            else None
        )

        def live(limit: int | None, camera: "Camera | None" = None) -> Episode:
            [game] = play(
                agent.setup,
                agent.network(),
                self.seed,
                [self.index],
                code=agent.code,
                limit=limit,
                watch=camera,
            )
            return game

        if episode is None and (options.overlay or options.highlight or options.start):
            episode = live(limit and limit + 1)  # these need to know what comes next
        try:
            with open(self.path, "wb") as file:
                reel = Reel(self.path)
                start, stop = window(episode, options) if episode else (0, limit)
                camera = Camera(agent, options, episode, start, reel, Spool(reel, file))
                if episode is None:
                    live(limit, camera)
                else:
                    see = options.needs_network or "input" in options.overlay
                    for session in itertools.islice(
                        replay(agent.setup, episode, agent.code, see=see), (stop or 0) + 1
                    ):
                        camera(session)
        except OSError as error:
            raise EvalvizError(
                f"cannot be filmed ({one_line(error)}). Set TMPDIR to a roomier disk."
            ) from error
        reel.q_spread = float(np.percentile(camera.spreads or [0], 90))
        yield reel

    def without(self, result: Reel) -> "Shoot":
        return self


def window(episode: Episode, options: FilmOptions) -> tuple[int, int]:
    """The steps to film. A start past the game's end gives its closing stretch."""
    steps = episode.outcome.steps
    length = min(options.clip_steps or steps, steps)
    start = options.start if options.start < steps else steps - length
    if options.highlight and length < steps:
        start = richest(episode.rewards, steps, length)
    return start, min(start + length, steps)


class Camera:
    """Call it with the game at its first decision, and after each step."""

    def __init__(
        self,
        agent: Agent,
        options: FilmOptions,
        episode: Episode | None,
        start: int,
        reel: Reel,
        spool: Spool,
    ) -> None:
        self._options, self._episode, self._start = options, episode, start
        self._reel, self._spool = reel, spool
        self._network = agent.network() if options.needs_network else None
        self._between: list[np.ndarray] = []
        self._known = np.zeros(256, bool)
        self._colours: dict[int, tuple[int, int, int]] = {}
        self._before = 0.0, 0
        self.spreads: list[float] = []
        self._saliency = None
        if "saliency" in options.overlay and self._network:
            from evalviz.film.saliency import Saliency

            self._saliency = Saliency(self._network, agent.setup.recipe, options.saliency)

    def __call__(self, session: Session) -> None:
        step, atari = len(session.actions), session.setup.game.atari
        if step == 0:
            reel = self._reel
            reel.step_seconds = session.frame_seconds * (session.setup.recipe.skip if atari else 1)
            reel.seconds = session.frame_seconds if self._options.smooth else reel.step_seconds
        if atari and step == max(self._start - LEAD_STEPS, 0):
            self._sprites = Sprites(*session.screen().shape)
            session.on_frame = lambda: self._grab(session)
            self._grab(session)
        if step > self._start or session.done:
            for picture in self._between[:-1]:
                self._add(Shot(picture, *self._before))
            self._add(self._shot(session, self._sprites.picture() if atari else session.rgb()))
        self._between.clear()
        self._before = session.score, session.lives

    def _grab(self, session: Session) -> None:
        screen, frames = session.screen(), self._sprites.frames
        changed = screen[screen != frames[-1]] if frames else screen
        # Colours come from the emulator, as palettes differ by ROM.
        if not self._known[changed].all():
            rgb = session.rgb().reshape(-1, 3)
            for index, first in zip(*np.unique(screen, return_index=True), strict=True):
                if not self._known[index]:
                    red, green, blue = rgb[first].tolist()
                    self._colours[int(index)], self._known[index] = (red, green, blue), True
        frames.append(screen)
        if self._options.smooth:
            self._between.append(self._sprites.picture())

    def _add(self, shot: Shot) -> None:
        self._spool.add(replace(shot, colours=self._colours) if self._colours else shot)
        self._colours = {}

    def _shot(self, session: Session, picture: np.ndarray) -> Shot:
        step, overlays, reel = len(session.actions), self._options.overlay, self._reel
        shot = Shot(picture, session.score, session.lives, over=session.done)
        shot.reward, shot.died = session.score - self._before[0], session.deaths[-1:] == [step - 1]
        if "input" in overlays:
            shot.state = session.state()
            reel.state_shape = shot.state.shape
        if self._network and self._episode:
            state = session.state()
            shot.q = self._network.q(state[None])[0]
            shot.action = self._episode.actions[step] if step < len(self._episode.actions) else None
            self.spreads.append(float(np.ptp(shot.q)))
            reel.value_range = _widen(reel.value_range, shot.q.max(keepdims=True))
            if "q" in overlays and (returns := self._network.returns(state[None])) is not None:
                shot.returns = returns[
                    0, int(shot.q.argmax()) if shot.action is None else shot.action
                ]
                reel.return_range = _widen(reel.return_range, shot.returns)
            if self._saliency:
                shot.saliency = self._saliency.levels(state, picture.shape[:2])
        return shot


def _widen(limits: tuple[float, float], values: np.ndarray) -> tuple[float, float]:
    return min(limits[0], float(values.min())), max(limits[1], float(values.max()))
