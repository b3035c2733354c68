// Programmatic dependent launch: a kernel that is launched `early` may start while the one before it still runs.
#pragma once
#include "ptx/types.cuh"

namespace ptx {

#if CAPABILITY >= 90
// It may start once every block of this kernel has called this, or has ended.
DEVICE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

// Until that has ended, and all that it wrote can be read. Not through a __restrict__ pointer, whose loads may pass this.
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
// Here no launch is early.
DEVICE void admit_next_kernel() {}

DEVICE void await_previous_kernel() {}
#endif

}  // namespace ptx
