"""IEEE 754 in exact fractions. A Python float holds any value of the four formats."""

import functools
import math
from fractions import Fraction


class Format:
    def __init__(self, exponent_bits, fraction_bits):
        self.fraction_bits = fraction_bits
        self.sign = 1 << (exponent_bits + fraction_bits)
        self.infinity = self.sign - (1 << fraction_bits)
        self.least_exponent = 2 - (1 << (exponent_bits - 1))
        self.decode = functools.cache(self._decode)

    def is_nan(self, bits):
        return bits % self.sign > self.infinity

    def flush(self, bits):
        return bits if bits & self.infinity else bits & self.sign

    def _decode(self, bits):
        field, fraction = divmod(bits % self.sign, 1 << self.fraction_bits)
        if bits & self.infinity == self.infinity:
            size = math.nan if fraction else math.inf
        else:
            whole = fraction + (bool(field) << self.fraction_bits)
            size = math.ldexp(whole, max(field - 1, 0) + self.least_exponent - self.fraction_bits)
        return -size if bits & self.sign else size

    def encode(self, value, mode="rn"):
        """Rounds an integer, a float or a fraction."""
        if isinstance(value, float) and not 0 < abs(value) < math.inf:
            sign = self.sign * (math.copysign(1, value) < 0)
            return self.sign - 1 if value != value else sign | (self.infinity if value else 0)
        top, bottom = value.as_integer_ratio()
        if top == 0:
            return 0
        negative, top = top < 0, abs(top)
        exponent = top.bit_length() - bottom.bit_length()
        exponent -= top << max(-exponent, 0) < bottom << max(exponent, 0)
        exponent = max(exponent, self.least_exponent)
        shift = self.fraction_bits - exponent
        top, bottom = top << max(shift, 0), bottom << max(-shift, 0)
        steps, rest = divmod(top, bottom)
        outwards = mode == ("rm" if negative else "rp")
        if mode == "rn":
            steps += 2 * rest > bottom or (2 * rest == bottom and steps % 2)
        else:
            steps += outwards and rest > 0
        bits = ((exponent - self.least_exponent) << self.fraction_bits) + steps
        return self.sign * negative | min(bits, self.infinity - (mode != "rn" and not outwards))


FORMATS = {"f16": Format(5, 10), "bf16": Format(8, 7), "f32": Format(8, 23), "f64": Format(11, 52)}


def product(a, b):
    return Fraction(a) * Fraction(b) if _ordinary(a, b) else _unit(a) * _unit(b)


def quotient(a, b):
    if _ordinary(a, b):
        return Fraction(a) / Fraction(b)
    return _unit(a) * (1 / _unit(b) if b else math.copysign(math.inf, b))


def total(a, b, mode):
    """A sum of zero is negative only if both terms are, or either is when rounding down."""
    if not all(isinstance(each, Fraction) or math.isfinite(each) for each in (a, b)):
        return _unit(a) + _unit(b)
    if result := Fraction(a) + Fraction(b):
        return result
    negative = [math.copysign(1, _unit(each)) < 0 for each in (a, b)]
    return -0.0 if (any if mode == "rm" else all)(negative) else 0.0


def square_root(a):
    """Not exact, but between the same two neighbours of any format as the exact root."""
    if not 0 < a < math.inf:
        return math.nan if a < 0 else a
    scaled = int(Fraction(a) * 4**640)
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 2**641)


def _ordinary(*values):
    return all(0 < abs(each) < math.inf for each in values)


def _unit(value):
    """Zero, infinity and NaN as they are, and any other number as 1 or -1."""
    return (1.0 if value > 0 else -1.0) if _ordinary(value) else value
