// One function for each PTX instruction that generated kernels use. `model.h` gives the same names to the simulator.
// A global address is an int64_t, and a shared one an int.

typedef unsigned short ushort, uint16_t;
typedef unsigned char uchar, uint8_t;
typedef unsigned int uint;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
struct alignas(64) CUtensorMap { uint64_t opaque[16]; };

#define CUDART_INF_F __int_as_float(0x7f800000)
#define INLINE __device__ __forceinline__

namespace ptx {

extern __shared__ __align__(1024) uchar memory[];

INLINE int shared_start() { return __cvta_generic_to_shared(memory); }
INLINE int thread() { return threadIdx.x; }
INLINE int warp() { return __shfl_sync(~0u, threadIdx.x >> 5, 0); }  // the shuffle shows the compiler that it is uniform
INLINE int block() { return blockIdx.x; }
INLINE int blocks() { return gridDim.x; }

// Arithmetic

template <class To, class From> INLINE To bits_as(From value) { To result; memcpy(&result, &value, sizeof result); return result; }
INLINE float nan() { return __int_as_float(0x7fffffff); }
INLINE float from_bf16(ushort x) { return __uint_as_float(uint(x) << 16); }
INLINE float from_f16(ushort x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE ushort to_f16(float x) { ushort y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
INLINE uint to_bf16x2(float low, float high) { uint y; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low)); return y; }
INLINE ushort to_bf16(float x) { return to_bf16x2(x, 0.0f); }  // the single conversion has a quarter of the rate
INLINE float as_bf16(float x) { return __uint_as_float(to_bf16x2(0.0f, x)); }
INLINE uint to_f16x2(float low, float high) { uint y; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low)); return y; }
INLINE ushort to_e4m3x2(float low, float high) { ushort y; asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(y) : "f"(high), "f"(low)); return y; }
INLINE uchar to_e4m3(float x) { return to_e4m3x2(x, 0.0f); }
INLINE float from_e4m3(uchar x) { uint y; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(y) : "h"(ushort(x))); return from_f16(y); }
INLINE float min(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float max(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float div(float a, float b) { asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float quotient(float a, float b) { return __fdiv_rn(a, b); }
INLINE float exp(float x) { x *= 1.4426950408889634f; asm("ex2.approx.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float sigmoid(float x) {
  x *= -1.4426950408889634f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  x += 1.0f;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float abs(float x) { return fabsf(x); }
INLINE float log(float x) { return logf(x); }
INLINE float log1p(float x) { return log1pf(x); }
INLINE float sqrt(float x) { return sqrtf(x); }
INLINE float tanh(float x) { return tanhf(x); }
INLINE float erf(float x) { return erff(x); }

// Between threads

template <class T> INLINE T swap(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
INLINE int warp_add(int value) { return __reduce_add_sync(~0u, value); }
INLINE int warp_min(int value) { return __reduce_min_sync(~0u, value); }
INLINE int warp_max(int value) { return __reduce_max_sync(~0u, value); }
INLINE void sync_warp() { __syncwarp(); }
INLINE void barrier(int name, int threads) { asm volatile("bar.sync %0, %1;" :: "r"(name), "r"(threads) : "memory"); }
INLINE bool elected() {
  uint chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}
INLINE void wait_for_earlier_launch() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }
template <int N> INLINE void increase_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(N)); }
template <int N> INLINE void decrease_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(N)); }

// Memory. A load that is not wanted gives zeros.

// Hides the start from the compiler, which would add the bytes to its fixed part, and keep a register for each sum.
INLINE int64_t offset(int64_t start, int bytes) { asm("" : "+l"(start)); return start + bytes; }

#define WHEN(flag, instruction) "{ .reg .pred p; setp.ne.u32 p, " flag ", 0; @p " instruction "; }"

template <int Bytes, class T> INLINE void load(T* into, int64_t from, bool wanted) {
  uint w[4] = {}, on = wanted;
  ushort h = 0;
  if constexpr (Bytes == 1) asm volatile(WHEN("%2", "ld.global.u8 %0, [%1]") : "+h"(h) : "l"(from), "r"(on));
  if constexpr (Bytes == 2) asm volatile(WHEN("%2", "ld.global.u16 %0, [%1]") : "+h"(h) : "l"(from), "r"(on));
  if constexpr (Bytes == 4) asm volatile(WHEN("%2", "ld.global.u32 %0, [%1]") : "+r"(w[0]) : "l"(from), "r"(on));
  if constexpr (Bytes == 8)
    asm volatile(WHEN("%3", "ld.global.v2.u32 {%0, %1}, [%2]") : "+r"(w[0]), "+r"(w[1]) : "l"(from), "r"(on));
  if constexpr (Bytes == 16)
    asm volatile(WHEN("%5", "ld.global.v4.u32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]) : "l"(from), "r"(on));
  if constexpr (Bytes < 4) memcpy(into, &h, Bytes);
  else if constexpr (sizeof(T) != 2) memcpy(into, w, Bytes);
  else {  // by shifts, which the compiler merges with those that widen a bf16
#pragma unroll
    for (int n = 0; n < Bytes / 2; ++n) into[n] = w[n / 2] >> n % 2 * 16;
  }
}

template <int Bytes> INLINE void store(const void* from, int64_t into, bool wanted) {
  uint w[4], on = wanted;
  ushort h = 0;
  if constexpr (Bytes < 4) memcpy(&h, from, Bytes); else memcpy(w, from, Bytes);
  if constexpr (Bytes == 1) asm volatile(WHEN("%0", "st.global.u8 [%1], %2") :: "r"(on), "l"(into), "h"(h));
  if constexpr (Bytes == 2) asm volatile(WHEN("%0", "st.global.u16 [%1], %2") :: "r"(on), "l"(into), "h"(h));
  if constexpr (Bytes == 4) asm volatile(WHEN("%0", "st.global.u32 [%1], %2") :: "r"(on), "l"(into), "r"(w[0]));
  if constexpr (Bytes == 8)
    asm volatile(WHEN("%0", "st.global.v2.u32 [%1], {%2, %3}") :: "r"(on), "l"(into), "r"(w[0]), "r"(w[1]));
  if constexpr (Bytes == 16)
    asm volatile(WHEN("%0", "st.global.v4.u32 [%1], {%2, %3, %4, %5}")
                 :: "r"(on), "l"(into), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

template <class T> INLINE void put(int at, T value) { *static_cast<T*>(__cvta_shared_to_generic(at)) = value; }
template <class T> INLINE T get(int at, T) { return *static_cast<T*>(__cvta_shared_to_generic(at)); }
INLINE void put_matrices(int row, const uint* w) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(row), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
}
INLINE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Barriers in shared memory

INLINE void init_barrier(int at, int count) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(at), "r"(count) : "memory"); }
INLINE void arrive(int at) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(at) : "memory"); }
INLINE void arrive_once(int at, bool wanted) {  // for a whole warp
  uint on = wanted && threadIdx.x % 32 == 0;
  asm volatile(WHEN("%1", "mbarrier.arrive.shared::cta.b64 _, [%0]") :: "r"(at), "r"(on) : "memory");
}
INLINE void arrive_expecting(int at, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(at), "r"(bytes) : "memory");
}

// Traps after some two seconds of waiting. No one try counts for more than 2^24 cycles, so that a block which was
// suspended, by a debugger or for another process, does not.
INLINE void wait(int at, int phase) {
  asm volatile(
      "{ .reg .pred p; .reg .u32 before, now, waited;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra DONE;\n"
      "mov.u32 waited, 0;\n"
      "AGAIN:\n"
      "mov.u32 before, %%clock;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra DONE;\n"
      "mov.u32 now, %%clock;\n"
      "sub.u32 now, now, before;\n"
      "min.u32 now, now, 0x1000000;\n"
      "add.u32 waited, waited, now;\n"
      "setp.lt.u32 p, waited, 0xc0000000;\n"
      "@p bra AGAIN;\n"
      "trap;\n"
      "DONE: }" :: "r"(at), "r"(phase) : "memory");
}

// Asynchronous copies. Coordinates come innermost first.

INLINE void copy(int into, int64_t from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(into), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}
INLINE void copy_word(int into, int64_t from, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" :: "r"(into), "l"(from), "r"(wanted ? 4 : 0) : "memory");
}
INLINE void wait_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
INLINE void arrive_after_copies(int at) { asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(at) : "memory"); }
// Keeps the phase open until this thread's copies have landed, and does not count as its arrival.
INLINE void hold_for_copies(int at) { asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" :: "r"(at) : "memory"); }

#define TMA_LOAD(rank, coordinates) \
  if constexpr (sizeof...(C) == rank) \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {" coordinates "}], [%2];" \
                 :: "r"(into), "l"(map), "r"(full), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]) : "memory");
template <class... C> INLINE void tma_load(int into, uint64_t map, int full, C... corner) {
  const int c[5] = {corner...};
  TMA_LOAD(2, "%3, %4") TMA_LOAD(3, "%3, %4, %5") TMA_LOAD(4, "%3, %4, %5, %6") TMA_LOAD(5, "%3, %4, %5, %6, %7")
}

#define TMA_STORE(rank, coordinates) \
  if constexpr (sizeof...(C) == rank) \
    asm volatile("cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group [%1, {" coordinates "}], [%0];" \
                 :: "r"(from), "l"(map), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]) : "memory");
template <class... C> INLINE void tma_store(int from, uint64_t map, C... corner) {
  const int c[5] = {corner...};
  TMA_STORE(2, "%2, %3") TMA_STORE(3, "%2, %3, %4") TMA_STORE(4, "%2, %3, %4, %5") TMA_STORE(5, "%2, %3, %4, %5, %6")
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
// Until all but the last N of this thread's stores have read their shared memory.
template <int N> INLINE void wait_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(N) : "memory"); }

// Matrix instructions

// Shared addresses are under 2^18, so the sum stays within its 14 bits.
template <int Leading, int Stride, int Swizzle> INLINE uint64_t descriptor(int start, int offset) {
  uint low = (uint(start & 0x3ffff) >> 4) + (uint(offset) >> 4) + (Leading >> 4 << 16);
  return uint64_t(Stride >> 4 | uint(Swizzle) << 30) << 32 | low;
}
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(N) : "memory"); }
// The assembler of CUDA 13.2 may move a use of the sums above a plain wait. It moves none into a loop, so the last
// wait is the body of one, which ends at once since no grid is empty.
template <> INLINE void wgmma_wait<0>() {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0; AGAIN: wgmma.wait_group.sync.aligned 0; @p bra.uni AGAIN; }"
               :: "r"(gridDim.y) : "memory");
}
// Keeps the compiler from moving a use of the accumulators across this point.
template <int N> INLINE void pin(float* sums) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i]) :: "memory");
}
#include "wgmma.cuh"

}  // namespace ptx
