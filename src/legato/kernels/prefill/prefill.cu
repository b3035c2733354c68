// The kernels that run between prefill's matrix products. Memory bandwidth bounds each of them.
#include "prefill/kv.cuh"
#include "prefill/norm.cuh"
#include "prefill/swiglu.cuh"
#include "prefill/unpack.cuh"
