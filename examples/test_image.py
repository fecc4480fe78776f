import pytest

cp = pytest.importorskip("cupy")
ndimage = pytest.importorskip("cupyx.scipy.ndimage")


def edges(rgb):
    """The gradient's magnitude, after a blur, scaled to bytes."""
    grey = rgb.astype(cp.float32) @ cp.asarray([0.299, 0.587, 0.114], dtype=cp.float32)
    grey = ndimage.gaussian_filter(grey, sigma=2)
    strength = cp.hypot(ndimage.sobel(grey, axis=0), ndimage.sobel(grey, axis=1))
    strength *= 255 / strength.max()
    return strength.astype(cp.uint8)


@pytest.fixture
def photo(side):
    return cp.random.randint(0, 256, (side, side, 3), dtype=cp.uint8)


@pytest.mark.parametrize("side", [2048, 8192])
@pytest.mark.max_peak(limit=lambda side: 17 * side * side)
@pytest.mark.max_leak(0)
@pytest.mark.max_transfer("1 KiB")
def test_edges(photo, side):
    assert edges(photo).shape == (side, side)
