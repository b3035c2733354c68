"""What compute-sanitizer watches: the dense product on every case, in every variant."""

from backends.dense_cases import CASES

from legato.backends.dense_kernel import as_fragments, multiply

if __name__ == "__main__":
    results = []
    for case in CASES:
        inputs, matrix, bias = case.arguments()
        results += [multiply(inputs, as_fragments(matrix), bias, case.gated, v).cpu() for v in case.variants]
    print(f"{sum(bool(result.isfinite().all()) for result in results)} of {len(results)} results are finite")
