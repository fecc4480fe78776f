import numpy as np
import pytest


def by_broadcasting(points):
    return np.sqrt(((points[:, None] - points[None]) ** 2).sum(axis=-1))


def by_gram_matrix(points):
    norms = (points * points).sum(axis=1)
    squares = points @ points.T
    squares *= -2
    squares += norms[:, None]
    squares += norms
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


@pytest.fixture
def points():
    return np.random.default_rng(0).random((4000, 16))


@pytest.mark.max_peak(limit=lambda points: 8 * len(points) ** 2 * 1.05)
def test_gram(points):
    assert by_gram_matrix(points)[0, 1] == pytest.approx(np.linalg.norm(points[0] - points[1]))


def test_agree(points, devmem):
    with devmem.measure() as slow:
        expected = by_broadcasting(points[:1000])
    with devmem.max_peak(slow.peak / 10):
        distances = by_gram_matrix(points[:1000])
    np.testing.assert_allclose(distances, expected, atol=1e-6)
