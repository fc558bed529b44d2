"""Fits a model of reuse to the history, which says how long each kind of stretch of a chain is worth keeping.

It is a proportional hazards model: the rate at which a stretch is reused is a curve over its age, times a factor for
each of its traits. Keeping a stretch gains hits and occupies memory for some time. Given a price for memory, each kind
has one lifetime with the best net gain. The price is chosen so that those lifetimes fill the capacity.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvconnector.eviction.history import History

_Ints = NDArray[np.int64]
_Floats = NDArray[np.float64]

FIRST_TURN, LATER_TURN, SHARED = _AUDIENCES = range(3)
"""Who has used a stretch: one request, several turns of one conversation, or several conversations."""

_LEVEL_BITS = 5
_LEVELS = 1 << _LEVEL_BITS  # the values that one trait can take
_LIFETIMES = np.unique(np.round([0, *2 ** (np.arange(54) / 3)])).astype(np.int64)
_AGES, _WIDTHS = _LIFETIMES[1:], np.diff(_LIFETIMES)  # the end and the width of each age bucket
# The product of a stretch's factors is rounded to one of these. With its audience, that is its grade.
_PRODUCTS = 2 ** np.linspace(-4, 4, 49)
_PRIOR_BY_AGE, _PRIOR_BY_TRAIT = 1.0, 16.0  # the reuses after which the data weigh as much as the prior
_SIZE_POWER = 0.7  # of a mark's weight in the fit; weighted by plain size, a few long chains would decide it
_SWEEPS = 2  # iterations of the fit
_USUAL_SWING = 1.5  # the bytes per request may rise by this factor before that counts as a surge
_FADE_TURNOVERS, _FADE_AT_LEAST = 24, 500  # the half-life of old marks, so that a new workload is learned
_CLEAR_GAIN = 0.02  # if the model predicts this gain in hit rate over LRU, it gets full weight
_ENOUGH_REQUESTS = 128  # a model of fewer gets less weight
_OVERBOOKING = 1.02  # lifetimes are planned for this times the capacity, so that a lull leaves little of it idle
_PRICE_SPREAD = np.linspace(-0.15, 0.15, 5)  # in log(price)
_LONGEST = 16  # no lifetime is more than this many times LRU's


class Traits(NamedTuple):
    """The features of a stretch from which its reuse is predicted. Each is a small integer."""

    audience: int  # `FIRST_TURN`, `LATER_TURN` or `SHARED`; each has an age curve and factors of its own
    visits: int  # log2 of its visits or, if it is not shared, of its conversation's turns
    heat: int  # 2 * log2 of the same count with exponential decay
    pace: int  # 2 * log2 of the usual number of requests between two of those
    added: int  # log2 of the tokens that this turn added, in units of 128
    length: int  # log2 of the chain's tokens, in units of 128
    place: int  # 1 if its blocks are new; after a large addition, 2 more for each halving of the chain that reaches it

    @property
    def kind(self) -> int:
        """All the traits packed into one integer."""
        kind = 0
        for level in reversed(self):
            kind = kind * _LEVELS + (level if level < _LEVELS else _LEVELS - 1)
        return kind


def is_shared(kind: int) -> bool:
    return kind % _LEVELS == SHARED


class ReuseModel:
    """The model, fitted to `history` at the time `now` for a store of `capacity` bytes. Times count requests."""

    def __init__(self, history: History, now: int, capacity: int) -> None:
        born, returned, size, kind = history.columns("born", "returned", "size", "kind")
        ages, requests = np.where(returned > 0, returned, now) - born, max(1, now - int(born.min()) + 1)
        half_life = max(_FADE_AT_LEAST, _FADE_TURNOVERS * capacity * requests / size.sum(dtype=np.float64))
        fresh = 0.5 ** np.clip((now - born) / half_life, 0, 50)
        # The requests, with the same decay.
        counted = half_life / math.log(2) * -math.expm1(-math.log(2) * requests / half_life)
        weight = size**_SIZE_POWER * fresh
        by_age, self._factors = _fit(kind, ages, returned > 0, weight * (2 * counted / weight.sum()))
        arriving = np.bincount(self._grades(kind), size * fresh, len(_AUDIENCES) * len(_PRODUCTS)) / counted
        # Lifetimes that overfill the store lose far more hits than ones that leave it partly empty, so a surge in
        # traffic is allowed for at once.
        arriving *= max(1.0, history.bytes_per_request(now) / _USUAL_SWING / float(arriving.sum()))
        self.bytes_per_request = float(arriving.sum())
        """The bytes that a request is expected to use."""
        self.turnover = max(1.0, capacity / self.bytes_per_request)
        """How many requests it takes to use as many bytes as the store holds."""
        hits, held = _curves(by_age)
        # If all grades had the same lifetime.
        filled, earned = (np.einsum("g,ga->a", arriving, curve) for curve in (held, hits))
        self.horizon = int(np.interp(capacity, filled, _LIFETIMES))
        """How long LRU would keep a block that is not used again."""
        planned = capacity * _OVERBOOKING
        best = _filling(hits, held, arriving, planned)
        self._lifetimes = np.minimum(_LIFETIMES[best].mean(axis=1), _LONGEST * (1 + self.horizon))
        gain = _total(hits, best, arriving) - float(np.interp(_total(held, best, arriving), filled, earned))
        # When the predicted gain is small, errors in the model cost more than it gains.
        self._confidence = min(1.0, max(0.0, gain / self.bytes_per_request / _CLEAR_GAIN))
        # A loss from a guess at the very start would keep the store on LRU for long.
        self._confidence *= min(1.0, requests / _ENOUGH_REQUESTS) ** 2

    def lifetimes(self, kinds: list[int], trust: float) -> list[int]:
        """Return for how many requests to keep a stretch of each of `kinds`. As `trust` falls to 0, they near LRU's."""
        weight, best = trust * self._confidence, self._lifetimes[self._grades(np.array(kinds))]
        return [round((1 + own) ** weight * (1 + self.horizon) ** (1 - weight)) - 1 for own in best.tolist()]

    def _grades(self, kinds: _Ints) -> _Ints:
        audience, cells = _cells(kinds)
        grades: _Ints = audience * len(_PRODUCTS) + _PRODUCTS[:-1].searchsorted(self._factors.take(cells).prod(axis=0))
        return grades


_SHIFTS = _LEVEL_BITS * np.arange(1, len(Traits._fields))[:, None]
_FACTORS = (len(_SHIFTS), len(_AUDIENCES), _LEVELS)  # the shape of the table of factors
_ROWS = len(_AUDIENCES) * np.arange(len(_SHIFTS))[:, None]


def _cells(kinds: _Ints) -> tuple[_Ints, _Ints]:
    """Return each kind's audience and, with a row for each other trait, its place in the flattened table of factors."""
    audience = np.minimum(kinds & _LEVELS - 1, SHARED)
    return audience, (_ROWS + audience) * _LEVELS + (kinds >> _SHIFTS & _LEVELS - 1)


def _fit(kinds: _Ints, ages: _Ints, came_back: NDArray[np.bool_], weight: _Floats) -> tuple[_Floats, _Floats]:
    """Return each audience's rate of reuse by age bucket, and the table of factors. The arguments are by mark.

    The age curves and each trait's factors are fitted one after the other, each with the others held fixed.
    """
    (audience, cells), ages = _cells(kinds), np.clip(ages, 0, _AGES[-1])
    bucket = _AGES.searchsorted(ages)
    in_last, age_cell = ages - _LIFETIMES[bucket], audience * len(_AGES) + bucket
    curves, returns = (len(_AUDIENCES), len(_AGES)), weight * came_back
    prior = np.ones(_FACTORS)
    prior[Traits._fields.index("heat") - 1] = 1 + np.arange(_LEVELS)  # what was used often lately is likelier to return
    factors, by_age = np.ones(_FACTORS), np.ones(curves)
    for _ in range(_SWEEPS):
        at_risk = weight * factors.take(cells).prod(axis=0)
        ended = _sums(age_cell, at_risk, curves)
        passed = ended[:, ::-1].cumsum(axis=1)[:, ::-1] - ended
        exposure = passed * _WIDTHS + _sums(age_cell, at_risk * in_last, curves)
        seen = _smoothed(_sums(age_cell, returns, curves))
        by_age = (seen + 1e-9) / (_smoothed(exposure) + _PRIOR_BY_AGE * _WIDTHS)
        expected = at_risk * (_running(by_age * _WIDTHS)[audience, bucket] + by_age.take(age_cell) * in_last)
        for trait, cell in enumerate(cells):
            expected /= factors.take(cell)
            seen, due = (_smoothed(_sums(cell, values, _FACTORS)[trait]) for values in (returns, expected))
            factors[trait] = (seen + _PRIOR_BY_TRAIT * prior[trait]) / (due + _PRIOR_BY_TRAIT)
            expected *= factors.take(cell)
    return by_age, factors


def _sums(cell: _Ints, values: _Floats, shape: tuple[int, ...]) -> _Floats:
    return np.bincount(cell, values, math.prod(shape)).astype(np.float64).reshape(shape)


def _smoothed(rows: _Floats) -> _Floats:
    """Add half of its neighbours to each value, since neighbouring ages and levels behave alike."""
    smoothed = rows.copy()
    smoothed[:, 1:] += rows[:, :-1] / 2
    smoothed[:, :-1] += rows[:, 1:] / 2
    return smoothed


def _running(values: _Floats) -> _Floats:
    """Return the cumulative sums of each row, with a leading 0 for the lifetime 0."""
    return np.concatenate([np.zeros((len(values), 1)), values.cumsum(axis=1)], axis=1)


def _curves(by_age: _Floats) -> tuple[_Floats, _Floats]:
    """Return, for each grade and lifetime, the probability of a hit and the expected time in memory."""
    rate = (by_age[:, None] * _PRODUCTS[:, None]).reshape(-1, len(_AGES))
    staying = np.exp(-_running(rate * _WIDTHS))
    # The 0.5 is there because even a chain that is not kept occupies memory while it is saved.
    return 1 - staying, 0.5 + _running((staying[:, :-1] + staying[:, 1:]) / 2 * _WIDTHS)


def _total(curve: _Floats, chosen: _Ints, arriving: _Floats) -> float:
    """Return the sum of `curve` over the `arriving` bytes, as a mean over each grade's `chosen` lifetimes."""
    return float((arriving[:, None] * curve[np.arange(len(curve))[:, None], chosen]).sum()) / len(_PRICE_SPREAD)


def _filling(hits: _Floats, held: _Floats, arriving: _Floats, capacity: float) -> _Ints:
    """Return the indexes of each grade's best lifetimes at a few prices around the one that fills `capacity`.

    At one price a grade is either kept for long or not at all. The mean over several gives the grades in between
    lifetimes in between, and so ranks them by their worth.
    """

    def best(log_price: float) -> _Ints:
        chosen: _Ints = (hits[:, None] - np.exp(log_price + _PRICE_SPREAD)[:, None] * held[:, None]).argmax(axis=2)
        return chosen

    low, high = -25.0, 2.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if _total(held, best(middle), arriving) > capacity else (low, middle)
    return best(high)
