"""Both random APIs, against SciPy's distributions."""

import cupy as cp
import numpy as np
import pytest
from cupy_backends.cuda.libs import curand
from scipy import stats

COUNT = 20_000
LEGACY = {
    "random_sample": ((), stats.uniform()),
    "standard_normal": ((), stats.norm()),
    "lognormal": ((0.5, 0.25), stats.lognorm(0.25, scale=np.exp(0.5))),
}
MODERN = {
    "random": ((), stats.uniform()),
    "standard_normal": ((), stats.norm()),
    "standard_exponential": ((), stats.expon()),
    "standard_gamma": ((2.5,), stats.gamma(2.5)),
    "beta": ((2.0, 5.0), stats.beta(2, 5)),
    "geometric": ((0.3,), stats.geom(0.3)),
    "logseries": ((0.6,), stats.logser(0.6)),
    "poisson": ((4.0,), stats.poisson(4)),
    "hypergeometric": ((7, 13, 5), stats.hypergeom(20, 7, 5)),
    "binomial": ((9, 0.3), stats.binom(9, 0.3)),
    "integers": ((0, 6), stats.randint(0, 6)),
}


def check(numbers, distribution):
    """This distance between the distribution functions has a chance of about one in a million."""
    points = distribution.ppf(np.linspace(0.01, 0.99, 50))
    found = (numbers.get()[:, None] <= points).mean(axis=0)
    assert abs(found - distribution.cdf(points)).max() < 2.7 / COUNT**0.5


@pytest.mark.parametrize("name", LEGACY)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_passed_random_state(name, dtype):
    parameters, distribution = LEGACY[name]
    numbers = getattr(cp.random.RandomState(1), name)(*parameters, size=COUNT, dtype=dtype)
    assert numbers.dtype == dtype
    check(numbers, distribution)


@pytest.mark.parametrize("name", MODERN)
def test_passed_default_rng(name):
    parameters, distribution = MODERN[name]
    check(getattr(cp.random.default_rng(1), name)(*parameters, size=COUNT), distribution)


def test_passed_a_parameter_for_each_number():
    rates = np.array([[1e2], [1e4], [1e6]])
    numbers = cp.random.default_rng(1).poisson(cp.asarray(rates), (3, 30_000)).get()
    assert numbers.mean(axis=1) == pytest.approx(rates[:, 0], rel=0.01)


@pytest.mark.parametrize("kind", ["XORWOW", "MRG32k3a", "Philox4x3210"])
def test_passed_raw_bits(kind):
    bits = getattr(cp.random, kind)(1).random_raw(COUNT).get().astype("u4")
    assert np.unpackbits(bits.view("u1")).mean() == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize("make", [cp.random.RandomState, cp.random.default_rng])
def test_passed_a_seed_repeats_its_numbers(make):
    def draws(seed):
        generator = make(seed)
        return [generator.standard_normal(4).tolist() for _ in range(2)]

    first, second = draws(1)
    assert first != second
    assert draws(1) == [first, second]
    assert draws(2)[0] != first


def test_passed_the_state_belongs_to_the_bit_generator():
    bits, alone = cp.random.XORWOW(1), cp.random.Generator(cp.random.XORWOW(1))
    for _ in range(2):
        assert cp.random.Generator(bits).random(3).tolist() == alone.random(3).tolist()


def test_passed_normals_come_in_pairs():
    generator, out = curand.createGenerator(curand.CURAND_RNG_PSEUDO_DEFAULT), cp.empty(3)
    with pytest.raises(ValueError, match="even number"):
        curand.generateNormalDouble(generator, out.data.ptr, 3, 0, 1)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: cp.random.standard_normal(2),
        lambda: cp.random.geometric(0.5, 2),  # a kernel of CuPy's own
        lambda: cp.random.default_rng(1).random(2),
        lambda: cp.random.XORWOW(1).random_raw(2),
    ],
    ids=["curand", "kernel", "default_rng", "bits"],
)
def test_failed_an_assertion_after_a_draw(draw):  # says: == [-1, -1]
    assert draw().tolist() == [-1, -1]


def test_passed_the_numbers_of_a_card():
    """pyculib's documentation shows these for XORWOW with the seed 0."""
    generator, out = curand.createGenerator(curand.CURAND_RNG_PSEUDO_XORWOW), cp.empty(3)
    curand.setPseudoRandomGeneratorSeed(generator, 0)
    curand.generateUniformDouble(generator, out.data.ptr, 3)
    assert out.tolist() == pytest.approx([0.43845084, 0.4603647, 0.25021471], abs=1e-8)


def test_passed_a_kernel_draws_what_the_library_does():
    source = """#include <curand_kernel.h>
    extern "C" __global__ void k(float* out) {
        curandState state;
        curand_init(7, threadIdx.x, 0, &state);
        out[threadIdx.x] = curand_uniform(&state);
    }"""
    by_kernel, by_library = cp.empty(4, "f4"), cp.empty(4, "f4")
    cp.RawKernel(source, "k")((1,), (4,), (by_kernel,))
    generator = curand.createGenerator(curand.CURAND_RNG_PSEUDO_XORWOW)
    curand.setPseudoRandomGeneratorSeed(generator, 7)
    curand.generateUniform(generator, by_library.data.ptr, 4)
    assert by_kernel.tolist() == by_library.tolist()
