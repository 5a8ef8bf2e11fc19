// What kernels that move data call: wide reads from any address, and atomics on integers.
namespace qc {

// Reads the aligned units of UNIT words that hold COUNT words from an address on. A unit that has
// none of those bytes may lie outside the tensor, so it is not read. Each test guards one load, which
// then needs no branch.
template <int COUNT, int UNIT> DEVICE void load_around(int* words, int64_t aligned, int skipped, bool is_wanted = true) {
  for (int at = 0; at < UNIT; at++) words[COUNT + at] = 0;
  if (is_wanted)
    for (int at = 0; at < COUNT; at += UNIT) load_aligned_words<UNIT>(words + at, aligned + 4 * at);
  if (is_wanted & (skipped != 0)) load_aligned_words<UNIT>(words + COUNT, aligned + 4 * COUNT);
}

// The word that starts some bits into two words.
DEVICE int word_within(int low, int high, int bits) {
#ifdef __CUDACC__
  return __funnelshift_r(low, high, bits);
#else
  return ((uint64_t)(uint)high << 32 | (uint)low) >> (bits & 31);
#endif
}

// But for `claim`, their results do not depend on the order in which threads arrive.
#ifdef __CUDACC__
DEVICE int* counter(int64_t address, int) { return global<int>(address); }
DEVICE long long* counter(int64_t address, int64_t) { return global<long long>(address); }
template <class T> DEVICE void atomic_max(int64_t address, T value) { atomicMax(counter(address, value), value); }
template <class T> DEVICE void atomic_min(int64_t address, T value) { atomicMin(counter(address, value), value); }
template <class T> DEVICE void atomic_add(int64_t address, T value) {
  if (sizeof(T) == 4) atomicAdd(global<uint>(address), (uint)value);
  else atomicAdd(global<unsigned long long>(address), (unsigned long long)value);
}
DEVICE bool claim(int64_t address, int value) { return !atomicCAS(global<int>(address), 0, value); }
#else
DEVICE bool claim(int64_t address, int value) { return !load<int>(address) && (store(address, value), true); }
template <class T> DEVICE void atomic_add(int64_t address, T value) { *global<T>(address, true) += value; }
template <class T> DEVICE void atomic_max(int64_t address, T value) { T* at = global<T>(address, true); *at = *at < value ? value : *at; }
template <class T> DEVICE void atomic_min(int64_t address, T value) { T* at = global<T>(address, true); *at = *at > value ? value : *at; }
#endif

// Only the first thread to arrive reports, so that the three words tell of one error.
DEVICE void report_bad_index(int64_t flag, int64_t check, int64_t index, int64_t size) {
  if (claim(flag, check)) store(flag + 8, index), store(flag + 16, size);
}

}  // namespace qc
