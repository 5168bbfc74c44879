"""Rebuilds a recorded game, without its network."""

from collections.abc import Iterator

from evalviz.core.code import NO_CODE, UserCode
from evalviz.core.episode import Episode, Setup
from evalviz.core.errors import EvalvizError
from evalviz.games.session import Session
from evalviz.games.start import open_session


def replay(
    setup: Setup, episode: Episode, code: UserCode = NO_CODE, *, see: bool = True
) -> Iterator[Session]:
    """Yield the game at its first decision, and again after each step.

    Every step's reward is held to the record, so a film can never show another game.
    """
    outcome = episode.outcome
    session = open_session(setup, outcome.seed, outcome.index, code, see=see)
    rewards = dict(episode.rewards)
    try:
        session.begin()
        yield session
        for step, action in enumerate(episode.actions):
            strayed = session.done or session.step(action) != rewards.get(step, 0)
            if step == outcome.steps - 1:
                strayed |= (session.score, session.frames) != (outcome.score, outcome.frames)
            if strayed:
                raise EvalvizError(
                    f"Game {outcome.index} of {setup.game.name} does not replay to its recorded "
                    f"score, from step {step}. Play it again with --fresh."
                )
            yield session
    finally:
        session.close()
