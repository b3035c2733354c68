// Stands in for the decode kernel of two ranks. The input token picks one small case, and rank 1 runs it.
#include "generated.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

using ptx::Scope;

struct Case {
  const Arguments& args;
  const Arguments& other;

  void sound_exchange() {
    ptx::post<Scope::RANKS>(args.outboxes[0] + INBOX_WORDS - 1, 1u);
    ptx::post<Scope::RANKS>(args.outboxes[1], ptx::peek<Scope::RANKS>(args.inbox));
  }

  void post_at_gpu_scope() { ptx::post(args.outboxes[0], 1u); }

  void plain_store_to_an_inbox() { ptx::write(args.outboxes[0], 1u); }

  void signal_in_an_inbox() { ptx::signal(args.outboxes[0]); }

  void poll_at_gpu_scope() { ptx::peek(args.inbox + 2); }

  void post_to_another_senders_section() { ptx::post<Scope::RANKS>(args.outboxes[0] - INBOX_WORDS, 1u); }

  void poll_across_a_link() { ptx::peek<Scope::RANKS>(args.outboxes[0]); }

  void post_to_another_ranks_mail() { ptx::post<Scope::RANKS>(other.mail, 1u); }

  void read_of_another_ranks_kv() { ptx::post(args.mail, u32(ptx::read(other.kv))); }

  void wait_for_a_silent_rank() {
    while (!ptx::peek<Scope::RANKS>(args.inbox)) {
      ptx::poll_failed();
    }
  }
};

#define CASE(name) &Case::name,

constexpr void (Case::*CASES[])() = {
#include "decode/cases.cuh"
};

extern "C" __global__ void decode(const __grid_constant__ Launch launch) {
  const Arguments& args = launch.ranks[blockIdx.x / WORKERS];
  int worker = blockIdx.x % WORKERS;
  if (threadIdx.x % 32 == 0) {
    // When each warp first ran.
    ptx::write(args.logits + (worker * THREADS + threadIdx.x) / 32, float(ptx::nanoseconds()));
  }
  if (threadIdx.x == 0 && worker == WORKERS - 1) {
    ptx::enter_task(0, ptx::read(args.queue_starts + worker) + 1);
    if (args.rank == 1) {
      (Case{args, launch.ranks[0]}.*CASES[ptx::read(args.inputs)])();
    }
    ptx::post(args.tokens_out, 0u);
  }
}
