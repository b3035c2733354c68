// The one file that is compiled for each shape: the kernel, and what the runtime needs to know of it.
#include "cuda/builtins.h"
#include "decode/kernel.cu"
#include "runtime/interface.h"

void emu::call_kernel(const void* arguments) { decode(*static_cast<const ::Launch*>(arguments)); }

#define FIELD(name) \
  {#name, __builtin_offsetof(Shared, name), sizeof(Shared::name), emu::ARRAY_STRIDE<decltype(Shared::name)>},

const emu::SharedField emu::SHARED_FIELDS[] = {
#include "shared_fields.h"
    {},
};
