"""A codec belongs to a matrix, so one build may hold several."""

import torch
from kernel.rig import some_tokens

from legato.backends.protocol import Row
from legato.checkpoint.checkpoint import open_checkpoint
from legato.weights.codecs.fp8 import Fp8Codec
from legato.weights.codecs.lossless import LosslessCodec


def test_lossless_matrices_beside_fp8_ones_change_no_bit(open_kernel, tiny_model, monkeypatch):
    checkpoint = open_checkpoint(tiny_model("mixtral")).with_quantization("fp8")
    takes_fp8 = Fp8Codec.takes
    monkeypatch.setattr(Fp8Codec, "takes", lambda *call: takes_fp8(*call) and call[2].index % 2)

    def run(codecs):
        backend = open_kernel(checkpoint)
        assert {packed.codec.name for packed in backend.weights.packed.values()} == codecs
        tokens = some_tokens(backend, 82)
        backend.prefill(Row(0, [0, 1]), tokens[:80])
        return backend.logits(Row(80, [0, 1]), tokens[80:])

    expected = run({"bf16", "fp8_rows"})
    monkeypatch.setattr(LosslessCodec, "takes", lambda codec, checkpoint, matrix: matrix.index % 4)
    assert torch.equal(run({"bf16", "lossless", "fp8_rows"}), expected)
