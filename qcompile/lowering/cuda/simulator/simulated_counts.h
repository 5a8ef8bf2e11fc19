// What each launch would cost a GPU's memories. Nothing is counted unless a test asks for it.
//
// A request is one load or store of a warp: the nth time since the warp last met that its lanes
// reach one place in the code.
namespace simulator {

enum Access { LOAD, STORE, SHARED };
enum { SECTOR = 32, BANKS = 32, MOST_LAUNCHES = 4096 };

struct Traffic { int64_t requests, sectors, bytes; };
struct Counts {
  int64_t blocks, shared_bytes;
  Traffic global[2];  // by Access
  int64_t shared_requests, bank_conflicts, matrix_products;
};
struct Touch { uintptr_t place; int64_t address; int turn; short size; char access, lane; };

static bool is_counting;
static Counts launches[MOST_LAUNCHES + 1], *counts = launches;  // the last takes any overflow
static int64_t launch_count;
static struct { Touch* at; size_t count, room; } touches[BLOCK_THREADS / WARP];

static void touch(void* place, Access access, int64_t address, int size) {
  auto& list = touches[threadIdx.x / WARP];
  if (list.count == list.room) list.at = (Touch*)realloc(list.at, (list.room = 2 * list.room + 64) * sizeof(Touch));
  if (!list.at) abort();
  list.at[list.count] = {(uintptr_t)place, address, (int)list.count,
                         (short)size, (char)access, (char)(threadIdx.x % WARP)};
  list.count++;
}

template <class T> static int order(T a, T b) { return (a > b) - (a < b); }
#define SORT_TOUCHES(first, count, rule)                              \
  qsort(first, count, sizeof(Touch), [](const void* p, const void* q) { \
    const Touch &a = *(const Touch*)p, &b = *(const Touch*)q;         \
    return rule;                                                      \
  })

// The lanes are in the order of their addresses. Those with one address share its bytes.
static void count_sectors(const Touch* lanes, int count) {
  Traffic& traffic = counts->global[lanes->access];
  traffic.requests++;
  for (int at = 0; at < count; at++) {
    traffic.sectors += !at || lanes[at].address / SECTOR != lanes[at - 1].address / SECTOR;
    traffic.bytes += !at || lanes[at].address != lanes[at - 1].address ? lanes[at].size : 0;
  }
}

// Shared memory serves 128 bytes at a time: 32 lanes of 4 bytes, 16 of 8, or 8 of 16.
static void count_conflicts(const Touch* lanes, int count) {
  const int together = lanes->size > 4 ? 4 * BANKS / lanes->size : WARP;
  counts->shared_requests++;
  for (int phase = 0; phase < WARP / together; phase++) {
    int words[BANKS] = {}, most = 1;
    int64_t last = -1;
    for (const Touch* lane = lanes; lane < lanes + count; lane++)
      if (lane->lane / together == phase && lane->address / 4 != last) {
        last = lane->address / 4;
        most += ++words[last % BANKS] > most;
      }
    counts->bank_conflicts += most - 1;
  }
}

static void count_requests(int warp) {
  Touch* const all = touches[warp].at;
  const size_t count = touches[warp].count;
  if (!count) return;
  SORT_TOUCHES(all, count, order(a.place, b.place) ?: order(a.lane, b.lane) ?: order(a.turn, b.turn));
  for (size_t at = 0; at < count; at++)
    all[at].turn = at && all[at].place == all[at - 1].place && all[at].lane == all[at - 1].lane ? all[at - 1].turn + 1 : 0;
  SORT_TOUCHES(all, count, order(a.place, b.place) ?: order(a.turn, b.turn) ?: order(a.address, b.address));
  for (size_t first = 0, stop = 0; first < count; first = stop) {
    while (stop < count && all[stop].place == all[first].place && all[stop].turn == all[first].turn) stop++;
    (all[first].access == SHARED ? count_conflicts : count_sectors)(all + first, stop - first);
  }
  touches[warp].count = 0;
}

static void count_launch(int64_t blocks, int shared_bytes) {
  counts = launches + (is_counting && launch_count < MOST_LAUNCHES ? launch_count++ : MOST_LAUNCHES);
  *counts = {blocks, shared_bytes};
}

static void __attribute__((destructor)) free_touches() {
  for (auto& list : touches) free(list.at);
}

}  // namespace simulator

extern "C" void qcompile_start_counting() { simulator::is_counting = true, simulator::launch_count = 0; }

// Gives the number of launches since the start, and points at their counts.
extern "C" int64_t qcompile_stop_counting(const simulator::Counts** launches) {
  simulator::is_counting = false, *launches = simulator::launches;
  return simulator::launch_count;
}
