// Ends a launch with a report. Only Python knows the tasks and mailboxes, so those are left as
// <markers>, which report.py spells out.
#include <dlfcn.h>

#include <climits>

#include "runtime/runtime.h"

namespace emu {

using std::string;
using std::to_string;

constexpr long long NEARBY_BYTES = 1 << 22;

// No exception can cross the kernel's frames, so a failed thread is simply never resumed.
void fail(string report) {
  machine->report = std::move(report);
  if (running) {
    running->fiber.switch_to(machine->schedule.fiber);
  }
  throw Stopped();
}

void fail(const Thread& me, const char* kind, const string& what) {
  fail(string(kind) + ": " + name(me, me.origin) + " " + what);
}

static string marker(string text, std::initializer_list<long long> values) {
  for (long long value : values) {
    text += " " + to_string(value);
  }
  return "<" + text + ">";
}

string name(const Thread& thread, Origin origin) {
  Dl_info library;
  dladdr(SHARED_FIELDS, &library);
  long long code = origin.code ? intptr_t(origin.code) - intptr_t(library.dli_fbase) - 1 : 0;
  return marker("thread", {thread.block->index, thread.index, origin.step, origin.record, code});
}

string name(const Access& access) {
  const Block& block = machine->blocks[access.stamp.block];
  if (access.use == Use::COPY) {
    return "the bulk copy by " + name(block.threads[access.issuer], access.origin);
  }
  return (access.use >= Use::WRITE ? "the write by " : "the read by ") +
         name(block.threads[access.stamp.agent], access.origin);
}

static string name_shared(long long offset) {
  for (const SharedField* field = SHARED_FIELDS; field->name; ++field) {
    if (u64 within = offset - field->offset; within < field->bytes) {
      string text = string("shared.") + field->name;
      if (field->element_bytes) {
        text += "[" + to_string(within / field->element_bytes) + "]";
        within %= field->element_bytes;
      }
      return within ? "byte " + to_string(within) + " of " + text : text;
    }
  }
  return "byte " + to_string(offset) + " of the " + to_string(machine->launch.shared_bytes) + " in shared memory";
}

string name(const void* address, const Block& block) {
  if (long long offset = intptr_t(address) - intptr_t(block.shared); std::abs(offset) < NEARBY_BYTES) {
    return name_shared(offset);
  }
  auto offset_in = [&](const Buffer& buffer) -> long long { return intptr_t(address) - intptr_t(buffer.data); };
  auto distance = [&](const Buffer& buffer) {
    if (!buffer.data) {
      return LLONG_MAX;
    }
    return std::max({0ll, -offset_in(buffer), offset_in(buffer) + 1 - (long long)buffer.bytes});
  };
  const Buffer& nearest =
      *std::ranges::min_element(std::span(machine->launch.buffers, machine->launch.buffer_count), {}, distance);
  if (distance(nearest) > NEARBY_BYTES) {
    return "an address far from every buffer";
  }
  return marker(string("global ") + nearest.name, {nearest.rank, offset_in(nearest), (long long)nearest.bytes});
}

string name_words(const void* address, u32 bytes, const Block& block) {
  string text = name(address, block) + "<holding";
  for (u32 word : std::span(static_cast<const u32*>(address), bytes / 4)) {
    text += " " + to_string(word);
  }
  return text + ">";
}

static string describe_barrier_wait(const Thread& thread) {
  const Barrier* barriers = thread.block->barriers;
  int id = 0;
  while (std::ranges::count(barriers[id].arrived, &thread) == 0) {
    ++id;
  }
  return "waits at barrier " + to_string(id) + " with " + to_string(barriers[id].arrived.size()) + " of " +
         to_string(barriers[id].count) + " threads";
}

static string describe_polls(const Thread& thread) {
  string text;
  for (const string& poll : machine->failed_polls[&thread]) {
    text += (text.empty() ? "waits for " : "; or for ") + poll;
  }
  return text.empty() ? "waits without polling anything" : text;
}

// Lanes that vote on a poll all park, even those that lack nothing themselves.
static const Thread& first_poller(const Warp& warp) {
  for (u32 lanes = warp.parked; lanes; lanes &= lanes - 1) {
    if (const Thread& lane = warp.lanes[__builtin_ctz(lanes)]; machine->failed_polls.contains(&lane)) {
      return lane;
    }
  }
  return warp.lanes[__builtin_ctz(warp.parked)];
}

// A line for each waiting warp. A lane that polls says the most, since the others wait for it.
string describe_deadlock() {
  string text = "deadlock: no thread can run";
  for (const Block& block : machine->blocks) {
    for (const Warp& warp : block.warps) {
      std::span lanes(warp.lanes, LANES);
      if (warp.parked) {
        const Thread& poller = first_poller(warp);
        text += "\n" + name(poller, poller.origin) + " " + describe_polls(poller);
      } else if (auto lane = std::ranges::find(lanes, Waiting::BARRIER, &Thread::waiting); lane != lanes.end()) {
        text += "\n" + name(*lane, lane->origin) + " " + describe_barrier_wait(*lane);
      }
    }
  }
  return text;
}

}  // namespace emu
