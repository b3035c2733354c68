"""What compute-sanitizer watches: a layer of experts on every case, as rows and as tiles."""

import torch
from awkward_weights import with_escapes
from ops.moe_cases import CASES, as_tiles
from packing import beside_bf16

from legato.ops import moe
from legato.ops.moe_kernel import mix_tiles
from legato.ops.moe_variant import Variant
from legato.weights.codecs.lossless import LOSSLESS

if __name__ == "__main__":
    results = []
    for case in CASES:
        # Inputs are made on the CPU, since the tool slows each of torch's kernels too.
        *tokens, gate_up, down = case.arguments("cpu")
        tokens = [tensor.cuda() for tensor in tokens]
        results.append(moe(*tokens, gate_up.cuda(), down.cuda()).cpu())
        if case.hidden % 32 == case.width % 32 == 0:
            tiles = as_tiles(with_escapes(gate_up), with_escapes(down), LOSSLESS)
            for packed in tiles:
                packed.data = packed.data.cuda()
            results.append(mix_tiles(*tokens, *tiles, Variant(beside_bf16(LOSSLESS))).cpu())
    torch.cuda.synchronize()
    print(
        f"{sum(not result.isfinite().all() for result in results)} of {len(results)} results are not finite"
    )
