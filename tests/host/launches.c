// Launches of every size on the pool. Each piece must run once, after all those of the launch before.
#define _GNU_SOURCE
#include <stdlib.h>
enum { PARALLEL, THREAD_NUMBER, THREADS, TIMERS, STATUS, SIZES, WEIGHT_TABLE, SLOTS };
#include "launch.c"

enum { MOST_PIECES = 70, CALLS = 300 };
extern Parallel qcompile_parallel;
extern ThreadNumber qcompile_thread_number;
static int64_t runs[2][MOST_PIECES];  // not atomic: a launch must order them
static atomic_int busy[MOST_THREADS], helped;

static void require(int holds) {
  if (!holds) abort();
}

void qcompile_release_matrices(void) {}

// Its steps are shared out as a generated kernel's are. Each reads what another thread wrote before.
int32_t qcompile_kernel(int64_t number, int64_t arguments, int64_t first, int64_t stop, int64_t pieces, int64_t thread) {
  require(number == *(const int64_t*)arguments && thread < qcompile_scratch_blocks() && !busy[thread]++);
  for (int64_t step = first * MOST_PIECES / pieces; step < stop * MOST_PIECES / pieces; step++) {
    require(runs[~number & 1][MOST_PIECES - 1 - step] == number - 1 && runs[number & 1][step] != number);
    runs[number & 1][step] = number;
  }
  if (number % 16 == 0) sched_yield();
  helped |= thread > 0;
  return busy[thread]--;
}

int32_t qcompile_stage(const int64_t* call, int64_t launches) {
  static int64_t number;
  while (launches--) {
    number++;
    qcompile_launch(call, number, &number, 1 + rand() % MOST_PIECES, 0);
  }
  return 0;
}

int main(int count, char** words) {
  const int64_t call[SLOTS] = {(int64_t)qcompile_parallel, (int64_t)qcompile_thread_number, atoi(words[count - 1])};
  // A call of few launches wakes the threads for each, and one of many keeps them.
  for (int at = 0; at < CALLS || !helped; at++) qcompile_run(call, at % 2 ? 2 : 40);
  return 0;
}
