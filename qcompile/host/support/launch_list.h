// Launches kernels in the order of a list, on a CPU or a GPU. `launch_list.py` writes the list.
// Include it after `qcompile_launch`.
#include <stdint.h>
#include <string.h>

// The list is text to TVM, so an item has seven bits in each of its four bytes.
static inline int64_t next_item(const char** list) {
  uint32_t bytes;
  memcpy(&bytes, *list, sizeof bytes);
  *list += sizeof bytes;
  bytes = (bytes & 0x007F007F) | (bytes >> 1 & 0x3F803F80);
  return (bytes & 0x3FFF) | bytes >> 16 << 14;
}

// The low three bits choose a table to read, or with 0 the number itself.
static inline int64_t next_term(const char** list, const int64_t* const* tables) {
  const int64_t item = next_item(list);
  return item & 7 ? tables[item & 7][item >> 3] : item >> 3;
}

// Returns 1 if a kernel reported a bad index.
__attribute__((visibility("hidden"))) int32_t qcompile_launch_list(
    int64_t* call, const char* list, const int64_t* computed, int64_t* arguments) {
  const int64_t* tables[] = {0, call, (int64_t*)call[SIZES], (int64_t*)call[WEIGHT_TABLE], computed};
  for (int64_t left = next_item(&list); left; left--) {
    const int64_t number = next_item(&list), timer = next_item(&list), may_fail = next_item(&list);
    const int64_t pieces = next_term(&list, tables), count = next_item(&list);
    for (int64_t at = 0; at < count; at++) {
      arguments[at] = next_term(&list, tables);
      arguments[at] += next_term(&list, tables);
    }
    qcompile_launch(call, number, arguments, pieces, timer);
    if (may_fail && call[STATUS] > 0) return 1;
  }
  return 0;
}
