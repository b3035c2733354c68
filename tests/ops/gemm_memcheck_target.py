"""What compute-sanitizer watches: the GEMM on every case, in every variant, and decoding."""

from ops.gemm_cases import CASES, awkward_tiles

from legato.ops.gemm_kernel import Decoding, as_fragments, multiply
from legato.weights.codecs.lossless import LOSSLESS

if __name__ == "__main__":
    results = []
    for case in CASES:
        inputs, matrix, bias = case.arguments()
        results += [
            multiply(inputs, as_fragments(matrix), bias, case.activation, v).cpu() for v in case.variants
        ]
    packed = awkward_tiles(LOSSLESS)
    decoded = matrix.new_empty(packed.matrix.blocks, packed.matrix.columns // 32, 8, 32)
    multiply(inputs, as_fragments(matrix), bias, activation=None, meanwhile=Decoding(packed, decoded))
    results.append(decoded.cpu())
    print(f"{sum(bool(result.isfinite().all()) for result in results)} of {len(results)} results are finite")
