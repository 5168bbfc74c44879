"""Opens a game of whichever kind."""

from evalviz.core.code import NO_CODE, UserCode
from evalviz.core.episode import Setup
from evalviz.games.session import Session


def open_session(
    setup: Setup, seed: int, index: int, code: UserCode = NO_CODE, *, see: bool = True
) -> Session:
    """A game that has not begun. Each kind's imports are slow, so only the one needed is made."""
    if setup.game.atari:
        from evalviz.games.atari import AtariSession

        return AtariSession(setup, seed, index, code.observe, see)
    from evalviz.games.vector import VectorSession

    return VectorSession(setup, seed, index, code.observe)
