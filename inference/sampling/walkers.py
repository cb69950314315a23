"""Hamiltonian walkers in teams: their warm-up, which they all learn from, and their draws."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable

import numpy as np

from triptych import costs
from triptych.inference.sampling.metric import Coupling, Metric, refitted, trusted_mean
from triptych.inference.sampling.trajectories import Flow, Move, State
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Density
from triptych.models.protocol.plans import Hamiltonian
from triptych.runtime import in_threads, slices

_ACCEPTED, _MOST_STEPS, _MOST_WINDOWS = 0.86, 128, 10
_LENGTH = 2.1  # of a trajectory, in sds: a little over the quarter turn that forgets its start
_PROBES = 1200  # gradients, to learn how the other coordinates follow the lead
_REMEMBERED = 10_000_000  # values, in a window of the warm-up


def _gradient_work(density: Density) -> tuple[float, float]:
    return density.gradient_work or (costs.TEAM_CALL, density.cost)


def _teams(density: Density, chains: int, draws: int) -> tuple[int, int]:
    """How many teams there are, and walkers in each. A team shares its calls, and has a thread."""
    overhead, cost = _gradient_work(density)
    if cost > costs.LONE_WALKER:
        return chains * math.ceil(4 / chains), 1
    teams = 1 if cost < costs.THREADED_WALKER else 2
    walkers = min(max(int(2 * teams * overhead / cost), 32 // teams), chains * draws // 60, 128)
    return teams, chains * math.ceil(max(walkers, 16) / teams / chains)


class Walkers:
    def __init__(self, plan: Hamiltonian, chains: int, draws: int, rng: Random) -> None:
        teams, size = _teams(plan.density, chains, draws)
        density, self._rng, self._streams = plan.density, rng, rng.spawn(teams)
        self._round, self._teams = plan.shape == "round", slices(teams * size, size)
        if plan.frames:
            centre, root = plan.frames[0]
        else:
            density.rescale(centre := density.start)
            root = density.units / np.where(density.curved | self._round, 2, 10)
        lead = np.arange(density.size) if plan.lead is None else plan.lead
        self.flow, self.count = Flow(density, Metric.of(centre, root, lead)), teams * size
        self.step, self.length = 0.5, _LENGTH
        self._spent = np.zeros((teams, 2))
        """By team, the cost of first trajectories and of retracing."""
        self._place(rng.standard_normal((density.size, self.count)))
        for _ in range(30):  # a start with no density moves toward the centre
            state = self._gathered()
            if not (lost := ~np.isfinite(state.height + state.slope.sum(axis=0))).any():
                break
            self._place(state.z * np.where(lost, 0.3, 1))

    def _each[T](self, work: Callable[[int], T]) -> list[T]:
        return list(in_threads(work, range(len(self._teams)), np.inf))

    def _place(self, z: Array) -> None:
        self._states = self._each(lambda t: self.flow.at(z[:, self._teams[t]].copy()))

    def _gathered(self) -> State:
        return State(*(np.concatenate(x, axis=-1) for x in zip(*self._states, strict=True)))

    @property
    def steps(self) -> int:
        return max(2, math.ceil(self.length / self.step - 0.3))

    @property
    def cost(self) -> float:
        """Of one move by every walker."""
        overhead, each = _gradient_work(self.flow.density)
        return (self.count * each + len(self._teams) * overhead) * min(self.steps, _MOST_STEPS)

    @property
    def spent(self) -> float:
        return float(self._spent.sum())

    @property
    def struggling(self) -> bool:
        """Whether a few walkers' finer steps hold up the rest so, that NUTS would be quicker."""
        first, again = self._spent.sum(axis=0)
        return bool(again > max(3 * first, costs.DEAR_RUN / 3))

    def _move(self, team: int, steps: int, shares: Array | None = None) -> Move:
        """Steps vary in size and number, lest they resonate. In the warm-up each has a share."""
        rng, own = self._streams[team], self._teams[team]
        step = min(self.step, self.length / steps) * rng.uniform(0.7, 1.25, own.stop - own.start)
        step *= 1 if shares is None else shares[own]
        steps += int(rng.integers(-(steps // 3), steps // 3 + 1))
        move = self.flow.move(self._states[team], step, steps, rng, retry=shares is None)
        self._states[team], work = move.state, np.array(_gradient_work(self.flow.density))
        self._spent[team] += steps * work @ [1, len(step)], work @ move.retraced
        return move

    def _window(self, moves: int, most_steps: int) -> State:
        """Adapt the step, and return the states after the first few moves."""
        seen: deque[State] = deque(maxlen=_REMEMBERED // self.flow.density.size // self.count + 4)
        shares, logs = np.ones(self.count), []
        for i in range(moves):
            steps = min(self.steps, most_steps)
            found = self._each(lambda t: self._move(t, steps, shares))  # noqa: B023
            chance = np.concatenate([move.chance for move in found])
            failed = np.concatenate([move.failed & (move.chance < 0.5) for move in found])
            shares = np.where(failed, shares / 4, np.minimum(3 * shares, 1))
            gap = max(chance.mean() - _ACCEPTED - 3 * failed.mean(), -1)
            gain = min(1.5, 0.4 * np.sqrt(self.count)) / np.sqrt(1 + i / 4)
            self.step = min(self.step * np.exp(gain * gap), 1.6)
            if i >= moves // 4:
                seen.append(self._gathered())
                logs.append(np.log(self.step))
        self.step = float(np.exp(np.mean(logs[len(logs) // 2 :])))
        return State(*(np.concatenate(x, axis=-1) for x in zip(*seen, strict=True)))

    def _coupling(self, seen: State) -> Coupling | None:
        """By differences, at the latest states."""
        if len(lead := self.flow.metric.lead) == len(seen.z):
            return None
        probed = max(min(_PROBES // len(lead), 4 * self.count), 16)
        z, _, slope = seen.take(slice(-probed, None))

        def changes(job: tuple[Array, slice]) -> Array:
            places, own = job
            nudges = 1e-3 * (np.arange(len(z))[:, None] == places)
            found = self.flow.slopes((z[:, None, own] + nudges[..., None]).reshape(len(z), -1))
            return np.asarray((found.reshape(*nudges.shape, -1) - slope[:, None, own]) / 1e-3)

        size, found = self._teams[0].stop, np.empty((2, len(z), len(lead)))
        walkers, centred = slices(z.shape[1], size), z - z.mean(axis=1, keepdims=True)
        for part in slices(len(lead), max(1, 8 * size // z.shape[1])):
            columns = slices(part.stop - part.start, size // z.shape[1])
            jobs = [(lead[part][these], own) for these in columns for own in walkers]
            done = [*in_threads(changes, jobs, np.inf if len(self._teams) > 1 else 0)]
            rows = [done[row] for row in slices(len(done), len(walkers))]
            for j, own in enumerate(np.block(rows).swapaxes(0, 1), part.start):
                own[lead] = 0
                found[:, :, j] = trusted_mean(own), trusted_mean(centred * own)
        return Coupling(*found)

    def _stragglers(self) -> Array:
        heights = self._gathered().height
        low, middle, high = np.quantile(heights, [0.25, 0.5, 0.75], method="higher")
        return np.asarray(
            ~(heights > middle - 6 * (high - low) - 10 - np.sqrt(len(self.flow.metric.centre)))
        )

    def warm_up(self) -> bool:
        """Refit the metric after each window until it settles, and say whether it did."""
        moves, before = math.ceil(max(6, 100 / self.count)), np.inf
        self._window(moves // 2 if self._round else 2 * moves, 8)
        for window in range(_MOST_WINDOWS):
            if (lost := self._stragglers()).any():
                z = self._gathered().z
                z[:, lost] = z[:, self._rng.choice(np.flatnonzero(~lost), lost.sum())]
                self._place(z)
            seen = self._window(
                int(moves * 1.4 ** max(window - 2, 0)), min(16 * 2**window, _MOST_STEPS)
            )
            old = self.flow.metric
            if not np.isfinite(seen.slope).all() or (window > 2 and self.steps > _MOST_STEPS):
                return False
            metric, change, widest = refitted(old, seen.z, seen.slope, self._coupling(seen))
            self.flow, self.length = Flow(self.flow.density, metric), widest * _LENGTH
            self._place(metric.standardised(old.points(self._gathered().z)))
            self.step = max(self.step, 0.3) if change > 1 else self.step
            settled, before = change < 0.4 or (window > 1 and 0.85 * before < change < 1), change
            # Walkers that have yet to learn a coupling move too slowly to show a change.
            if settled and (window or len(old.lead) == len(old.centre)):
                break
        self._window(moves, _MOST_STEPS)
        return self.steps <= _MOST_STEPS

    def run(
        self, draws: int, thin: int, advance: Callable[[int], object], patient: bool
    ) -> dict[str, Array]:
        """θ and the statistics, by walker and draw. Unless `patient`, none once `struggling`."""
        density, steps, found = self.flow.density, min(self.steps, _MOST_STEPS), dict[str, Array]()

        def work(team: int, part: slice) -> dict[str, Array]:
            z, chance, energy, diverging = [], [], [], []
            for _ in range(part.start, part.stop):
                moves = [self._move(team, steps) for _ in range(thin)]
                z.append(moves[-1].state.z)
                chance.append(moves[-1].chance)
                energy.append(moves[-1].energy)
                diverging.append(np.any([move.failed for move in moves], axis=0))
            points = self.flow.metric.points(np.hstack(z)).T
            theta = density.draw(points, self._streams[team]).reshape(len(z), z[0].shape[1], -1)
            return {
                "theta": theta,
                "acceptance_rate": np.array(chance),
                "energy": np.array(energy),
                "diverging": np.array(diverging),
            }

        most = min(2 * costs.PROPOSAL_BATCH / self.cost / thin, 2**22 / self.count / density.size)
        for part in slices(draws, min(most, 8)):
            if self.struggling and not patient:
                return {}
            for team, own in zip(self._teams, self._each(lambda t: work(t, part)), strict=True):  # noqa: B023
                for name, x in own.items():
                    if name not in found:
                        found[name] = np.empty((self.count, draws, *x.shape[2:]), x.dtype)
                    found[name][team, part] = x.swapaxes(0, 1)
            advance(part.stop - part.start)
        return found
