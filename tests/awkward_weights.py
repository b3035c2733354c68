"""bf16 matrices with everything that 12 bits cannot hold."""

import torch


def every_pattern():
    """All 65,536, NaNs included."""
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)


def same_bits(first, second):
    return torch.equal(first.view(torch.int16), second.view(torch.int16))


def with_escapes(weights, seed=0):
    """A few zeros, subnormals and tiny values in each tile, and one row that an outlier crowds out."""
    generator = torch.Generator().manual_seed(seed)
    weights = weights.clone()
    flat = weights.view(-1)
    places = torch.randint(len(flat), (3, 1 + len(flat) // 3000), generator=generator)
    flat[places[0]] *= 2.0**-17
    flat[places[1]] = 0.0
    flat[places[2]] = -(2.0**-130)
    row = weights.view(-1, weights.shape[-1])[3]
    row[1:] *= 2.0**-14
    row[0] = weights.abs().max()
    return weights


def patterns_among_weights(columns=1056, seed=0):
    """Each pattern twice, in the first 256 rows, above ordinary weights with a few escapes."""
    generator = torch.Generator().manual_seed(seed)
    patterns = every_pattern()
    by_size = patterns[(patterns.view(torch.int16) & 0x7FFF).argsort(stable=True)]
    # A row of neighbours in size needs no escape, unless they are huge. A shuffled row needs many.
    special = torch.cat([by_size, patterns[torch.randperm(2**16, generator=generator)]]).view(-1, 512)
    rows = (torch.randn(8 * 640, columns, generator=generator) * 0.02).bfloat16()
    rows[: len(special)] = 0
    rows[: len(special), :512] = special
    return with_escapes(rows, seed).index_copy(0, torch.arange(len(special)), rows[: len(special)])
