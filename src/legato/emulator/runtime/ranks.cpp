// Ranks in one launch could reach all of one another's memory, at any scope. Ranks on several GPUs cannot.
#include "runtime/runtime.h"

namespace emu {

static bool is_in_own_section(const Thread& me, const Buffer& inbox, const void* address, size_t bytes) {
  size_t section = inbox.bytes / machine->launch.ranks;
  size_t offset = static_cast<const u8*>(address) - inbox.data;
  return offset / section == me.block->rank && (offset + bytes - 1) / section == me.block->rank;
}

void check_between_ranks(Thread& me, const Buffer& buffer, const void* address, size_t bytes, Use use,
                         ptx::Scope scope) {
  bool writes = use >= Use::WRITE;
  auto refuse = [&](const char* kind, const char* why) {
    fail(me, kind, (writes ? "writes " : "reads ") + name(address, *me.block) + why);
  };
  if (buffer.rank != me.block->rank && !(buffer.is_inbox && writes)) {
    refuse("foreign memory", ", but may only post to another rank's inbox");
  }
  if (writes && !is_in_own_section(me, buffer, address, bytes)) {
    refuse("foreign memory", ", which is another sender's");
  }
  if (scope != ptx::Scope::RANKS) {
    refuse("wrong scope", writes ? " with no post at Scope::RANKS" : " with no peek at Scope::RANKS");
  }
}

}  // namespace emu
