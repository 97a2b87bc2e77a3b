// The functions of `ptx.cuh`, for the simulator. This is compiled with every kernel, so it includes no library.

typedef unsigned short ushort, uint16_t;
typedef unsigned char uchar, uint8_t;
typedef unsigned int uint;
typedef int int32_t;
typedef long int64_t;
typedef unsigned long uint64_t;

struct CUtensorMap {  // innermost dimension first
  int64_t start, rank, swizzle_bytes, loadable, shape[5], stride_bytes[5], box[5];
};

namespace ptx {

int shared_start(), thread(), warp(), block(), blocks();
float from_bf16(ushort), from_f16(ushort), from_e4m3(uchar);
uchar to_e4m3(float);
ushort to_bf16(float), to_f16(float);
void sync_warp(), barrier(int name, int threads, int line = __builtin_LINE());
bool elected();
void wait_for_earlier_launch();
void put_matrices(int row, const uint* words), fence_async();
void init_barrier(int at, int count), arrive(int at), arrive_once(int at, bool wanted), arrive_expecting(int at, int bytes);
void wait(int at, int phase, int line = __builtin_LINE());
void wait_copies(), arrive_after_copies(int at), hold_for_copies(int at);
void wgmma_fence(), wgmma_commit();
int warp_add(int), warp_min(int), warp_max(int);

namespace model {
enum Operands { bf16, f16, e4m3 };
void copy(int into, int64_t from, int bytes, bool wanted);
void load(void* into, int64_t from, int bytes, bool wanted), store(const void* from, int64_t into, int bytes, bool wanted);
void put(int at, const void* value, int bytes), get(int at, void* value, int bytes);
void swap(void* value, int bytes, int mask), set_registers(int count, bool more, int line);
void tma_load(int into, const CUtensorMap* map, int full, const int* corner, int rank);
void tma_store(int from, const CUtensorMap* map, const int* corner, int rank), wait_stores(int left);
void wgmma(float* sums, uint64_t a, uint64_t b, bool add, Operands type, int columns, bool transpose_a, bool transpose_b);
void wgmma_wait(int left);
}  // namespace model

template <class To, class From> To bits_as(From value) { return __builtin_bit_cast(To, value); }
inline float nan() { return __builtin_nanf(""); }
inline uint to_bf16x2(float low, float high) { return to_bf16(low) | uint(to_bf16(high)) << 16; }
inline float as_bf16(float x) { return from_bf16(to_bf16(x)); }
inline uint to_f16x2(float low, float high) { return to_f16(low) | uint(to_f16(high)) << 16; }
inline ushort to_e4m3x2(float low, float high) { return to_e4m3(low) | to_e4m3(high) << 8; }
inline float min(float a, float b) { return a < b || a != a ? a : b; }
inline float max(float a, float b) { return a > b || a != a ? a : b; }
inline float div(float a, float b) { return a / b; }
inline float quotient(float a, float b) { return a / b; }
inline float exp(float x) { return __builtin_exp2f(x * 1.4426950408889634f); }
inline float sigmoid(float x) { x = 1 / (1 + exp(-x)); return x < __FLT_MIN__ ? 0 : x; }
inline float abs(float x) { return __builtin_fabsf(x); }
inline float log(float x) { return __builtin_logf(x); }
inline float log1p(float x) { return __builtin_log1pf(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
inline float erf(float x) { return __builtin_erff(x); }

template <class T> T swap(T value, int mask) { model::swap(&value, sizeof value, mask); return value; }
template <int N> void increase_registers(int line = __builtin_LINE()) { model::set_registers(N, true, line); }
template <int N> void decrease_registers() { model::set_registers(N, false, 0); }
template <int Bytes> void load(void* into, int64_t from, bool wanted) { model::load(into, from, Bytes, wanted); }
template <int Bytes> void store(const void* from, int64_t into, bool wanted) { model::store(from, into, Bytes, wanted); }
template <class T> void put(int at, T value) { model::put(at, &value, sizeof value); }
template <class T> T get(int at, T value) { model::get(at, &value, sizeof value); return value; }

inline int64_t offset(int64_t start, int bytes) { return start + bytes; }
inline void copy(int into, int64_t from, bool wanted) { model::copy(into, from, 16, wanted); }
inline void copy_word(int into, int64_t from, bool wanted) { model::copy(into, from, 4, wanted); }
template <class... C> void tma_load(int into, uint64_t map, int full, C... corner) {
  const int c[] = {corner...};
  model::tma_load(into, (const CUtensorMap*)map, full, c, sizeof...(C));
}
template <class... C> void tma_store(int from, uint64_t map, C... corner) {
  const int c[] = {corner...};
  model::tma_store(from, (const CUtensorMap*)map, c, sizeof...(C));
}
template <int N> void wait_stores() { model::wait_stores(N); }

template <int Leading, int Stride, int Swizzle> uint64_t descriptor(int start, int offset) {
  uint low = (uint(start & 0x3ffff) >> 4) + (uint(offset) >> 4) + (Leading >> 4 << 16);
  return uint64_t(Stride >> 4 | uint(Swizzle) << 30) << 32 | low;
}
template <int N> void wgmma_wait() { model::wgmma_wait(N); }
template <int N> void pin(float*) {}
#define WGMMA(type, columns) \
  template <int A, int B> void wgmma_##type##_##columns(float* d, uint64_t a, uint64_t b, bool add) { \
    model::wgmma(d, a, b, add, model::type, columns, A, B); \
  }
#define EACH(columns) WGMMA(bf16, columns) WGMMA(f16, columns) WGMMA(e4m3, columns)
EACH(16) EACH(32) EACH(64) EACH(128) EACH(256)

}  // namespace ptx

#ifndef MODEL
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
#define CUDART_INF_F __builtin_inff()
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#endif
