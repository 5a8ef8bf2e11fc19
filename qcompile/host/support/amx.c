// Sets up Intel's matrix registers. Instructions are given as bytes, for assemblers older than they are.
#ifdef __x86_64__
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { REQUEST_PERMISSION = 0x1023, MATRIX_STATE = 18 };

// Linux ends a process that uses the registers without having asked.
__attribute__((visibility("hidden"))) int32_t qcompile_lacks_matrices(void) {
  static atomic_int is_granted;
  if (!is_granted) is_granted = !syscall(SYS_arch_prctl, REQUEST_PERMISSION, MATRIX_STATE);
  return !is_granted;
}

typedef struct { uint64_t words[8]; } Shapes;

static _Thread_local uint64_t known_shape;
static _Thread_local Shapes found;  // before this launch; all zero if the registers were not in use

static void load_shapes(const Shapes* shapes) {
  __asm__ volatile(".byte 0xc4, 0xe2, 0x78, 0x49, 0x00" : : "m"(*shapes), "a"(shapes));  // ldtilecfg
}

// Registers 0 to 3 hold sums, 4 and 5 data, and 6 and 7 weights. Shaping them also clears them.
__attribute__((visibility("hidden"))) int32_t qcompile_shape_matrices(uint64_t rows, uint64_t row_bytes) {
  if (known_shape == (rows << 8 | row_bytes)) return 0;
  if (!known_shape) __asm__ volatile(".byte 0xc4, 0xe2, 0x79, 0x49, 0x00" : "=m"(found) : "a"(&found));  // sttilecfg
  known_shape = rows << 8 | row_bytes;
  const uint64_t palette = 1, heights = rows * 0x010101010101 | row_bytes / 4 * 0x0101000000000000;
  load_shapes(&(Shapes){{palette, 0, 0x0040004000400040, 0x0040004000000000 | row_bytes * 0x10001, 0, 0, heights}});
  return 0;
}
#endif

// After each launch, the thread gets back the shapes that it had. Other libraries crash otherwise:
// ONNX Runtime takes any shapes that it finds for its own, and llama.cpp sets its own only once.
__attribute__((visibility("hidden"))) void qcompile_release_matrices(void) {
#ifdef __x86_64__
  if (!known_shape) return;
  if (found.words[0]) load_shapes(&found);
  else __asm__ volatile(".byte 0xc4, 0xe2, 0x78, 0x49, 0xc0");  // tilerelease
  known_shape = 0;
#endif
}
