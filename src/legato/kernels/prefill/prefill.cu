// The kernels that prefill runs beside cuBLAS and the wgmma kernels.
#include "prefill/attend.cuh"
#include "prefill/gate.cuh"
#include "prefill/kv.cuh"
#include "prefill/norm.cuh"
#include "prefill/project.cuh"
#include "prefill/unpack.cuh"

#if HAS_EXPERTS
#include "prefill/route.cuh"
#endif
