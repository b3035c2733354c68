// Records which bytes of global memory each task reads and writes, for effects.py to judge.
#include "runtime/runtime.h"

namespace emu {

// Runs that meet are joined, so a poll that repeats, or a vector that is read in pieces, takes one entry.
void record_touch(const Thread& me, const Buffer& buffer, const void* address, size_t bytes, Use use) {
  u64 start = static_cast<const u8*>(address) - buffer.data;
  int index = &buffer - machine->launch.buffers;
  Touch touch = {me.block->index, me.origin.step, me.origin.record, index, use >= Use::WRITE, start, start + bytes};
  auto meets = [&](const Touch& other) {
    return key(other) == key(touch) && other.start <= touch.stop && touch.start <= other.stop;
  };
  std::set<Touch>& touches = machine->touches;
  auto other = touches.upper_bound(touch);
  if (other != touches.begin() && meets(*std::prev(other))) {
    --other;
  }
  for (; other != touches.end() && meets(*other); other = touches.erase(other)) {
    touch.start = std::min(touch.start, other->start);
    touch.stop = std::max(touch.stop, other->stop);
  }
  touches.insert(other, touch);
}

}  // namespace emu

u64 emu_touches(const emu::Machine* machine, emu::Touch* touches) {
  if (touches) {
    std::ranges::copy(machine->touches, touches);
  }
  return machine->touches.size();
}
