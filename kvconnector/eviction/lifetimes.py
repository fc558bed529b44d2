"""A model of reuse, fitted to the history: how long each kind of chain is worth keeping.

The rate at which a stretch of a chain comes back is a curve over its age, times a factor for each of its traits
(proportional hazards). Keeping it earns hits and costs memory over time. At one price for memory, each kind has a
lifetime that earns the most, and the price is set so that those lifetimes fill the capacity.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvconnector.eviction.history import History

_Ints = NDArray[np.int64]
_Floats = NDArray[np.float64]

_LEVELS = 32  # of each trait
_LIFETIMES = np.unique(np.round([0, *2 ** (np.arange(54) / 3)])).astype(np.int64)
_AGES, _WIDTHS = _LIFETIMES[1:], np.diff(_LIFETIMES)  # where each span of age ends, and how long it is
_PRIOR_RETURNS = 3.0  # returns that must be seen before a trait is half believed
_SWEEPS = 3
_USUAL_SWING = 1.5  # of the bytes that requests touch
_FADE_TURNOVERS, _FADE_AT_LEAST = 8, 500  # the half-life of what was seen, so that a new workload is learned
_CLEAR_GAIN = 0.03  # the gain in hit rate over LRU from which the model is followed in full


class Traits(NamedTuple):
    """What sets one stretch apart from another, each as a small number."""

    shared: int  # 1 if other conversations pass through it too
    visits: int  # the octave of its visits or, if it is not shared, of its conversation's turns
    heat: int  # the same with the older ones fading, in half octaves
    added: int  # the octave of what this turn added
    length: int  # the octave of the chain's length

    @property
    def kind(self) -> int:
        kind = 0
        for level in reversed(self):
            kind = kind * _LEVELS + (level if level < _LEVELS else _LEVELS - 1)
        return kind


def is_shared(kind: int) -> bool:
    return bool(kind & 1)


class ReuseModel:
    """The model as of one moment. Times are in requests."""

    def __init__(self, history: History, now: int, capacity: int) -> None:
        born, returned, size, kind = history.columns("born", "returned", "size", "kind")
        ages, requests = np.where(returned > 0, returned, now) - born, max(1, now - int(born.min()) + 1)
        half_life = max(_FADE_AT_LEAST, _FADE_TURNOVERS * capacity * requests / size.sum(dtype=np.float64))
        fresh = 0.5 ** np.clip((now - born) / half_life, 0, 50)
        counted = half_life / math.log(2) * -math.expm1(-math.log(2) * requests / half_life)  # requests, faded alike
        kinds, member = np.unique(kind, return_inverse=True)
        weight = np.sqrt(size) * fresh  # by size outright, a few long chains would decide the fit
        self._fit(kinds, *_tally(member, ages, returned > 0, weight * (2 * counted / weight.sum())))
        arriving = np.bincount(member, size * fresh) / counted
        # Lifetimes that overfill the store cost far more than ones that leave room, so a surge counts at once.
        arriving *= max(1.0, history.bytes_per_request(now) / _USUAL_SWING / float(arriving.sum()))
        self.bytes_per_request = float(arriving.sum())
        """The bytes that a request is expected to touch."""
        self.turnover = max(1.0, capacity / self.bytes_per_request)
        """How many requests it takes to touch as many bytes as the store holds."""
        hits, held = self._curves(kinds)
        self._prices = _prices(hits, held, arriving, capacity)
        filled, earned = (np.einsum("k,ka->a", arriving, curve) for curve in (held, hits))  # at one lifetime for all
        self.horizon = int(np.interp(capacity, filled, _LIFETIMES))
        """How long LRU would keep everything."""
        best = sum(share * hits[_best(hits, held, price)] for price, share in self._prices.items())
        gain = float((arriving * best).sum() - np.interp(capacity, filled, earned)) / self.bytes_per_request
        # Where there is little to gain, a wrong price costs more than a right one earns.
        self._model_weight = min(1.0, max(0.0, gain / _CLEAR_GAIN))
        self._lifetimes: dict[int, int] = {}

    def lifetime(self, kind: int) -> int:
        """Return for how long to keep a stretch of this kind."""
        if kind not in self._lifetimes:
            hits, held = self._curves(np.array([kind]))
            best = sum(share * int(_LIFETIMES[_best(hits, held, price)[1][0]]) for price, share in self._prices.items())
            self._lifetimes[kind] = (
                round((1 + best) ** self._model_weight * (1 + self.horizon) ** (1 - self._model_weight)) - 1
            )
        return self._lifetimes[kind]

    def _fit(self, kinds: _Ints, returns: _Floats, exposure: _Floats) -> None:
        """Fit the curves and each trait's factors in turn, the others held still."""
        shared, cells = kinds & 1, _cells(kinds)
        self._by_age = np.ones((2, len(_AGES)))
        self._factors = np.ones((len(cells), 2 * _LEVELS))
        expected = exposure.copy()
        for _ in range(_SWEEPS):
            expected /= self._by_age[shared]
            seen, risked = _by_sharing(shared, returns), _by_sharing(shared, expected)
            self._by_age = (seen + 1e-9) / (risked + _PRIOR_RETURNS * _WIDTHS)
            expected *= self._by_age[shared]
            for factors, cell in zip(self._factors, cells, strict=True):
                expected /= factors[cell, None]
                factors[:] = (_sums(cell, returns) + _PRIOR_RETURNS) / (_sums(cell, expected) + _PRIOR_RETURNS)
                expected *= factors[cell, None]

    def _curves(self, kinds: _Ints) -> tuple[_Floats, _Floats]:
        """Return, for each kind and lifetime, the chance of a hit and the time for which memory is held."""
        rate = self._by_age[kinds & 1]
        for factors, cell in zip(self._factors, _cells(kinds), strict=True):
            rate *= factors[cell, None]
        staying = np.exp(-_running(rate * _WIDTHS))
        # Even a chain that is not kept holds memory while it is saved.
        return 1 - staying, 0.5 + _running((staying[:, :-1] + staying[:, 1:]) / 2 * _WIDTHS)


def _running(values: _Floats) -> _Floats:
    """Return the sums of each row up to every lifetime, the first of which is 0."""
    return np.concatenate([np.zeros((len(values), 1)), values.cumsum(axis=1)], axis=1)


def _tally(member: _Ints, ages: _Ints, came_back: NDArray[np.bool_], weight: _Floats) -> tuple[_Floats, _Floats]:
    """Return, for each kind and span of age, the returns in it and the time spent waiting in it."""
    ages = np.clip(ages, 0, _AGES[-1])
    span, shape = np.searchsorted(_AGES, ages), (int(member.max()) + 1, len(_AGES))

    def total(values: _Floats) -> _Floats:
        return np.bincount(member * shape[1] + span, values, shape[0] * shape[1]).reshape(shape).astype(np.float64)

    ended = total(weight)
    passed = ended[:, ::-1].cumsum(axis=1)[:, ::-1] - ended
    return total(weight * came_back), passed * _WIDTHS + total(weight * (ages - (_AGES - _WIDTHS)[span]))


def _cells(kinds: _Ints) -> list[_Ints]:
    """Return, for each trait, which of its factors applies to each kind. Shared stretches have their own."""
    return [(kinds & 1) * _LEVELS + kinds // _LEVELS**place % _LEVELS for place in range(1, len(Traits._fields))]


def _sums(cell: _Ints, values: _Floats) -> _Floats:
    return np.bincount(cell, values.sum(axis=1), 2 * _LEVELS).astype(np.float64)


def _by_sharing(shared: _Ints, values: _Floats) -> _Floats:
    """Add up the kinds that are not shared and those that are, smoothing over neighbouring ages."""
    return np.array([np.convolve(values[shared == side].sum(axis=0), [0.25, 0.5, 0.25], "same") for side in (0, 1)])


def _best(hits: _Floats, held: _Floats, price: float) -> tuple[_Ints, _Ints]:
    """Return the index of each kind's best lifetime, where memory costs `price` hits for each request's time."""
    return np.arange(len(hits)), (hits - price * held).argmax(axis=1)


def _prices(hits: _Floats, held: _Floats, arriving: _Floats, capacity: int) -> dict[float, float]:
    """Return the prices just under and just over that which fills the capacity, each with its share of a lifetime.

    In between a whole kind may go from kept to dropped, and neither would fill it.
    """

    def filled(log_price: float) -> float:
        return float((arriving * held[_best(hits, held, math.exp(log_price))]).sum())

    low, high = -25.0, 2.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if filled(middle) > capacity else (low, middle)
    share = min(1.0, max(0.0, (capacity - filled(high)) / max(filled(low) - filled(high), 1e-9)))
    return {math.exp(low): share, math.exp(high): 1 - share}
