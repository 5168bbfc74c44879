"""The best action, the same one on any back end and in any batch."""

import numpy as np

from evalviz.agents.network import Network
from evalviz.core.errors import BadFile

# A float32 gap is trusted only if it is this many times the largest error yet measured.
SAFETY = 8
RELATIVE_FLOOR = 8e-6
AUDIT_EVERY = 256
EXACT_TIE = 1e-11


class Greedy:
    """Near-ties are recomputed alone in float64, so the answer is always float64's.

    How near is near depends on the network, so each recomputation also measures the error, and
    some states are recomputed just for that.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self._error = 0.0
        self._calls = 0

    def __call__(self, states: np.ndarray, noise: np.ndarray | None = None) -> list[int]:
        audit = self._calls < 4 or self._calls % AUDIT_EVERY == 0
        self._calls += 1
        choices = []
        for i, row in enumerate(self.network.q(states, noise).tolist()):
            ranked = sorted(row)
            if not abs(sum(row)) < float("inf"):
                raise BadFile("gives non-finite Q values. Check the recipe's scale.")
            margin = max(SAFETY * self._error, RELATIVE_FLOOR * max(ranked[-1], -ranked[0]))
            if len(row) > 1 and (ranked[-1] - ranked[-2] <= margin or (audit and i == 0)):
                exact = self.network.exact(
                    states[i : i + 1], None if noise is None else noise[i : i + 1]
                )[0]
                self._error = max(self._error, float(np.abs(exact - row).max()))
                # Even float64 differs in its last bits between machines: take the first of equals.
                choices.append(
                    int(np.argmax(exact >= exact.max() - EXACT_TIE * np.abs(exact).max()))
                )
            else:
                choices.append(row.index(ranked[-1]))
        return choices
