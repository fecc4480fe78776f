"""cuDNN's functions for single layers: batch norm, recurrent layers, CTC and grid sampling."""

import ctypes
import math
import struct
from typing import NamedTuple, final

from pytest_devmem.card.torch.calls import Calls, Int, set_int, set_word
from pytest_devmem.card.torch.libraries.cudnn_graphs import ITEM_SIZES
from pytest_devmem.card.torch.libraries.sizes import for_next_call
from pytest_devmem.card.workspaces import cudnn
from pytest_devmem.model.cards import Card

_KERNELS = """
    cudnnBatchNormalizationForwardInference cudnnBatchNormalizationForwardTrainingEx
    cudnnBatchNormalizationBackwardEx cudnnRNNForward cudnnRNNBackwardData_v8
    cudnnRNNBackwardWeights_v8 cudnnCTCLoss cudnnCTCLoss_v8 cudnnSpatialTf*"""
_SETTINGS = "cudnnSetCTCLossDescriptorEx cudnn[SD]*SpatialTransformer*Descriptor"
_DESCRIPTORS = ("Tensor", "Dropout", "RNN", "RNNData", "CTCLoss", "SpatialTransformer")
_PERSISTENT_BATCH_NORM = 2
_GATES = {0: 1, 1: 1, 2: 4, 3: 3}  # by cudnnRNNMode_t: ReLU, tanh, LSTM and GRU
_TRAINING = 1


class _Tensor(NamedTuple):
    data_type: int
    shape: list[int]


class _Sequences(NamedTuple):
    steps: int
    batch: int
    tokens: int


def _ints(address: int, count: int) -> list[int]:
    return list((ctypes.c_int * count).from_address(address))


@final
class _Layers:
    """Each public method stands in for the C function of that name."""

    def __init__(self) -> None:
        self._tensors: dict[int, _Tensor] = {}
        self._stacks: dict[int, cudnn.Recurrent] = {}
        self._sequences: dict[int, _Sequences] = {}
        self._has_states: dict[int, bool] = {}
        self._longest_labels: dict[int, int] = {}

    def cudnnDestroyTensorDescriptor(self, handle: int) -> None:
        tables = self._stacks, self._sequences, self._has_states, self._longest_labels
        for table in (self._tensors, *tables):
            table.pop(handle, None)

    cudnnDestroyRNNDescriptor = cudnnDestroyRNNDataDescriptor = cudnnDestroyTensorDescriptor
    cudnnDestroyDropoutDescriptor = cudnnDestroyCTCLossDescriptor = cudnnDestroyTensorDescriptor

    def cudnnSetTensorNdDescriptor(self, handle: int, kind: Int, rank: Int, shape: int) -> None:
        self._tensors[handle] = _Tensor(kind, _ints(shape, rank))

    def cudnnGetTensorNdDescriptor(
        self, handle: int, room: Int, kind: int, rank: int, shape: int, strides: int
    ) -> None:
        """PyTorch asks only about the parts of a recurrent layer's weights, which are dense."""
        tensor = self._tensors[handle]
        set_int(kind, tensor.data_type)
        set_int(rank, len(tensor.shape))
        for axis, size in enumerate(tensor.shape[:room]):
            set_int(shape + 4 * axis, size)
            set_int(strides + 4 * axis, math.prod(tensor.shape[axis + 1 :]))

    # Batch norm

    def cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
        self, _: int, mode: Int, ops: Int, x: int, z: int, y: int, scale: int, relu: int, size: int
    ) -> None:
        set_word(size, self._batch_norm(mode, x, backward=False))

    def cudnnGetBatchNormalizationBackwardExWorkspaceSize(
        self,
        _: int,
        mode: Int,
        ops: Int,
        x: int,
        y: int,
        dy: int,
        dz: int,
        dx: int,
        scale: int,
        relu: int,
        size: int,
    ) -> None:
        set_word(size, self._batch_norm(mode, x, backward=True))

    def _batch_norm(self, mode: int, x: int, backward: bool) -> int:
        if mode != _PERSISTENT_BATCH_NORM:  # PyTorch asks for that with channels last.
            return 0
        data_type, (batch, channels, *sides) = self._tensors[x]
        pixels = batch * math.prod(sides)
        return for_next_call(cudnn.batch_norm(pixels, channels, ITEM_SIZES[data_type], backward))

    # Recurrent layers

    def cudnnRestoreDropoutDescriptor(self, handle: int, _: int, states: int) -> None:
        """PyTorch gives states to a descriptor only if its probability is above zero."""
        self._has_states[handle] = bool(states)

    cudnnSetDropoutDescriptor = cudnnRestoreDropoutDescriptor

    def cudnnSetRNNDescriptor_v8(
        self,
        handle: int,
        algorithm: Int,
        cell: Int,
        biases: Int,
        bidirectional: Int,
        input_mode: Int,
        data_type: Int,
        precision: Int,
        math_type: Int,
        inputs: Int,
        hidden: Int,
        outputs: Int,
        layers: Int,
        dropout: int,
    ) -> None:
        self._stacks[handle] = cudnn.Recurrent(
            _GATES[cell],
            inputs,
            hidden,
            outputs,
            layers,
            directions=1 + bidirectional,
            itemsize=ITEM_SIZES[data_type],
            biased=bool(biases),
            drops=self._has_states.get(dropout, False),
            persistent=bool(algorithm),
        )
        self._tensors[handle] = _Tensor(data_type, [])

    def cudnnSetRNNDataDescriptor(
        self, handle: int, kind: Int, layout: Int, steps: Int, batch: Int, width: Int, lengths: int
    ) -> None:
        self._sequences[handle] = _Sequences(steps, batch, sum(_ints(lengths, batch)))

    def cudnnGetRNNWeightSpaceSize(self, _: int, handle: int, size: int) -> None:
        set_word(size, self._stacks[handle].weight_bytes)

    def cudnnGetRNNWeightParams(
        self,
        _: int,
        handle: int,
        cell: Int,
        size: int,
        weights: int,
        index: Int,
        matrix: int,
        matrix_address: int,
        bias: int,
        bias_address: int,
    ) -> None:
        stack, data_type = self._stacks[handle], self._tensors[handle].data_type
        if matrix_address:
            self._tensors[matrix] = _Tensor(data_type, [1, *stack.matrices(cell)[index]])
            set_word(matrix_address, weights + stack.matrix_offset(cell, index))
        if bias_address:
            exists = stack.biased and index < 2 * stack.gates
            self._tensors[bias] = _Tensor(data_type, [1, stack.hidden, 1] if exists else [])
            set_word(bias_address, weights + stack.bias_offset(cell, index) if exists else 0)

    def cudnnGetRNNTempSpaceSizes(
        self, _: int, handle: int, mode: Int, x: int, workspace: int, reserve: int
    ) -> None:
        stack, sequences, training = self._stacks[handle], self._sequences[x], mode == _TRAINING
        set_word(workspace, for_next_call(cudnn.recurrent(stack, *sequences, training)))
        if reserve:
            set_word(reserve, cudnn.recurrent_reserve(stack, *sequences) if training else 0)

    # CTC

    def cudnnSetCTCLossDescriptor_v9(
        self, handle: int, kind: Int, normalisation: Int, gradients: Int, longest_label: Int
    ) -> None:
        self._longest_labels[handle] = longest_label

    def cudnnGetCTCLossWorkspaceSize(
        self,
        _: int,
        scores: int,
        gradients: int,
        labels: int,
        label_lengths: int,
        input_lengths: int,
        algorithm: Int,
        handle: int,
        size: int,
    ) -> None:
        longest = max(_ints(label_lengths, self._tensors[scores].shape[1]))
        set_word(size, self._ctc_loss(scores, longest))

    def cudnnGetCTCLossWorkspaceSize_v8(
        self, _: int, algorithm: Int, handle: int, scores: int, gradients: int, size: int
    ) -> None:
        set_word(size, self._ctc_loss(scores, self._longest_labels[handle]))

    def _ctc_loss(self, scores: int, longest_label: int) -> int:
        steps, batch, classes = self._tensors[scores].shape[:3]
        return for_next_call(cudnn.ctc_loss(steps, batch, classes, longest_label))


def install(calls: Calls, card: Card) -> None:
    """Adds the rules for these layers."""
    calls.makes_handle(" ".join(f"cudnnCreate{name}Descriptor" for name in _DESCRIPTORS))
    calls.serve_methods(_Layers())
    calls.launches(_KERNELS)
    calls.succeed(_SETTINGS)
    calls.writes("cudnnDropoutGetStatesSize", 1, struct.pack("Q", cudnn.dropout_states(card)))
    # Only a batch norm that is fused with an activation keeps anything for the backward pass.
    calls.writes("cudnnGetBatchNormalizationTrainingExReserveSpaceSize", 5, bytes(8))
