// Runs CUDA source on the host. Blocks take turns, each thread is a fiber, and each warp runs ahead
// until it must wait. So a missing barrier gives a wrong result every time, and not by chance.
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <pthread.h>
#include <ucontext.h>

enum cudaError_t : int { cudaSuccess, cudaErrorMemoryAllocation, cudaErrorMisalignedAddress, cudaErrorLaunchFailure, cudaErrorIllegalAddress };
Coordinate threadIdx, blockIdx, gridDim;

namespace simulator {

enum { WARP = 32, STACK_BYTES = 256 << 10, SHARED_BYTES = 99 << 10 };
struct Barrier { int waiting, round; };

}  // namespace simulator

#include "simulated_counts.h"

namespace simulator {

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static jmp_buf scheduler, fibers[BLOCK_THREADS];
static bool finished[BLOCK_THREADS], progressed;
static Barrier whole_block, warps[BLOCK_THREADS / WARP];
static void* posted[BLOCK_THREADS];
static void (*kernel)(const int64_t*);
static const int64_t* arguments;
static char* stacks;
static cudaError_t fault;

static void __attribute__((noinline)) switch_to(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

static void wait(Barrier& barrier, int count) {
  const int round = barrier.round;
  progressed = true;
  if (++barrier.waiting == count) barrier = {0, round + 1};
  while (barrier.round == round) switch_to(fibers[threadIdx.x], scheduler);
}

// The last lane to arrive runs the instruction, on the operands of them all.
template <class Operands> static void as_warp(Operands& own, void (*instruction)(Operands**)) {
  const int warp = threadIdx.x / WARP;
  posted[threadIdx.x] = &own;
  if (warps[warp].waiting == WARP - 1) instruction((Operands**)posted + warp * WARP), count_requests(warp);
  wait(warps[warp], WARP);
}

static void fiber() {
  for (;;) {
    switch_to(fibers[threadIdx.x], scheduler);
    kernel(arguments);
    finished[threadIdx.x] = progressed = true;
  }
}

static bool start_fibers() {
  if (!(stacks = (char*)realloc(stacks, (size_t)STACK_BYTES * BLOCK_THREADS))) return false;
  for (threadIdx.x = 0; threadIdx.x < BLOCK_THREADS; threadIdx.x++) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks + (size_t)STACK_BYTES * threadIdx.x;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  return true;
}

static void __attribute__((destructor)) free_stacks() { free(stacks); }

}  // namespace simulator

#include "simulated_instructions.h"

void __syncthreads() {
  using namespace simulator;
  if (whole_block.waiting == BLOCK_THREADS - 1)
    for (int warp = 0; warp < BLOCK_THREADS / WARP; warp++) count_requests(warp);
  wait(whole_block, BLOCK_THREADS);
}

void simulator::shuffle(void* value, int size, int lane) {
  struct Shuffle { int64_t given, taken; int lane; } own = {0, 0, lane & WARP - 1};
  memcpy(&own.given, value, size);
  as_warp<Shuffle>(own, [](Shuffle** lanes) {
    for (int at = 0; at < WARP; at++) lanes[at]->taken = lanes[lanes[at]->lane]->given;
  });
  memcpy(value, &own.taken, size);
}

static cudaError_t simulate(void (*body)(const int64_t*), const int64_t* values, int64_t blocks, int shared_bytes) {
  using namespace simulator;
  pthread_mutex_lock(&lock);
  // After a fault, fibers may have stopped anywhere.
  fault = (stacks && !fault) || start_fibers() ? cudaSuccess : cudaErrorMemoryAllocation;
  kernel = body, arguments = values, gridDim.x = blocks;
  count_launch(blocks, shared_bytes);
  if (shared_bytes > SHARED_BYTES) fault = cudaErrorIllegalAddress;
  for (blockIdx.x = 0; blockIdx.x < blocks && !fault; blockIdx.x++) {
    memset(shared, 0xA5, shared_bytes);
    for (auto& own : copies) own.count = 0;
    memset(finished, 0, sizeof finished), memset(warps, 0, sizeof warps), whole_block = {};
    for (bool running = true; running && !fault;) {
      bool moved = running = false;
      for (int first = 0; first < BLOCK_THREADS; first += WARP) {
        do {
          progressed = false;
          for (threadIdx.x = first; threadIdx.x < first + WARP; threadIdx.x++)
            if (!finished[threadIdx.x]) running = true, switch_to(scheduler, fibers[threadIdx.x]);
          moved |= progressed;
        } while (progressed);
      }
      if (running && !moved) fault = cudaErrorLaunchFailure;
    }
    for (int warp = 0; warp < BLOCK_THREADS / WARP; warp++) count_requests(warp);
  }
  const cudaError_t result = fault;
  pthread_mutex_unlock(&lock);
  return result;
}

static const char* fault_text(cudaError_t error) {
  static const char* const texts[] = {"no error", "out of memory", "misaligned address",
                                      "threads wait at a barrier that others never reach",
                                      "an access outside shared memory"};
  return texts[error];
}
