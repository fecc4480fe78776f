"""The workspace models, beside what cuDNN 9.19 and 9.24 both answer to the same size queries."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_devmem.card.workspaces import cudnn, models
from pytest_devmem.card.workspaces.cudnn import Recurrent
from pytest_devmem.model.cards import CARDS

pytestmark = pytest.mark.torch_cuda

# A stack; its steps, batch and tokens; then the bytes of its weights, of its reserve, and of its
# workspace in training and in inference.
RECURRENT = [
    (Recurrent(4, 64, 256, 256, 1, 1, 4), (100, 32, 3200), (1318912, 16384256, 23003392, 23003392)),
    (Recurrent(3, 3, 5, 5, 3, 2, 4, drops=True), (7, 11, 77), (5280, 62400, 50358528, 50358528)),
    (
        Recurrent(4, 100, 300, 200, 3, 2, 2, drops=True),
        (50, 4, 111),
        (7948800, 2970752, 59299520, 59299520),
    ),
    (Recurrent(1, 512, 64, 64, 2, 1, 8), (700, 16, 11200), (362496, 17203456, 63226112, 19251456)),
    (
        Recurrent(3, 128, 128, 128, 1, 1, 2, persistent=True),
        (40, 32, 1280),
        (198144, 1966336, 13844736, 13517056),
    ),
]


@pytest.mark.parametrize(("stack", "sequences", "answers"), RECURRENT)
def test_recurrent_layers(stack, sequences, answers):
    weights, reserve, *workspaces = answers
    assert (stack.weight_bytes, cudnn.recurrent_reserve(stack, *sequences)) == (weights, reserve)
    for training, workspace in zip((True, False), workspaces, strict=True):
        model = cudnn.recurrent(stack, *sequences, training)
        assert model.low <= workspace <= model.high
        assert model.estimate == pytest.approx(workspace, rel=0.1)


def test_places_of_an_lstms_weights():
    stack = Recurrent(4, inputs=3, hidden=5, outputs=4, layers=2, directions=1, itemsize=1)
    places = [stack.matrix_offset(1, index) for index in range(9)]
    assert places == list(range(160, 340, 20))
    assert (stack.matrix_offset(0, 4), stack.matrix_offset(0, 8)) == (60, 140)
    assert (stack.bias_offset(0), stack.bias_offset(1, 7)) == (340, 415)


@pytest.mark.parametrize(
    ("pixels", "channels", "itemsize", "backward", "answer"),
    [
        (256 * 112 * 112, 64, 4, False, 25891892),
        (256 * 28 * 28, 2048, 2, False, 20723760),
        (4096 * 64 * 64, 4, 2, True, 89479716),
        (2 * 4 * 4, 32768, 4, True, 265248),
    ],
)
def test_batch_norm(pixels, channels, itemsize, backward, answer):
    model = cudnn.batch_norm(pixels, channels, itemsize, backward)
    assert model.low <= answer <= model.high
    assert model.estimate == pytest.approx(answer, rel=0.02)


def test_ctc_and_dropout():
    assert cudnn.ctc_loss(500, 16, 200, 100).estimate == 19283520
    assert cudnn.ctc_loss(600, 4, 300, 255).estimate == 12703520
    assert cudnn.dropout_states(CARDS["h100"]) == 6488064


@given(st.integers(0, 2**40), st.integers(0, 2**40), st.integers(0, 2**40))
def test_a_recognisable_size_keeps_its_bounds(low, above_low, above_estimate):
    estimate = low + above_low
    high = estimate + above_estimate
    bounded = models.recognisable(models.Workspace(estimate, low, high, "plan"))
    unbounded = models.recognisable(models.Workspace(estimate, low, None, "plan"))
    assert (bounded.estimate % 4, unbounded.estimate % 4) == (3 if above_estimate else 1, 1)
    assert (bounded.low, unbounded.low, unbounded.high) == (low, low, None)
    assert estimate < bounded.estimate <= min(bounded.high, estimate + 18 * 1024)
    assert bounded.high >= high
