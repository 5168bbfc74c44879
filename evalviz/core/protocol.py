"""The rules of an evaluation."""

import msgspec


class Protocol(msgspec.Struct, frozen=True, kw_only=True):
    """`noops` is the most no-op frames a game starts with; `max_frames` counts emulator frames."""

    sticky: float = 0.0
    noops: int = 30
    epsilon: float = 0.001
    max_frames: int = 108_000
    fire: bool = True

    @property
    def name(self) -> str:
        return next((name for name, rules in PROTOCOLS.items() if rules == self), "custom")

    def describe(self, atari: bool = True) -> str:
        if not atari:
            cap = f", cap {self.max_frames:,} steps" * (self.max_frames != Protocol().max_frames)
            return f"{self.name} (epsilon {self.epsilon:g}{cap})"
        return (
            f"{self.name} (sticky {self.sticky:g}, "
            f"{f'1-{self.noops}' if self.noops else 'no'} no-ops, epsilon {self.epsilon:g}, "
            f"cap {self.max_frames:,} frames, {'' if self.fire else 'no '}FIRE after a lost life)"
        )


PROTOCOLS = {
    "noops": Protocol(),
    "greedy": Protocol(epsilon=0.0),
    "nature": Protocol(epsilon=0.05, max_frames=18_000),
    "sticky": Protocol(sticky=0.25, noops=0),
}
