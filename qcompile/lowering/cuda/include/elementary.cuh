// Logarithms and powers of float32, computed in pairs of floats and rounded once.
// Most GPUs run float64 dozens of times more slowly, and CUDA's own functions miss the last bit.
namespace qc {

struct Pair { float high, low; };

DEVICE Pair exact_sum(float a, float b) {
  const float high = a + b, part = high - a;
  return {high, (a - (high - part)) + (b - part)};
}

DEVICE Pair operator+(Pair a, Pair b) {
  const Pair sum = exact_sum(a.high, b.high);
  const float low = sum.low + (a.low + b.low), high = sum.high + low;
  return {high, low - (high - sum.high)};
}

DEVICE Pair operator*(Pair a, Pair b) {
  const float high = a.high * b.high;
  return {high, fmaf(a.high, b.low, fmaf(a.low, b.high, fmaf(a.high, b.high, -high)))};
}

#define PAIR(number) Pair{(float)(number), (float)((number) - (double)(float)(number))}

// Of a positive, finite number, to about 36 bits. It is m * 2^e with m near 1, and log m is an odd series.
DEVICE Pair wide_log(Pair x) {
  const bool is_tiny = x.high < 1e-30f;
  const int word = bits<int>(is_tiny ? x.high * 1073741824.f : x.high), exponent = word - 0x3F3504F3 >> 23;
  const float m = bits<float>(word - exponent * (1 << 23));
  const float low = exponent > 100 ? 0 : x.low * bits<float>(127 - exponent << 23);
  const Pair above = exact_sum(m - 1, low), below = exact_sum(m, 1) + Pair{low, 0};
  const float scale = inverse(below.high), first = above.high * scale;
  const Pair ratio = {first, (fmaf(-first, below.high, above.high) + fmaf(-first, below.low, above.low)) * scale};
  const Pair square = ratio * ratio;
  const float s = square.high + square.low;
  const float tail = s * fmaf(s, fmaf(s, fmaf(s, fmaf(s, fmaf(s, 2.f / 15, 2.f / 13), 2.f / 11), 2.f / 9), 2.f / 7), 2.f / 5);
  const Pair series = Pair{2, 0} + square * (PAIR(2. / 3) + Pair{tail, 0});
  return Pair{(float)(exponent - 30 * is_tiny), 0} * PAIR(M_LN2) + ratio * series;
}

// Gives r and sets `exponent` to e, where the exponential is (1 + r) * 2^e.
DEVICE Pair wide_exp(Pair x, int& exponent) {
  if (!(fabsf(x.high) < 120)) x = {copysignf(120, x.high), 0};
  const float whole = rintf(x.high * (float)M_LOG2E);
  const Pair rest = x + Pair{-whole, 0} * PAIR(M_LN2);
  const float r = rest.high;
  const float tail = r * fmaf(r, fmaf(r, fmaf(r, fmaf(r, fmaf(r, 1.f / 362880, 1.f / 40320), 1.f / 5040), 1.f / 720), 1.f / 120), 1.f / 24);
  return exponent = (int)whole, rest + rest * rest * (Pair{0.5f, 0} + rest * (PAIR(1. / 6) + Pair{tail, 0}));
}

// In two steps, so that neither factor leaves the normal range.
DEVICE float times_two_to(float x, int exponent) {
  return x * bits<float>(127 + (exponent >> 1) << 23) * bits<float>(127 + exponent - (exponent >> 1) << 23);
}

// The logarithm of `x`, where that may be zero, negative, infinite or NaN.
DEVICE float at_the_ends(float x, Pair logarithm) {
  return x > 0 && x < CUDART_INF_F ? logarithm.high + logarithm.low : x == 0 ? -CUDART_INF_F : x < 0 ? CUDART_NAN_F : x;
}

DEVICE float log(float x) { return at_the_ends(x, wide_log({x, 0})); }
DEVICE float log2(float x) { return at_the_ends(x, wide_log({x, 0}) * PAIR(M_LOG2E)); }
DEVICE float log10(float x) { return at_the_ends(x, wide_log({x, 0}) * PAIR(M_LOG10E)); }
DEVICE float log1p(float x) { return fabsf(x) < 1e-8f ? x : at_the_ends(x + 1, wide_log(exact_sum(x, 1))); }

DEVICE float expm1(float x) {
  int exponent;
  const Pair rest = wide_exp({fmaxf(x, -30), 0}, exponent);
  const Pair scaled = rest + exact_sum(1, -times_two_to(1, -exponent));
  return fabsf(x) >= 1e-8f ? times_two_to(scaled.high, exponent) : x;
}

DEVICE float pow(float x, float y) {
  const float size = fabsf(x);
  const Pair logarithm = wide_log({size, 0});
  const float rough = at_the_ends(size, logarithm) * y;
  int exponent;
  const Pair rest = wide_exp(fabsf(rough) < 120 ? logarithm * Pair{y, 0} : Pair{rough, 0}, exponent);
  const float result = size == 1 ? 1 : rough != rough ? rough : times_two_to((Pair{1, 0} + rest).high, exponent);
  const bool is_whole = truncf(y) == y, is_odd = is_whole && truncf(y * 0.5f) != y * 0.5f;
  if (y == 0) return 1;
  return x < 0 && size < CUDART_INF_F && !is_whole ? CUDART_NAN_F : is_odd ? copysignf(result, x) : result;
}

#undef PAIR

}  // namespace qc
