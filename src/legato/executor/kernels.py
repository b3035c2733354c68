"""The sizes that Python shares with the kernels in kernels/prefill."""

THREADS = 256
UNPACK_FRAGMENTS = 4  # that one warp moves
FEW_ROWS = 32  # the positions, and the row blocks, that a block of `small_gemm` takes
FEW_BLOCKS = 4
TILE_ROWS = 128  # the queries that a block takes at a time

# A chunk is padded to one of these, so that every shape can be met before the first request.
SHORT_LENGTHS = (32, 64, 128, 256, 512)  # as later chunks, their launches do not depend on the start
LENGTHS = (*SHORT_LENGTHS, *range(640, 2049, 128), 2560, 3072, 3584, 4096)
