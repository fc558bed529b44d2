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

_LEVELS = 32  # the values that one trait can take
_LIFETIMES = np.unique(np.round([0, *2 ** (np.arange(54) / 3)])).astype(np.int64)
_AGES, _WIDTHS = _LIFETIMES[1:], np.diff(_LIFETIMES)  # the end and the width of each age bucket
_PRIOR_RETURNS = 3.0  # the reuses after which the data weigh as much as the prior
_SWEEPS = 3  # iterations of the fit
_USUAL_SWING = 1.5  # the bytes per request may rise by this factor before that counts as a surge
_FADE_TURNOVERS, _FADE_AT_LEAST = 8, 500  # the half-life of old marks, so that a new workload is learned
_CLEAR_GAIN = 0.03  # if the model predicts this gain in hit rate over LRU, it gets full weight


class Traits(NamedTuple):
    """The features of a stretch from which its reuse is predicted. Each is a small integer."""

    shared: int  # 1 if other conversations use it too
    visits: int  # log2 of its visits or, if it is not shared, of its conversation's turns
    heat: int  # 2 * log2 of the same count with exponential decay
    added: int  # log2 of the tokens that this turn added, in units of 128
    length: int  # log2 of the chain's tokens, in units of 128

    @property
    def kind(self) -> int:
        """All the traits packed into one integer."""
        kind = 0
        for level in reversed(self):
            kind = kind * _LEVELS + (level if level < _LEVELS else _LEVELS - 1)
        return kind


def is_shared(kind: int) -> bool:
    return bool(kind & 1)


class ReuseModel:
    """The model, fitted to `history` at the time `now` for a store of `capacity` bytes. Times count requests."""

    def __init__(self, history: History, now: int, capacity: int) -> None:
        born, returned, size, kind = history.columns("born", "returned", "size", "kind")
        ages, requests = np.where(returned > 0, returned, now) - born, max(1, now - int(born.min()) + 1)
        half_life = max(_FADE_AT_LEAST, _FADE_TURNOVERS * capacity * requests / size.sum(dtype=np.float64))
        fresh = 0.5 ** np.clip((now - born) / half_life, 0, 50)
        # The requests, with the same decay.
        counted = half_life / math.log(2) * -math.expm1(-math.log(2) * requests / half_life)
        kinds, member = np.unique(kind, return_inverse=True)
        weight = np.sqrt(size) * fresh  # weighted by plain size, a few long chains would decide the fit
        self._fit(kinds, *_tally(member, ages, returned > 0, weight * (2 * counted / weight.sum())))
        arriving = np.bincount(member, size * fresh) / counted
        # Lifetimes that overfill the store lose far more hits than ones that leave it partly empty, so a surge in
        # traffic is allowed for at once.
        arriving *= max(1.0, history.bytes_per_request(now) / _USUAL_SWING / float(arriving.sum()))
        self.bytes_per_request = float(arriving.sum())
        """The bytes that a request is expected to use."""
        self.turnover = max(1.0, capacity / self.bytes_per_request)
        """How many requests it takes to use as many bytes as the store holds."""
        hits, held = self._curves(kinds)
        self._prices = _prices(hits, held, arriving, capacity)
        # If all kinds had the same lifetime.
        filled, earned = (np.einsum("k,ka->a", arriving, curve) for curve in (held, hits))
        self.horizon = int(np.interp(capacity, filled, _LIFETIMES))
        """How long LRU would keep a block that is not used again."""
        best = sum(share * hits[_best(hits, held, price)] for price, share in self._prices.items())
        gain = float((arriving * best).sum() - np.interp(capacity, filled, earned)) / self.bytes_per_request
        # When the predicted gain is small, errors in the model cost more than it gains, so the lifetimes are blended
        # with LRU's.
        self._model_weight = min(1.0, max(0.0, gain / _CLEAR_GAIN))
        self._lifetimes: dict[int, int] = {}

    def lifetime(self, kind: int) -> int:
        """Return for how many requests a stretch of this `kind` should be kept."""
        if kind not in self._lifetimes:
            hits, held = self._curves(np.array([kind]))
            best = sum(share * int(_LIFETIMES[_best(hits, held, price)[1][0]]) for price, share in self._prices.items())
            self._lifetimes[kind] = (
                round((1 + best) ** self._model_weight * (1 + self.horizon) ** (1 - self._model_weight)) - 1
            )
        return self._lifetimes[kind]

    def _fit(self, kinds: _Ints, returns: _Floats, exposure: _Floats) -> None:
        """Fit the age curves and each trait's factors one after the other, each with the others held fixed."""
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
        """Return, for each kind and lifetime, the probability of a hit and the expected time in memory."""
        rate = self._by_age[kinds & 1]
        for factors, cell in zip(self._factors, _cells(kinds), strict=True):
            rate *= factors[cell, None]
        staying = np.exp(-_running(rate * _WIDTHS))
        # The 0.5 is there because even a chain that is not kept occupies memory while it is saved.
        return 1 - staying, 0.5 + _running((staying[:, :-1] + staying[:, 1:]) / 2 * _WIDTHS)


def _running(values: _Floats) -> _Floats:
    """Return the cumulative sums of each row, with a leading 0 for the lifetime 0."""
    return np.concatenate([np.zeros((len(values), 1)), values.cumsum(axis=1)], axis=1)


def _tally(member: _Ints, ages: _Ints, came_back: NDArray[np.bool_], weight: _Floats) -> tuple[_Floats, _Floats]:
    """Return, for each kind and age bucket, the weighted number of reuses and the time that stretches spent in it."""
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
    """Return the sum over the unshared kinds and that over the shared kinds, smoothed across neighbouring ages."""
    return np.array([np.convolve(values[shared == side].sum(axis=0), [0.25, 0.5, 0.25], "same") for side in (0, 1)])


def _best(hits: _Floats, held: _Floats, price: float) -> tuple[_Ints, _Ints]:
    """Return the index of each kind's best lifetime, if memory costs `price` hits per request of time."""
    return np.arange(len(hits)), (hits - price * held).argmax(axis=1)


def _prices(hits: _Floats, held: _Floats, arriving: _Floats, capacity: int) -> dict[float, float]:
    """Return the two prices just below and just above the one that fills `capacity`, each with a weight.

    Between them a whole kind may go from kept to dropped, so neither price alone would fill the capacity. A kind's
    lifetime is the weighted mean of its best lifetimes at the two.
    """

    def filled(log_price: float) -> float:
        return float((arriving * held[_best(hits, held, math.exp(log_price))]).sum())

    low, high = -25.0, 2.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if filled(middle) > capacity else (low, middle)
    share = min(1.0, max(0.0, (capacity - filled(high)) / max(filled(low) - filled(high), 1e-9)))
    return {math.exp(low): share, math.exp(high): 1 - share}
