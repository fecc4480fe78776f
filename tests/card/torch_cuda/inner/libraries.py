"""Ops that PyTorch hands to cuDNN, cuFFT, cuSOLVER and cuSPARSE, on a simulated H100 of 4 GiB."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

KiB, MiB = 2**10, 2**20
TAG = 18 * KiB  # the most that is added to a cached plan's workspace to make it recognisable


def tensor(*shape, grad=False, **options):
    return torch.empty(shape, device="cuda", requires_grad=grad, **options)


def measured(devmem, function, *args, **options):
    with devmem.measure() as m:
        function(*args, **options)
    assert m.doubt is None
    return m


def gradients(devmem, output, *inputs):
    return measured(devmem, torch.autograd.grad, output, inputs, torch.empty_like(output))


# Convolutions


@pytest.mark.parametrize("benchmark", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_passed_convolution(devmem, rank, benchmark):
    # Each case has a batch of its own, so that none finds another's plan in PyTorch's cache.
    batch, sides = 4 + 4 * benchmark, [2 ** (12 // rank)] * rank
    x, w = tensor(batch, 16, *sides, grad=True), tensor(32, 16, *[3] * rank, grad=True)
    convolve, output = getattr(functional, f"conv{rank}d"), 2 * x.nbytes
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=True):
        first, again = (measured(devmem, convolve, x, w, padding=1) for _ in range(2))
        backward = gradients(devmem, convolve(x, w, padding=1), x, w)
    assert (first.peak_low, first.peak_high, first.basis) == (output, first.peak, "estimated")
    assert 0 < first.peak - output - (x.nbytes + w.nbytes + output) < TAG
    assert again[0].peak_range == first[0].peak_range
    assert (backward.peak_low, backward.peak_high) == (x.nbytes + w.nbytes, backward.peak)


def test_passed_transposed_and_grouped(devmem):
    x, w = tensor(4, 16, 32, 32, grad=True), tensor(16, 8, 2, 2, grad=True)
    m = measured(devmem, functional.conv_transpose2d, x, w, stride=2, groups=2)
    assert (m.peak_low, m.peak_high) == (4 * 16 * 64 * 64 * 4, m.peak)
    y = functional.conv_transpose2d(x, w, stride=2, groups=2)
    assert gradients(devmem, y, x, w).peak_low == x.nbytes + w.nbytes


def test_passed_channels_last_is_not_converted(devmem):
    last = {"memory_format": torch.channels_last, "dtype": torch.half}
    x, w = tensor(8, 64, 32, 32, **last), tensor(64, 64, 3, 3, **last)
    m = measured(devmem, functional.conv2d, x, w, padding=1)
    assert m.peak_low == x.nbytes < m.peak < x.nbytes + TAG


def test_passed_nothing_is_converted_without_tensor_cores(devmem):
    x, w = tensor(8, 64, 32, 32), tensor(64, 64, 3, 3)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        m = measured(devmem, functional.conv2d, x, w, padding=1)
    assert m.peak_low == x.nbytes <= m.peak < x.nbytes + TAG


@pytest.mark.parametrize("benchmark", [False, True])
def test_passed_a_full_card_takes_an_engine_with_no_workspace(devmem, benchmark):
    x, w = tensor(300 + benchmark, 64, 128, 128), tensor(64, 64, 3, 3)  # 1.2 GiB
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=True):
        m = measured(devmem, functional.conv2d, x, w, padding=1)
    assert m.peak_low == x.nbytes <= m.peak < x.nbytes + TAG


@pytest.mark.max_peak("1 MiB")
def test_failed_a_convolution_whose_output_is_over_budget():  # says: exceeds max_peak
    functional.conv2d(tensor(1, 1, 64, 64), tensor(128, 1, 1, 1))


@pytest.mark.max_peak("1 GiB")
def test_passed_a_convolution_is_judged_with_its_estimate():
    functional.conv2d(tensor(1, 2, 64, 64), tensor(128, 2, 1, 1))


def test_skipped_a_time_after_a_benchmark_is_still_unknown():  # says: a device time was read
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        functional.conv2d(tensor(1, 3, 9, 9), tensor(3, 3, 3, 3))
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    end.record()
    assert start.elapsed_time(end) > 0


# Batch norm and grid sampling


def test_passed_batch_norm_is_exact(devmem):
    x, layer = tensor(8, 128, 32, 32, grad=True), nn.BatchNorm2d(128).cuda()
    m = measured(devmem, layer, x)
    assert "Cudnn" in layer(x).grad_fn.name()
    assert m.peak_low == m.peak_high == x.nbytes + 2 * 128 * 4  # with the mean and the variance
    backward = gradients(devmem, layer(x), x, *layer.parameters())
    assert backward.peak_low == backward.peak_high == x.nbytes + 2 * 128 * 4


def test_passed_batch_norm_with_channels_last_is_bounded(devmem):
    x = tensor(32, 64, 56, 56, grad=True, memory_format=torch.channels_last)
    layer, certain = nn.BatchNorm2d(64).cuda(), x.nbytes + 2 * 512
    # The second figure of each pair is cuDNN 9.24's answer for this shape.
    for m, workspace in (
        (measured(devmem, layer, x), 810_164),
        (gradients(devmem, layer(x), x, *layer.parameters()), 536_612),
    ):
        assert m.peak_low == certain
        assert m.peak - certain == pytest.approx(workspace, rel=0.01)
        assert certain + workspace < m.peak_high < certain + 2 * MiB


def test_passed_grid_sample_is_exact(devmem):
    x, grid = tensor(4, 8, 32, 32, grad=True), tensor(4, 64, 64, 2, grad=True)
    y = functional.grid_sample(x, grid, align_corners=True)
    assert "Cudnn" in y.grad_fn.name()
    m = gradients(devmem, y, x, grid)
    assert m.peak_low == m.peak_high == x.nbytes + grid.nbytes


# Attention


@pytest.mark.parametrize("key_heads", [8, 2])
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "dropout_p": 0.125}])
def test_passed_attention_is_bounded(devmem, key_heads, options):
    q, k, v = (
        tensor(4, heads, 2048, 64, grad=True, dtype=torch.bfloat16)
        for heads in (8, key_heads, key_heads)
    )
    options = {**options, "enable_gqa": key_heads != 8}
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        forward = measured(devmem, functional.scaled_dot_product_attention, q, k, v, **options)
        y = functional.scaled_dot_product_attention(q, k, v, **options)
    backward = gradients(devmem, y, q, k, v)
    row_sums, scores = 4 * 8 * 2048 * 4, 4 * 8 * 2048 * 2048 * 2
    assert forward.peak_low == q.nbytes + row_sums + 2 * 512  # with the seed and its offset
    # The gradient of the queries is also accumulated in float32.
    assert backward.peak_low == 3 * q.nbytes + k.nbytes + v.nbytes + row_sums
    assert forward.peak_low < forward.peak < forward.peak_high < 4 * q.nbytes
    assert backward.peak_low < backward.peak < backward.peak_high < scores / 2


@pytest.mark.max_peak("256 MiB")
def test_passed_a_budget_on_attention_with_a_mask_is_decided():
    q, k, v = (tensor(4, 8, 2048, 64, grad=True, dtype=torch.half) for _ in range(3))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        y = functional.scaled_dot_product_attention(q, k, v, tensor(2048, 2048, dtype=torch.bool))
    y.sum().backward()


# Recurrent layers and CTC


@pytest.mark.filterwarnings("error")  # PyTorch warns if the weights are not where cuDNN wants them.
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.RNN, {}),
        (nn.GRU, {"bidirectional": True}),
        (nn.LSTM, {"bidirectional": True, "proj_size": 5}),
        (nn.LSTM, {"bias": False, "dtype": torch.half}),
    ],
)
def test_passed_recurrent_weights_are_one_block(kind, options):
    layer = kind(6, 14, 3, device="cuda", **options)
    # cuDNN stores every matrix before the first bias.
    named = sorted(layer.named_parameters(), key=lambda pair: pair[0].startswith("bias"))
    address = named[0][1].untyped_storage().data_ptr()
    for _, weight in named:
        assert weight.data_ptr() == address
        address += weight.nbytes
    y, _ = layer(tensor(7, 3, 6, dtype=options.get("dtype")))
    assert "Cudnn" in y.grad_fn.name()
    y.sum().backward()
    assert all(weight.grad.shape == weight.shape for weight in layer.parameters())


def test_passed_an_lstm_keeps_its_gates(devmem):
    layer, x = nn.LSTM(64, 256, device="cuda"), tensor(100, 32, 64)
    with devmem.measure() as m:
        result = layer(x)
    output, state = result[0].nbytes, 32 * 256 * 4
    # Four gates and the cell at each step, and both states at the start and at the end.
    assert m.retained == output + (5 * output + 512) + 4 * state
    workspace = 23_003_392  # cuDNN 9.24's answer
    assert m.peak - m.retained == pytest.approx(workspace, rel=0.001)
    assert m.peak_low < m.retained + workspace < m.peak_high


def test_passed_packed_sequences_keep_no_padding(devmem):
    layer = nn.GRU(32, 128, device="cuda")
    packed = nn.utils.rnn.pack_padded_sequence(tensor(100, 4, 32), [100, 50, 30, 20])
    with devmem.measure() as m:
        y, _ = layer(packed)
    assert m.retained == 7 * (200 * 128 * 4) + 512 + 2 * (4 * 128 * 4)
    assert gradients(devmem, y.data, layer.weight_hh_l0).peak_high is not None


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_passed_dropout_between_layers_keeps_a_bit_for_each_item(devmem, kind):
    retained = []
    for dropout in (0.0, 0.5, 0.5):
        layer, x = kind(64, 256, 2, dropout=dropout, device="cuda"), tensor(100, 32, 64)
        with devmem.measure() as m:
            y, _ = layer(x)
        assert m.doubt is None
        retained.append(m.retained)
    assert retained[2] - retained[0] == y.numel() // 8


def test_passed_ctc_loss_with_labels_on_the_card(devmem):
    scores, labels = tensor(50, 16, 20, grad=True), tensor(16, 10, dtype=torch.long)
    m = measured(devmem, functional.ctc_loss, scores, labels, [50] * 16, [10] * 16)
    assert m.peak_low >= 16 * 50 * 21 * 4  # a table over each label and its blanks


def test_skipped_ctc_loss_with_lengths_on_the_card():  # says: device values were read
    lengths = torch.full([16], 10, device="cuda")
    functional.ctc_loss(tensor(50, 16, 20), tensor(16, 10, dtype=torch.long), lengths, lengths)


def test_passed_ctc_loss(devmem):
    scores, labels = tensor(50, 16, 20, grad=True), torch.ones(160, dtype=torch.int32)
    m = measured(
        devmem, functional.ctc_loss, scores, labels, [50] * 16, [10] * 16, reduction="none"
    )
    assert m.peak_low == scores.nbytes + 512  # the gradient, and the losses
    assert 0 <= m.peak - m.peak_low - 200_640 < 512  # cuDNN 9.24's answer


# FFTs


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_passed_fft(devmem, dtype):
    x = tensor(16, 128, 128, dtype=dtype)
    first, again = (measured(devmem, torch.fft.fft2, x) for _ in range(2))
    assert (first.peak_low, first.peak_high) == (x.nbytes, x.nbytes + 2 * x.nbytes + MiB)
    assert 0 < first.peak - 2 * x.nbytes < TAG
    assert again[0].peak_range == first[0].peak_range


def test_passed_an_ffts_workspace_follows_its_length_and_type(devmem):
    for transform, x, workspace in (
        (torch.fft.fft, tensor(100_003, dtype=torch.complex64), 2 * 2**18 * 8),
        (torch.fft.rfft, tensor(2**20), 2**19 * 8),
    ):
        m = measured(devmem, transform, x)
        assert 0 < m.peak - m.peak_low - workspace < TAG


def test_passed_real_fft_and_its_gradient(devmem):
    x = tensor(64, 1022, grad=True)
    assert measured(devmem, torch.fft.rfft, x).peak_low == 64 * 512 * 8
    m = gradients(devmem, torch.fft.rfft(x), x)
    assert x.nbytes <= m.peak_low < m.peak < m.peak_high


def test_passed_a_tensor_as_large_as_a_workspace_is_certain(devmem):
    x = tensor(1024, dtype=torch.complex64)
    torch.fft.fft(x)
    m = measured(devmem, torch.empty_like, x)
    assert (m.peak_low, m.peak_high, m.basis) == (x.nbytes, x.nbytes, "traced")


# Solvers


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize(
    ("name", "results"),
    [("svd", 3), ("cholesky", 1), ("qr", 2), ("eigh", 1), ("lu_factor", 1), ("ldl_factor", 1)],
)
def test_passed_solver(devmem, name, results, dtype):
    a, solve = tensor(256, 256, dtype=dtype), getattr(torch.linalg, name)
    m = measured(devmem, solve, a)
    assert results * a.nbytes <= m.peak_low < (results + 1.1) * a.nbytes
    assert (m.peak < m.peak_high < 50 * a.nbytes, m.basis) == (True, "estimated")


def test_passed_the_workspace_of_eigh_is_four_matrices(devmem):
    a = tensor(2, 4000, 4000, dtype=torch.complex64)[0]
    m = measured(devmem, torch.linalg.eigh, a)
    assert m.peak - m.peak_low == pytest.approx(4 * a.nbytes, rel=0.02)


@pytest.mark.parametrize("name", ["eig", "eigvals"])
def test_passed_the_input_of_eig_is_taken_to_be_finite(devmem, name):
    a = tensor(256, 256, dtype=torch.complex64)
    assert measured(devmem, getattr(torch.linalg, name), a).peak_low >= a.nbytes


def test_passed_a_batch_that_magma_factors(devmem, capfd):
    a = tensor(8, 600, 600)
    m = measured(devmem, torch.linalg.lu_factor, a)
    assert a.nbytes < m.peak - m.composition["workspace"] < 1.01 * a.nbytes  # with the pivots
    assert capfd.readouterr() == ("", "")


def test_skipped_magma_works_on_the_host():  # says: magma_chetrf_gpu is not simulated
    torch.linalg.ldl_factor(tensor(64, 64, dtype=torch.complex64), hermitian=True)


def test_passed_gradient_of_a_solution(devmem):
    a, b = tensor(256, 256, grad=True), tensor(256, 64, grad=True)
    assert gradients(devmem, torch.linalg.solve(a, b), a, b).peak_low >= a.nbytes + b.nbytes


# Sparse matrices


def sparse_rows():
    rows, columns = tensor(1025, dtype=torch.long), tensor(5000, dtype=torch.long)
    return torch.sparse_csr_tensor(rows, columns, tensor(5000), (1024, 512), check_invariants=False)


def test_passed_sparse_times_dense(devmem):
    m = measured(devmem, torch.mm, sparse_rows(), tensor(512, 64))
    # PyTorch adds the product to a matrix of zeros.
    assert m.peak_low == 2 * 1024 * 64 * 4 < m.peak_high < 8 * MiB


def test_skipped_the_size_of_a_sparse_sum_needs_values():  # says: csrgeam2
    sparse_rows() + sparse_rows()
