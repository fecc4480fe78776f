"""A pipeline whose memory depends on its data. It needs real values: a GPU, or the emulator."""

import numpy as np
import pytest

cp = pytest.importorskip("cupy")
ndimage = pytest.importorskip("cupyx.scipy.ndimage")


def cell_areas(image, smallest):
    """Thresholds the image, labels what is bright, and measures each object that is no speck."""
    bright = image > (image.min() + image.max()) / 2
    labels, count = ndimage.label(bright)
    areas = cp.bincount(labels[bright], minlength=count + 1)[1:]
    return areas[areas >= smallest]


@pytest.fixture
def slide():
    """Squares of 10, 20 and 40 pixels a side, and one speck, on a noisy background."""
    image = np.random.default_rng(0).uniform(0, 0.3, (512, 512)).astype("f4")
    for corner, side in [(30, 10), (100, 20), (300, 40), (450, 1)]:
        image[corner : corner + side, corner : corner + side] += 0.7
    return cp.asarray(image)


@pytest.mark.max_peak("3 MiB")
@pytest.mark.max_transfer("1 KiB")
def test_cell_areas(slide):
    areas = cell_areas(slide, smallest=4).tolist()
    print(f"CuPy's kernels found {len(areas)} cells, of {areas} pixels")
    assert areas == [100, 400, 1600]
