// What generated kernels call: memory by address, and the instructions that TVM has no name for.
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#include <cuda_runtime.h>
#include <math_constants.h>
#endif

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;

#define DEVICE __device__ __forceinline__

namespace qc {

template <class To, class From> DEVICE To bits(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

#ifdef __CUDACC__
extern __shared__ __align__(16) uchar shared[];

template <class T> DEVICE T* global(int64_t address) { return (T*)__cvta_global_to_generic(address); }

DEVICE float from_half(ushort half) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(half));
  return result;
}

DEVICE ushort to_half(float value) {
  ushort result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
}

// A warp adds 16 x 32 data by 32 x 8 weights to 16 x 8 sums.
#define MMA(name, data)                                                                          \
  DEVICE void name(int* sums, int a0, int a1, int a2, int a3, int b0, int b1) {                  \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." data ".s8.s32 "                                 \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                             \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                 \
  }
#define DP4A(name, data)                                                                         \
  DEVICE int name(int a, int b, int sum) {                                                       \
    asm("dp4a." data ".s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));                       \
    return sum;                                                                                  \
  }
MMA(mma_uint8, "u8")
MMA(mma_int8, "s8")
DP4A(dp4a_uint8, "u32")
DP4A(dp4a_int8, "s32")
#endif

DEVICE int64_t thread() { return threadIdx.x; }
DEVICE int64_t block() { return blockIdx.x; }
DEVICE int64_t blocks() { return gridDim.x; }
DEVICE void barrier() { __syncthreads(); }
template <class T> DEVICE T exchange(T value, int64_t mask) { return (T)__shfl_xor_sync(~0u, value, (int)mask); }

template <class T> DEVICE T load(int64_t address) { return *global<T>(address); }
template <class T> DEVICE void store(int64_t address, T value) { *global<T>(address) = value; }
template <class T> DEVICE T load_shared(int64_t offset) { return *(T*)(shared + (int)offset); }
template <class T> DEVICE void store_shared(int64_t offset, T value) { *(T*)(shared + (int)offset) = value; }

template <int N> struct alignas(4 * N) Words { int at[N]; };

// Callers' tensors may lie anywhere. Inlined, the slow way would be merged with the fast one.
template <int N> __device__ __noinline__ Words<N> load_unaligned(int64_t address) {
  Words<N> whole = {};
  for (int at = 0; at < 4 * N; at++) whole.at[at / 4] |= (uint)load<uchar>(address + at) << at % 4 * 8;
  return whole;
}

template <int N> __device__ __noinline__ void store_unaligned(int64_t address, Words<N> whole) {
  for (int at = 0; at < 4 * N; at++) store<uchar>(address + at, whole.at[at / 4] >> at % 4 * 8);
}

// One access of up to 16 bytes.
template <int N> DEVICE void load_words(int* words, int64_t address) {
  const Words<N> whole = address & 4 * N - 1 ? load_unaligned<N>(address) : load<Words<N>>(address);
  for (int at = 0; at < N; at++) words[at] = whole.at[at];
}

template <int N> DEVICE Words<N> gathered(const int* words) {
  Words<N> whole;
  for (int at = 0; at < N; at++) whole.at[at] = words[at];
  return whole;
}

template <int N> DEVICE void store_words(const int* words, int64_t address) {
  if (address & 4 * N - 1) store_unaligned(address, gathered<N>(words));
  else store(address, gathered<N>(words));
}

template <int N> DEVICE void share_words(const int* words, int64_t offset) { store_shared(offset, gathered<N>(words)); }

template <class T> DEVICE T uadd_sat(T a, T b) { return T(a + b) < a ? T(-1) : T(a + b); }
template <class T> DEVICE T usub_sat(T a, T b) { return a < b ? T(0) : T(a - b); }

}  // namespace qc

// A row of the table of kernels.
#ifdef __CUDACC__
#define ENTRY(kernel, ...) (const void*)kernel
struct Kernel { const void* function; int arguments, shared_bytes; };
#else
#define ENTRY(kernel, ...) [](const int64_t* values) { kernel(__VA_ARGS__); }
struct Kernel { void (*function)(const int64_t*); int arguments, shared_bytes; };
#endif
