"""Silero's VAD network, with its published weights, as an ONNX graph that takes many frames.

Silero's own graph convolves each frame by itself, four columns at a time, and takes its spectrum
by a convolution too. This one gives the same probabilities from an FFT and one matrix product for
each layer, in under a third of the time.
"""

import functools
import importlib.metadata
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

from slotstream.gateway.media.samples import Samples

State = tuple[Samples, Samples]  # the LSTM's hidden and cell states, each [1, 1, 128]

_HIDDEN_SIZE = 128
_N_FFT, _HOP, _HOPS, _REFLECTED = 256, 128, 4, 64
_HANN = np.hanning(_N_FFT + 1)[:-1].astype(np.float32)
_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}


def initial_state() -> State:
    zeros = np.zeros((1, 1, _HIDDEN_SIZE), np.float32)
    return zeros, zeros


def speech_probabilities(frames: Samples, state: State) -> tuple[Samples, State]:
    """Returns a probability for each of [frames, 576] samples, and the state after the last."""
    inputs = {"spectra": _spectra(frames), "h": state[0], "c": state[1]}
    speech, hidden, cell = _session().run(["speech", "next_h", "next_c"], inputs)
    return speech.ravel(), (hidden, cell)


def _spectra(frames: Samples) -> Samples:
    """Returns magnitudes, [frames, 1, hops * bins]."""
    padded = np.concatenate([frames, frames[:, -2 : -2 - _REFLECTED : -1]], axis=1)
    windows = sliding_window_view(padded, _N_FFT, axis=1)[:, ::_HOP]
    # With no scaling asked for, NumPy would transform in float64. This scales by 1 / n.
    spectra = np.fft.rfft(windows * (_HANN * _N_FFT), norm="forward")
    return np.abs(spectra).reshape(len(frames), 1, -1)


@functools.cache
def _session() -> Any:
    # Read when onnxruntime loads. The server reports to no other host.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    # The cores belong to the encoder and the decoder.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False
    # Importing silero_vad would import torch.
    package = importlib.metadata.distribution("silero-vad")
    weights = load_file(str(package.locate_file("silero_vad/data/silero_vad_16k.safetensors")))
    return onnxruntime.InferenceSession(_model(weights), options, ["CPUExecutionProvider"])


def _model(weights: dict[str, Samples]) -> bytes:
    graph = _OnnxGraph()
    x, length = "spectra", _HOPS
    for layer, stride in _STRIDES.items():
        matrix = _as_matrix(weights[f"{layer}.weight"], length, stride)
        length = math.ceil(length / stride)
        bias = np.tile(weights[f"{layer}.bias"], length)
        x = graph.add("Relu", [graph.add("Add", [graph.add("MatMul", [x, matrix]), bias])])

    def gates(name: str) -> Samples:
        """torch's order is input, forget, cell, output. ONNX's is input, output, forget, cell."""
        parts = np.split(weights[f"lstm_cell.{name}"], 4)
        return np.concatenate([parts[index] for index in (0, 3, 1, 2)])[None]

    bias = np.concatenate([gates("bias_ih"), gates("bias_hh")], axis=1)
    inputs: list[str | Samples] = [x, gates("weight_ih"), gates("weight_hh"), bias, "", "h", "c"]
    x = graph.add("LSTM", inputs, ["states", "next_h", "next_c"], hidden_size=_HIDDEN_SIZE)
    x = graph.add("MatMul", [graph.add("Relu", [x]), weights["final_conv.weight"][0]])
    graph.add("Sigmoid", [graph.add("Add", [x, weights["final_conv.bias"]])], ["speech"])
    return graph.serialize(["spectra", "h", "c"], ["speech", "next_h", "next_c"])


def _as_matrix(kernel: Samples, length: int, stride: int) -> Samples:
    """Unrolls a padded convolution, [out, in, 3], to [length * in, output length * out]."""
    taps = np.stack([np.eye(length, k=1 - tap, dtype=np.float32)[:, ::stride] for tap in range(3)])
    matrix: Samples = np.einsum("tpq,oit->piqo", taps, kernel)
    return matrix.reshape(length * kernel.shape[1], -1)


class _OnnxGraph:
    """Writes a model of float32 tensors, by the field numbers of onnx.proto."""

    _IR_VERSION, _OPSET = 7, 12
    _FLOAT = 1  # TensorProto.DataType
    _INT = 2  # AttributeProto.AttributeType

    def __init__(self) -> None:
        self._nodes: list[bytes] = []
        self._initializers: list[bytes] = []

    def add(
        self,
        operator: str,
        inputs: Sequence[str | Samples],
        outputs: Sequence[str] = (),
        **attributes: int,
    ) -> str:
        """Adds a node, whose inputs are names or weights. Returns the name of its first output."""
        names = [each if isinstance(each, str) else self._initializer(each) for each in inputs]
        outputs = outputs or [f"node{len(self._nodes)}"]
        encoded = [_message({1: name, 3: n, 20: self._INT}) for name, n in attributes.items()]
        self._nodes.append(_message({1: names, 2: list(outputs), 4: operator, 5: encoded}))
        return outputs[0]

    def serialize(self, inputs: Sequence[str], outputs: Sequence[str]) -> bytes:
        any_shape = _message({1: _message({1: self._FLOAT})})
        ends = [[_message({1: name, 2: any_shape}) for name in end] for end in (inputs, outputs)]
        graph = _message({1: self._nodes, 5: self._initializers, 11: ends[0], 12: ends[1]})
        return _message({1: self._IR_VERSION, 7: graph, 8: _message({2: self._OPSET})})

    def _initializer(self, tensor: Samples) -> str:
        name, data = f"weight{len(self._initializers)}", tensor.astype("<f4").tobytes()
        self._initializers.append(
            _message({1: list(tensor.shape), 2: self._FLOAT, 8: name, 9: data})
        )
        return name


def _message(fields: dict[int, int | str | bytes | list[Any]]) -> bytes:
    """Returns the protobuf encoding of these fields. A list is a repeated field."""
    parts = []
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                parts += [_varint(number << 3), _varint(value)]
            else:
                data = value.encode() if isinstance(value, str) else value
                parts += [_varint(number << 3 | 2), _varint(len(data)), data]
    return b"".join(parts)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
