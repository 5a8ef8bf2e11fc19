// What instructions.cuh does on a GPU, as the PTX manual describes it.
#include <math.h>

namespace simulator {

enum { MOST_COPIES = 256 };

// A thread's asynchronous copies, oldest first. Each belongs to the group of the next commit.
struct Copy { int offset, size, group; unsigned char bytes[16]; };
static struct { Copy at[MOST_COPIES]; int count, groups; } copies[BLOCK_THREADS];

#ifdef __aarch64__
typedef __fp16 Half;
#else
typedef _Float16 Half;
#endif

template <class To, class From> inline To as(From value) {
  To result;
  return memcpy(&result, &value, sizeof result), result;
}

struct Float16 {
  static float value(unsigned short bits) { return as<Half>(bits); }
  static unsigned short nearest(double value) { return as<unsigned short>((Half)value); }
};

struct BFloat16 {
  static float value(unsigned short bits) { return as<float>((uint32_t)bits << 16); }
  static unsigned short nearest(float value) {
    const uint32_t bits = as<uint32_t>(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

template <class Byte> static int dot(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (Byte)(a >> shift) * (int8_t)(b >> shift);
  return sum;
}

// In every mma, lane 4g + m holds words m and m + 4 of rows g and g + 8 of the first operand, those
// words of column g of the second, and the sums of those rows for columns 2m and 2m + 1.
struct Fragments { void* sums; int a[4], b[2]; };

// `term` gives one of the PER_WORD numbers in a word of the first operand or of the second, and
// `add` adds the products of a row and a column to a sum.
template <class Sum, class Factor, int PER_WORD, class Term, class Add>
static void multiply(Fragments** lanes, Term term, Add add) {
  Factor rows[16][8 * PER_WORD], columns[8][8 * PER_WORD];
  counts->matrix_products++;
  for (int line = 0; line < 16; line++)
    for (int at = 0; at < 8 * PER_WORD; at++) {
      const int word = at / PER_WORD, shift = at % PER_WORD * 32 / PER_WORD;
      const Fragments& lane = *lanes[line % 8 * 4 + word % 4];
      rows[line][at] = term(lane.a[line / 8 + word / 4 * 2] >> shift, true);
      if (line < 8) columns[line][at] = term(lane.b[word / 4] >> shift, false);
    }
  for (int lane = 0; lane < WARP; lane++)
    for (int at = 0; at < 4; at++) {
      Sum& sum = ((Sum*)lanes[lane]->sums)[at];
      sum = add(sum, rows[lane / 4 + at / 2 * 8], columns[lane % 4 * 2 + at % 2]);
    }
}

template <class Byte> static void multiply_bytes(Fragments** lanes) {
  const auto term = [](int bits, bool is_first) -> int { return is_first ? (Byte)bits : (int8_t)bits; };
  multiply<int, int, 4>(lanes, term, [](int sum, const int* row, const int* column) {
    for (int k = 0; k < 32; k++) sum += row[k] * column[k];
    return sum;
  });
}

struct Factor { double value; int exponent; };

static Factor factor(float value) { return {value, value ? (int)(as<uint32_t>(value) >> 23 & 255) - 127 : -400}; }

// The manual leaves the rounding of these sums open. This is what has been measured of an A100,
// which keeps the fewest bits: eight products and the sum are aligned to the largest exponent and
// cut off 24 bits below it, and their total is rounded toward zero.
static float add_eight(float sum, const Factor* row, const Factor* column) {
  int top = factor(sum).exponent;
  for (int k = 0; k < 8; k++)
    if (row[k].exponent + column[k].exponent > top) top = row[k].exponent + column[k].exponent;
  const double scale = as<double>(int64_t(1023 + 24 - top) << 52);
  double exact = sum;
  for (int k = 0; k < 8; k++) exact += row[k].value * column[k].value;
  if (!isfinite(exact)) return exact;
  int64_t units = sum * scale;
  for (int k = 0; k < 8; k++) units += (int64_t)(row[k].value * column[k].value * scale);
  const double total = units / scale;
  const float nearest = total;
  return fabs(nearest) > fabs(total) && !isinf(nearest) ? as<float>(as<uint32_t>(nearest) - 1) : nearest;
}

template <class Number> static void multiply_floats(Fragments** lanes) {
  const auto term = [](int bits, bool) { return factor(Number::value(bits)); };
  multiply<float, Factor, 2>(lanes, term, [](float sum, const Factor* row, const Factor* column) {
    return add_eight(add_eight(sum, row, column), row + 8, column + 8);
  });
}

// Lanes 8i to 8i + 7 point at the rows of matrix i. Lane 4g + m receives elements 2m and 2m + 1 of
// its row g or, transposed, of its column g.
struct Rows { int* words; const unsigned short* row; int count; bool is_transposed; };

static void deal_matrices(Rows** lanes) {
  const bool is_transposed = lanes[0]->is_transposed;
  for (int lane = 0; lane < WARP; lane++)
    for (int matrix = 0; matrix < lanes[0]->count; matrix++) {
      const auto element = [&](int at) -> uint32_t {
        const int g = lane / 4, m = lane % 4 * 2 + at;
        return lanes[8 * matrix + (is_transposed ? m : g)]->row[is_transposed ? g : m];
      };
      lanes[lane]->words[matrix] = element(0) | element(1) << 16;
    }
}

template <class Number> static int subtract_pairs(int a, int b) {
  const auto half = [&](int shift) -> uint32_t {
    return Number::nearest(Number::value(a >> shift) - Number::value(b >> shift));
  };
  return half(0) | half(16) << 16;
}

alignas(16) static unsigned char shared[SHARED_BYTES];

// Alignments are powers of two.
static void* checked_global(void* place, int64_t address, int size, int alignment, bool is_store) {
  if (is_counting) touch(place, is_store ? STORE : LOAD, address, size);
  if (address & alignment - 1) fault = cudaErrorMisalignedAddress;
  return (void*)(address & -alignment);
}

static unsigned char* checked_shared(void* place, int64_t offset, int size, int alignment) {
  if (is_counting) touch(place, SHARED, offset, size);
  if (offset & alignment - 1) fault = cudaErrorMisalignedAddress, offset = 0;
  if (offset < 0 || offset + size > counts->shared_bytes) fault = cudaErrorIllegalAddress, offset = 0;
  return shared + offset;
}

#define CALLER ((char*)__builtin_return_address(0))

__noinline__ void* global(int64_t address, int size, int alignment, bool is_store) {
  return checked_global(CALLER, address, size, alignment, is_store);
}

__noinline__ void* in_shared(int64_t offset, int size, int alignment) { return checked_shared(CALLER, offset, size, alignment); }

// On a GPU the bytes may land at any time up to their wait. Here the old ones are spoilt at once,
// and the new ones land as late as they may.
__noinline__ void copy_async(int size, int offset, int64_t address, bool is_read) {
  auto& own = copies[threadIdx.x];
  if (own.count == MOST_COPIES) return void(fault = cudaErrorLaunchFailure);
  unsigned char* target = checked_shared(CALLER, offset, size, size);
  Copy& copy = own.at[own.count++] = {(int)(target - shared), size, own.groups};
  // The read is a request of its own, so it takes the byte before as its place.
  if (is_read) memcpy(copy.bytes, checked_global(CALLER - 1, address, size, size, false), size);
  memset(target, 0xA5, size);
}

void wait_for_copies(int pending) {
  auto& own = copies[threadIdx.x];
  int landed = 0;
  for (; landed < own.count && own.at[landed].group < own.groups - pending; landed++)
    memcpy(shared + own.at[landed].offset, own.at[landed].bytes, own.at[landed].size);
  memmove(own.at, own.at + landed, (own.count -= landed) * sizeof *own.at);
}

__noinline__ void load_matrices(int count, bool is_transposed, int* words, int offset) {
  const void* row = threadIdx.x % WARP < 8 * count ? checked_shared(CALLER, offset, 16, 16) : nullptr;
  Rows own = {words, (const unsigned short*)row, count, is_transposed};
  as_warp(own, deal_matrices);
}

}  // namespace simulator

namespace qc {

void commit_copies() { simulator::copies[threadIdx.x].groups++; }
float from_half(unsigned short bits) { return simulator::Float16::value(bits); }
unsigned short to_half(float value) { return simulator::Float16::nearest(value); }
float inverse(float x) { return 1 / x; }
float power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }

// Each digit of the selector, from the lowest, picks one of the eight bytes.
int pick_bytes(int a, int b, int selector) {
  const uint64_t both = (uint32_t)a | (uint64_t)b << 32;
  uint32_t result = 0;
  for (int at = 0; at < 4; at++) result |= (both >> 8 * (selector >> 4 * at & 7) & 255) << 8 * at;
  return result;
}

#define SIMULATED_MMA(name, Sum, multiply)                                      \
  void mma_##name(Sum* sums, int a0, int a1, int a2, int a3, int b0, int b1) {  \
    simulator::Fragments own = {sums, {a0, a1, a2, a3}, {b0, b1}};              \
    simulator::as_warp(own, simulator::multiply);                               \
  }
#define SIMULATED_BYTES(name)                          \
  SIMULATED_MMA(name, int, multiply_bytes<name##_t>)   \
  int dp4a_##name(int a, int b, int sum) { return simulator::dot<name##_t>(a, b, sum); }
#define SIMULATED_FLOATS(name, Number)                                                             \
  SIMULATED_MMA(name, float, multiply_floats<simulator::Number>)                                   \
  int subtract_##name(int a, int b) { return simulator::subtract_pairs<simulator::Number>(a, b); } \
  int pair_##name(float low, float high) {                                                         \
    return simulator::Number::nearest(low) | (uint32_t)simulator::Number::nearest(high) << 16;     \
  }
SIMULATED_BYTES(uint8)
SIMULATED_BYTES(int8)
SIMULATED_FLOATS(float16, Float16)
SIMULATED_FLOATS(bfloat16, BFloat16)

}  // namespace qc
