// Runs the pieces of a kernel on the caller's thread pool. The call frame names that pool's entry
// points, so a model shares PyTorch's OpenMP threads and links against no threading library itself.
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

typedef void Parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
typedef int ThreadNumber(void);

extern int32_t qcompile_kernel(int64_t number, int64_t arguments, int64_t piece, int64_t pieces, int64_t thread);

enum { FEWEST_BLOCKS = 8, MOST_THREADS = 256 };

// The arena has this many blocks of scratch memory, so no more threads take part.
__attribute__((visibility("hidden"))) int64_t qcompile_scratch_blocks(void) {
  static atomic_int known;
  int count = atomic_load_explicit(&known, memory_order_relaxed);
  if (!count) {
    const long cpus = sysconf(_SC_NPROCESSORS_CONF);
    known = count = cpus < FEWEST_BLOCKS ? FEWEST_BLOCKS : cpus > MOST_THREADS ? MOST_THREADS : cpus;
  }
  return count;
}

typedef struct { _Alignas(64) atomic_int_fast64_t next; } Share;

typedef struct {
  int64_t number, arguments, pieces, threads;
  ThreadNumber* thread_number;
  Share* shares;
} Launch;

// A thread starts on its own share, which is still in its cache from the last kernel, and then
// helps the others. So the launch also finishes when the pool grants fewer threads than were asked for.
static void work(void* data) {
  Launch* launch = data;
  const int64_t own = launch->thread_number();
  if (own >= qcompile_scratch_blocks()) return;
  for (int64_t turn = 0; turn < launch->threads; turn++) {
    const int64_t share = (own + turn) % launch->threads;
    const int64_t end = (share + 1) * launch->pieces / launch->threads;
    atomic_int_fast64_t* next = &launch->shares[share].next;
    int64_t left;
    while ((left = end - atomic_load_explicit(next, memory_order_relaxed)) > 0) {
      // Half of what is left: each claim waits for the stores before it, so make few.
      const int64_t claimed = (left + 1) / 2;
      const int64_t first = atomic_fetch_add_explicit(next, claimed, memory_order_relaxed);
      for (int64_t piece = first; piece < first + claimed && piece < end; piece++)
        qcompile_kernel(launch->number, launch->arguments, piece, launch->pieces, own);
    }
  }
}

static void run(const int64_t* call, int64_t number, int64_t arguments, int64_t pieces) {
  int64_t threads = call[PARALLEL] ? call[THREADS] : 1;
  if (threads > pieces) threads = pieces;
  if (threads > qcompile_scratch_blocks()) threads = qcompile_scratch_blocks();
  if (threads <= 1) {
    for (int64_t piece = 0; piece < pieces; piece++) qcompile_kernel(number, arguments, piece, pieces, 0);
    return;
  }
  Share shares[threads];
  Launch launch;
  launch.shares = shares;
  launch.number = number;
  launch.arguments = arguments;
  launch.pieces = pieces;
  launch.threads = threads;
  launch.thread_number = (ThreadNumber*)call[THREAD_NUMBER];
  for (int64_t share = 0; share < threads; share++)
    atomic_init(&launch.shares[share].next, share * pieces / threads);
  // Always the whole pool: GNU OpenMP ends and restarts threads when a team changes size.
  ((Parallel*)call[PARALLEL])(work, &launch, (unsigned)call[THREADS], 0);
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

__attribute__((visibility("hidden"))) int32_t qcompile_launch(
    const int64_t* call, int64_t number, const int64_t* arguments, int64_t pieces, int64_t timer) {
  int64_t* timers = (int64_t*)call[TIMERS];
  if (timers) timers[timer] -= nanoseconds();
  run(call, number, (int64_t)arguments, pieces);
  if (timers) timers[timer] += nanoseconds();
  return 0;
}
