// Relaxed accesses to global memory. A post waits in its block, and its elements land one by one, in any order.
#include <cstring>

#include "cuda/poison.h"
#include "ptx/memory.cuh"
#include "runtime/runtime.h"

namespace emu {

constexpr size_t REORDER_WINDOW = 64;

static bool overlaps(const Post& post, const void* address, u32 bytes) {
  uintptr_t posted = uintptr_t(post.address);
  return posted < uintptr_t(address) + bytes && uintptr_t(address) < posted + post.bytes;
}

// Lands the oldest post to these bytes, since one address sees its stores in order. False if there is none.
static bool land_oldest(Block& block, const void* address, u32 bytes) {
  auto post = std::ranges::find_if(block.posts, [&](const Post& post) { return overlaps(post, address, bytes); });
  if (post == block.posts.end()) {
    return false;
  }
  std::memcpy(post->address, &post->value, post->bytes);
  changed(post->address);
  machine->host_has_news |= post->scope == ptx::Scope::SYSTEM;
  block.posts.erase(post);
  return true;
}

void land_some_posts(Block& block) {
  Random& random = machine->schedule.random;
  for (u32 left = 1 + random.below(2 * block.posts.size()); left && !block.posts.empty(); --left) {
    Post chosen = block.posts[random.below(std::min(block.posts.size(), REORDER_WINDOW))];
    land_oldest(block, chosen.address, chosen.bytes);
  }
  if (!block.posts.empty()) {
    enqueue(block.poster);
  }
}

// A release at the scope of one GPU does not hurry what is on its way to the others.
void land_posts_within_rank(Block& block) {
  for (size_t kept = 0; kept < block.posts.size();) {
    if (Post post = block.posts[kept]; post.scope == ptx::Scope::RANKS) {
      ++kept;
    } else {
      land_oldest(block, post.address, post.bytes);
    }
  }
}

// A block sees its own posts.
static void land_own_posts(Block& block, const void* address, u32 bytes) {
  while (land_oldest(block, address, bytes)) {
  }
}

static void refuse_poison(Thread& me, const void* address, u32 word) {
  if (is_poison(word) && !machine->past_deadline) {
    fail(me, "unwritten memory", "writes " + name(address, *me.block) + ", computed from memory that nothing wrote");
  }
}

void check_not_poison(const void* address, u32 word) { refuse_poison(caller(), address, word); }

void check_no_poison_among_bf16(const void* address, u32 bytes) {
  Thread& me = caller();
  for (const bf16& value : std::span(static_cast<const bf16*>(address), bytes / sizeof(bf16))) {
    refuse_poison(me, &value, u32(value) << 16);
  }
}

void post(void* address, const void* value, u32 bytes, u32 element_bytes, ptx::Scope scope) {
  Thread& me = caller();
  check_global(me, address, bytes, bytes, Use::ATOMIC_WRITE, scope);
  for (u32 offset = 0; offset < bytes; offset += element_bytes) {
    Post post = {static_cast<u8*>(address) + offset, 0, element_bytes, scope};
    std::memcpy(&post.value, static_cast<const u8*>(value) + offset, element_bytes);
    // A 64-bit word may hold any integer. If it holds a poisoned sum, its reader's result is poisoned too.
    if (element_bytes == sizeof(u32)) {
      refuse_poison(me, post.address, post.value);
    }
    me.block->posts.push_back(post);
  }
  enqueue(me.block->poster);
  maybe_yield(me);
}

void poll_global(Thread& me, const void* address, void* value, u32 bytes, ptx::Scope scope) {
  check_global(me, address, bytes, bytes, Use::ATOMIC_READ, scope);
  maybe_yield(me);
  land_own_posts(*me.block, address, bytes);
  std::memcpy(value, address, bytes);
  watch(me, address);
  if (machine->diagnosing) {
    machine->failed_polls[&me].push_back(name_words(address, bytes, *me.block));
  }
}

void peek(const void* address, void* value, u32 bytes, ptx::Scope scope) {
  poll_global(caller(), address, value, bytes, scope);
}

}  // namespace emu

void ptx::post_max(u32* address, u32 word) {
  emu::Thread& me = emu::caller();
  emu::check_global(me, address, sizeof word, sizeof word, emu::Use::ATOMIC_WRITE);
  emu::land_own_posts(*me.block, address, sizeof word);
  *address = std::max(*address, word);
  emu::changed(address);
}
