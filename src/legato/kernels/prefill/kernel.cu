// The kernels that prefill runs beside cuBLAS and the wgmma kernels: the norm, and those of the model's ops.
#include "generated/ops.cuh"
#include "prefill/norm.cuh"
