// A thread pool for callers that have none, with the two entry points that OpenMP's would offer.
// It never waits for a thread to arrive: whoever is inside a job finishes it.
#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "relax.h"

// A thread spins for about a millisecond before it sleeps, which bridges the gap between calls.
enum { SPINS = 20000, OPEN = 1 << 30, MOST_THREADS = 256, STACK_BYTES = 8 << 20 };

static struct {
  _Alignas(64) atomic_uint jobs;
  atomic_int door;  // OPEN, plus the number of helpers inside
  atomic_uint threads;
  void (*body)(void*);
  void* data;
  _Alignas(64) atomic_int sleepers, taken;
  unsigned helpers;
} pool;

static _Thread_local int number;

static unsigned next_job(unsigned seen, int spins) {
  for (int spin = 0; pool.jobs == seen; spin++) {
    if (spin < spins) {
      relax();
      continue;
    }
    pool.sleepers++;
    syscall(SYS_futex, &pool.jobs, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    pool.sleepers--;
  }
  return pool.jobs;
}

static void* help(void* own) {
  number = (int)(intptr_t)own;
  for (unsigned seen = 0;;) {
    seen = next_job(seen, (unsigned)number < pool.threads ? SPINS : 0);
    if ((unsigned)number >= pool.threads) continue;
    int door = pool.door;
    while (door & OPEN && !atomic_compare_exchange_weak(&pool.door, &door, door + 1)) {}
    if (door & OPEN) {
      pool.body(pool.data);
      pool.door--;
    }
  }
  return NULL;
}

static void forget_helpers(void) { pool.helpers = pool.door = pool.sleepers = pool.taken = 0; }

__attribute__((constructor)) static void survive_forks(void) {
  pthread_atfork(NULL, NULL, forget_helpers);
}

static void hire(unsigned helpers) {
  sigset_t all, before;
  pthread_attr_t settings;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // signals are for the program's own threads
  pthread_attr_init(&settings);
  pthread_attr_setdetachstate(&settings, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&settings, STACK_BYTES);
  while (pool.helpers < helpers)  // one that cannot be started is not missed
    pthread_create(&thread, &settings, help, (void*)(intptr_t)++pool.helpers);
  pthread_attr_destroy(&settings);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int qcompile_thread_number(void) { return number; }

void qcompile_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) {
  (void)flags;
  if (atomic_exchange(&pool.taken, 1)) {  // the helpers are with another caller
    body(data);
    return;
  }
  if (threads > MOST_THREADS) threads = MOST_THREADS;
  atomic_store_explicit(&pool.threads, threads, memory_order_relaxed);
  if (pool.helpers + 1 < threads) hire(threads - 1);
  pool.body = body;
  pool.data = data;
  atomic_store_explicit(&pool.door, OPEN, memory_order_release);
  pool.jobs++;
  if (pool.sleepers) syscall(SYS_futex, &pool.jobs, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
  body(data);
  pool.door -= OPEN;
  for (int spin = 0; pool.door; spin += spin < SPINS) spin < SPINS ? relax() : (void)sched_yield();
  atomic_store_explicit(&pool.taken, 0, memory_order_release);
}
