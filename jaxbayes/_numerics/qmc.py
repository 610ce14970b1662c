"""Low-discrepancy points: scrambled Sobol sequences, and a Kronecker sequence.

A Sobol point is the XOR of the direction numbers that the bits of its index select. Those of Joe
and Kuo (2008, "Constructing Sobol sequences with better two-dimensional projections") are used.
Each of several copies gets a random linear scramble and a digital shift (Matoušek 1998, "On the
L2-discrepancy for anchored boxes"). Every copy then gives an unbiased estimate of an integral, so
their scatter measures its error.

SciPy has the same sequence, but importing ``scipy.stats`` takes longer than most fits.
"""

from functools import cache, lru_cache

import numpy as np

SCRAMBLES = 16
"""Fewer would give a vaguer error, and more would leave each copy too short to be even."""
CONFIDENCE = 4.0
"""Standard errors in a reported error.

With 15 degrees of freedom, one quantity in a thousand is further off. That leaves room for there
being two dozen quantities, and for stopping when the scrambles happen to agree.
"""
BITS = 32
STRIDE = 256
"""The most points of each copy that are made at once, so that their arrays stay in the cache."""
_JOE_KUO = {
    3: (1,),
    7: (1, 3),
    11: (1, 3, 1),
    13: (1, 1, 1),
    19: (1, 1, 3, 3),
    25: (1, 3, 5, 13),
    37: (1, 1, 5, 5, 17),
    41: (1, 1, 5, 5, 5),
    47: (1, 1, 7, 11, 19),
    55: (1, 1, 5, 1, 1),
    59: (1, 1, 1, 3, 11),
}
"""Joe and Kuo's primitive polynomials and first direction numbers, for dimensions 2 to 12."""
_SCIPY_DIMENSIONS = 21_201


def directions() -> np.ndarray:
    """The unscrambled direction numbers (12, BITS), as binary fractions."""
    rows = [[1] * BITS]
    for polynomial, first in _JOE_KUO.items():
        m, degree = list(first), len(first)
        while len(m) < BITS:
            new = m[-degree]
            for lag in range(1, degree + 1):
                new ^= (polynomial >> (degree - lag) & 1) * m[-lag] << lag
            m.append(new)
        rows.append(m)
    return (np.array(rows) << np.arange(BITS)[::-1]).astype(np.uint32)


@cache
def _scrambled() -> tuple[np.ndarray, np.ndarray]:
    """Directions (12, SCRAMBLES, BITS) after Matoušek's scramble, and the first points."""
    plain = directions()[:, None, :, None]
    digit = (1 << np.arange(BITS)[::-1]).astype(np.uint32)
    noise = np.random.default_rng(0).integers(0, digit, (len(plain), SCRAMBLES, 1, BITS), np.uint32)
    mixed = np.bitwise_xor.reduce(np.where(plain & digit, digit | noise, 0), axis=3)
    first = np.zeros((len(plain), SCRAMBLES, 1), np.uint32)
    for bit in range(STRIDE.bit_length() - 1):
        first = np.concatenate([first, first ^ mixed[:, :, bit, None]], axis=2)
    return mixed, first


def shifts(seed: int, count: int, d: int) -> np.ndarray:
    """Digital shifts (count, d, SCRAMBLES), which make ``count`` unrelated sequences."""
    return np.random.default_rng([1, seed]).integers(0, 2**BITS, (count, d, SCRAMBLES), np.uint32)


def sobol(shift: np.ndarray, start: int, n: int) -> np.ndarray:
    """Points (d, SCRAMBLES, n) of the open unit cube, where n divides ``start`` and STRIDE."""
    mixed, first = (a[: len(shift)] for a in _scrambled())
    bits = [bit for bit in range(BITS) if start >> bit & 1]
    offset = shift ^ np.bitwise_xor.reduce(mixed[:, :, bits], axis=2)
    return ((first[:, :, :n] ^ offset[:, :, None]) + 0.5) * 2.0**-BITS


def first_sobol(d: int, n: int) -> np.ndarray:
    """The first points (d, SCRAMBLES, n) of one fixed sequence, where STRIDE divides n."""
    shift = shifts(0, 1, d)[0]
    return np.concatenate([sobol(shift, start, STRIDE) for start in range(0, n, STRIDE)], axis=2)


@lru_cache(maxsize=2)
def wide_sobol(d: int, power: int, seed: int) -> np.ndarray:
    """One scrambled copy (d, 2**power) in any number of dimensions, past 12 from SciPy's tables."""
    if d <= 1 + len(_JOE_KUO):
        copy = seed % SCRAMBLES
        points = shifts(seed, 1, d)[0][:, copy, None]
        for numbers in _scrambled()[0][:d, copy, :power].T:
            points = np.hstack([points, points ^ numbers[:, None]])
        return (points + 0.5) * 2.0**-BITS
    from scipy.stats import qmc

    sizes = [min(_SCIPY_DIMENSIONS, d - start) for start in range(0, d, _SCIPY_DIMENSIONS)]
    engines = (
        qmc.Sobol(size, seed=np.random.default_rng([seed, i])) for i, size in enumerate(sizes)
    )
    return np.vstack([engine.random_base2(power).T for engine in engines])


def even_points(d: int, n: int) -> np.ndarray:
    """The Kronecker sequence (d, n) whose steps are the powers of 1 / r, where r**(d + 1) = r + 1.

    Unlike Sobol's, it is even at every length.
    """
    ratio = 2.0
    for _ in range(60):  # each iteration gains more than a bit
        ratio = (1 + ratio) ** (1 / (d + 1))
    return (0.5 + np.outer(ratio ** -np.arange(1.0, d + 1), np.arange(n))) % 1
