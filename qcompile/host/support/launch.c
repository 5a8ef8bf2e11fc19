// Runs the pieces of a kernel on the caller's thread pool. The call frame names that pool's entry
// points, so a model shares PyTorch's OpenMP threads and links against no threading library itself.
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "crowding.h"
#include "relax.h"

typedef void Parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
typedef int ThreadNumber(void);

extern int32_t qcompile_kernel(
    int64_t number, int64_t arguments, int64_t first, int64_t stop, int64_t pieces, int64_t thread);

extern int32_t qcompile_stage(const int64_t* call, int64_t stage);

extern void qcompile_release_matrices(void);

enum { FEWEST_BLOCKS = 8, MOST_THREADS = 256, FEWEST_FOR_A_TEAM = 3, SPINS = 1000 };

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

// One thread's part of a launch. Moving a line between cores takes as long as a small piece, so
// this one line tells the thread what to do, and tells the leader that it is done.
typedef struct {
  _Alignas(64) atomic_int_fast64_t unclaimed;
  atomic_int_fast64_t unfinished, arguments;
  int64_t end, number, pieces;  // only for a thread that holds a claim, since the launch lasts until then
} Share;

// The threads of one call. A call with many launches gathers them once. The leader waits for
// pieces and never for a thread, so a busy machine costs no more than its share.
typedef struct {
  const int64_t* call;
  Share* shares;
  int64_t stage, threads, is_gathered;
  _Alignas(64) int64_t launches;
  atomic_int_fast64_t running_time, arrivals;
  int32_t result;
} Team;

enum { OVER = -1 };  // in place of a count of pieces
static _Thread_local Team* led;

static int64_t unclaimed(const Share* share) { return atomic_load_explicit(&share->unclaimed, memory_order_relaxed); }

static void work_on(Share* share, int64_t own) {
  int_fast64_t left, done = 0;
  while ((left = unclaimed(share)) > 0) {
    const char* arguments = (const char*)atomic_load_explicit(&share->arguments, memory_order_relaxed);
    __builtin_prefetch(arguments), __builtin_prefetch(arguments + 64);
    // Half of what is left: each claim waits for the stores before it, so make few.
    if (!atomic_compare_exchange_weak(&share->unclaimed, &left, left / 2)) continue;
    qcompile_kernel(share->number, share->arguments, share->end - left, share->end - left / 2, share->pieces, own);
    done += left - left / 2;
  }
  if (done) share->unfinished -= done;
}

// A thread starts on its own share, which is still in its cache from the last kernel, and then
// helps the others. So the launch also finishes when the pool grants fewer threads than were asked for.
static void work(const Team* team, int64_t own) {
  work_on(&team->shares[own], own);
  for (int64_t turn = 1; turn < team->threads && !unclaimed(&team->shares[own]); turn++)
    work_on(&team->shares[(own + turn) % team->threads], own);
  qcompile_release_matrices();
}

static int64_t nanoseconds(void) { return time_on(CLOCK_MONOTONIC); }

static int64_t own_number(const Team* team) { return ((ThreadNumber*)team->call[THREAD_NUMBER])(); }

// Always the whole pool: GNU OpenMP ends and restarts threads when a team changes size.
static void on_every_thread(void (*body)(void*), Team* team) {
  ((Parallel*)team->call[PARALLEL])(body, team, (unsigned)team->call[THREADS], 0);
}

static void work_once(void* data) {
  const Team* team = data;
  const int64_t own = own_number(team);
  if (own < team->threads) work(team, own);
}

static void wait_a_little(int* spins) {
  if (++*spins < SPINS) {
    relax();
    return;
  }
  *spins = SPINS - SPINS / 16;
  sched_yield();
}

static void help(const Team* team) {
  const int64_t own = own_number(team);
  if (own >= team->threads) return;
  for (int64_t left;; work(team, own)) {
    for (int spins = 0; !(left = unclaimed(&team->shares[own]));) wait_a_little(&spins);
    if (left == OVER) return;
  }
}

static void lead_or_help(void* data) {
  Team* team = data;
  const int64_t start = time_on(CLOCK_THREAD_CPUTIME_ID);
  if (led == team) {
    team->result = qcompile_stage(team->call, team->stage);
    for (int64_t at = 1; at < team->threads; at++)
      atomic_store_explicit(&team->shares[at].unclaimed, OVER, memory_order_relaxed);
  } else {
    help(team);
  }
  team->running_time += time_on(CLOCK_THREAD_CPUTIME_ID) - start;
  team->arrivals++;
}

static void gather(Team* team) {
  const int64_t start = nanoseconds(), wanted = team->threads;
  team->threads = threads_with_cores(wanted, start);
  if (team->threads > 1) on_every_thread(lead_or_help, team);
  else team->result = qcompile_stage(team->call, team->stage);
  if (team->threads == wanted) note_call(wanted, start, nanoseconds(), team->running_time / team->arrivals);
  else team->launches = FEWEST_FOR_A_TEAM;
}

static void run(const int64_t* call, int64_t number, int64_t arguments, int64_t pieces) {
  int64_t threads = led ? led->threads : 1;
  if (threads > pieces) threads = pieces;
  if (threads <= 1) {
    if (pieces > 0) qcompile_kernel(number, arguments, 0, pieces, pieces, 0);
    return qcompile_release_matrices();
  }
  Team* team = led;
  team->launches++;
  pieces += (threads - pieces % threads) % threads;  // equal shares meet at the same places in every kernel
  for (int64_t at = threads - 1; at >= 0; at--) {
    Share* share = &team->shares[at];
    const int64_t end = (at + 1) * pieces / threads, count = end - at * pieces / threads;
    share->end = end, share->number = number, share->pieces = pieces;
    atomic_store_explicit(&share->arguments, arguments, memory_order_relaxed);
    atomic_store_explicit(&share->unfinished, count, memory_order_relaxed);
    atomic_store_explicit(&share->unclaimed, count, memory_order_release);
  }
  if (!team->is_gathered) return on_every_thread(work_once, team);
  work(team, 0);
  for (int64_t at = 0; at < threads; at++)
    for (int spins = 0; team->shares[at].unfinished;) wait_a_little(&spins);
}

// Whether to gather the threads is judged from the call before. Results do not depend on it.
int32_t qcompile_run(const int64_t* call, int64_t stage) {
  static atomic_uint_fast64_t busy_stages;
  if (!call[PARALLEL] || call[THREADS] <= 1) return qcompile_stage(call, stage);
  const uint64_t bit = (uint64_t)1 << stage % 64;
  const int64_t threads = call[THREADS] < qcompile_scratch_blocks() ? call[THREADS] : qcompile_scratch_blocks();
  Share shares[threads];
  memset(shares, 0, sizeof shares);
  Team team = {.call = call, .shares = shares, .stage = stage, .threads = threads, .is_gathered = (busy_stages & bit) != 0};
  led = &team;
  if (team.is_gathered) gather(&team);
  else team.result = qcompile_stage(call, stage);
  led = NULL;
  if (team.is_gathered != (team.launches >= FEWEST_FOR_A_TEAM)) busy_stages ^= bit;
  return team.result;
}

static void qcompile_launch(
    const int64_t* call, int64_t number, const int64_t* arguments, int64_t pieces, int64_t timer) {
  int64_t* timers = (int64_t*)call[TIMERS];
  if (timers) timers[timer] -= nanoseconds();
  run(call, number, (int64_t)arguments, pieces);
  if (timers) timers[timer] += nanoseconds();
}

#include "launch_list.h"
