// What each instruction of `ptx.cuh` does, after the PTX manual.
//
// A copy spoils its destination when it is issued, and lands later. A TMA store and a `wgmma` read shared memory only
// when they finish. So whatever is used too early, or reused too early, is wrong.

#include "machine.h"

using namespace machine;
using ptx::model::Operands;

namespace {

int swizzled(int address, int row_bytes) { return address ^ (address >> 7 & (row_bytes / CHUNK - 1)) << 4; }

void note_write(int address, int thread) { last_write(address) = {thread, ++here->clock}; }

// TMA and `wgmma` see an ordinary write only after a proxy fence, in the writer or in the reader.
void require_fence(int address, long reader_fenced, const char* reader) {
  Write write = last_write(address);
  if (write.thread >= 0 && std::max(reader_fenced, here->threads[write.thread].fenced) < write.time)
    fail("%s reads shared memory that thread %d wrote, with no proxy fence between", reader, write.thread);
}

void require_aligned(int64_t address, int bytes) {
  if (address % bytes) fail("moves %d bytes at an address that is not aligned to them", bytes);
}

Barrier& barrier_at(int address) {
  auto found = here->barriers.find(address);
  if (found == here->barriers.end()) fail("uses a barrier that was not initialised");
  return found->second;
}

void update(int address, int arrivals, long bytes) {
  Barrier& barrier = barrier_at(address);
  if ((barrier.pending -= arrivals) < 0) fail("a barrier gets more arrivals than its count");
  barrier.bytes += bytes;
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.count, ++barrier.phase;
}

struct Piece { int address; char* data; int bytes; };  // a chunk of a box, and how much of it is inside the tensor

std::vector<Piece> pieces(int start, const CUtensorMap& map, const int* corner, int rank, bool writes) {
  if (rank != map.rank) fail("gives %d coordinates to a tensor map of rank %ld", rank, map.rank);
  int64_t item = map.stride_bytes[0], row_bytes = map.box[0] * item, rows = 1;
  for (int axis = 1; axis < rank; ++axis) rows *= map.box[axis];
  require_aligned(corner[0] * item, CHUNK);
  if (writes && *std::min_element(corner, corner + rank) < 0) fail("a TMA store has a negative coordinate");
  shared(start, rows * row_bytes, 8 * map.swizzle_bytes);
  std::vector<Piece> found;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t address = map.start, rest = row;
    bool inside = true;
    for (int axis = 1; axis < rank; rest /= map.box[axis++]) {
      int64_t at = corner[axis] + rest % map.box[axis];
      inside &= 0 <= at && at < map.shape[axis];
      address += at * map.stride_bytes[axis];
    }
    for (int64_t byte = 0; byte < row_bytes; byte += CHUNK) {
      int64_t at = corner[0] * item + byte;
      int bytes = inside && at >= 0 ? std::clamp<int64_t>(map.shape[0] * item - at, 0, CHUNK) : 0;
      if (writes && bytes % CHUNK) fail("a TMA store ends inside 16 bytes, all of which it would write");
      char* data = bytes ? global(address + at, bytes, writes) : nullptr;
      found.push_back({swizzled(start + row * row_bytes + byte, map.swizzle_bytes), data, bytes});
    }
  }
  return found;
}

int depth_of(Operands type) { return type == Operands::e4m3 ? 32 : 16; }

// `count` rows of an operand from `first`, 32 bytes deep, in the manual's canonical layouts. Depth varies slowest in `into`.
void read_operand(float* into, uint64_t descriptor, bool transposed, Operands type, int first, int count, long fenced) {
  int start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
  int mode = descriptor >> 62, row_bytes = 256 >> mode, along = row_bytes / 2;
  if (!mode || descriptor & 0x3fffc000c000c000) fail("a matrix descriptor has no swizzle, or a reserved bit");
  int item = 32 / depth_of(type), run = CHUNK / item;
  if (transposed && item != 2) fail("wgmma transposes only 16-bit operands");
  for (int row = 0; row < count; row += transposed ? 8 : 1)
    for (int depth = 0; depth < depth_of(type); depth += transposed ? 1 : run) {
      int at = first + row;
      int offset = transposed ? at % along * 2 + at / along * leading + depth % 8 * row_bytes + depth / 8 * stride
                              : at % 8 * row_bytes + at / 8 * stride + depth * item;
      int address = swizzled(start + offset, row_bytes);
      const uchar* chunk = shared(address, CHUNK, CHUNK);
      require_fence(address, fenced, "wgmma");
      for (int n = 0; n < run; ++n)
        into[depth * count + row + n * (transposed ? 1 : count)] =
            item == 1 ? ptx::from_e4m3(chunk[n]) : (type == Operands::f16 ? ptx::from_f16 : ptx::from_bf16)(((const ushort*)chunk)[n]);
    }
}

template <class Combine> int across_warp(int value, Combine combine) {
  auto& given = meet(value);
  value = given[0][0];
  for (int lane = 1; lane < WARP; ++lane) value = combine(value, int(given[lane][0]));
  return value;
}

}  // namespace

namespace ptx {

int shared_start() { return SHARED_START; }
int thread() { return me->number; }
int warp() { return me->number / WARP; }
int block() { return here->number; }
int blocks() { return launch->blocks; }

float from_bf16(ushort x) { return bits_as<float>(uint(x) << 16); }
float from_f16(ushort x) { return bits_as<_Float16>(x); }
ushort to_f16(float x) { return bits_as<ushort>(_Float16(x)); }
ushort to_bf16(float x) {
  uint bits = bits_as<uint>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Four bits of exponent with a bias of 7, three of fraction, no infinity, and NaN where all seven are set.
float from_e4m3(uchar x) {
  float size = (x & 0x7f) == 0x7f ? nan() : x & 0x78 ? bits_as<float>(((x & 0x7f) << 20) + (120 << 23)) : (x & 7) * 0x1p-9f;
  return x & 0x80 ? -size : size;
}
uchar to_e4m3(float x) {  // to the nearest even, and no further than the largest
  if (x != x) return 0x7f;
  float size = std::min(abs(x), 448.0f);
  uint bits = bits_as<uint>(size) - (120 << 23);
  return (bits_as<uint>(x) >> 24 & 0x80) | (size < 0x1p-6f ? int(__builtin_rintf(size * 0x1p9f)) : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20);
}

void sync_warp() { meet(); }
bool elected() { meet(); return me->number % WARP == 0; }
int warp_add(int value) { return across_warp(value, [](int a, int b) { return a + b; }); }
int warp_min(int value) { return across_warp(value, [](int a, int b) { return std::min(a, b); }); }
int warp_max(int value) { return across_warp(value, [](int a, int b) { return std::max(a, b); }); }
void wait_for_earlier_launch() { me->waited = any_waited = true; }
void fence_async() { me->fenced = ++here->clock; }

void barrier(int name, int threads, int line) {
  NamedBarrier& barrier = here->named[name];
  long phase = barrier.phase;
  if (++barrier.arrived == threads) barrier.arrived = 0, ++barrier.phase;
  wait_until("a barrier among threads", line, [&] { return barrier.phase > phase; });
}

// Lanes 8m to 8m + 7 give the rows of matrix m. Each row of it is held by four lanes, two elements in each.
void put_matrices(int row, const uint* words) {
  auto& given = meet(row);
  int lane = me->number % WARP;
  for (int matrix = 0; matrix < 4; ++matrix) {
    int address = given[8 * matrix + lane / 4][0];
    shared(address, CHUNK, CHUNK);
    put(address + lane % 4 * 4, words[matrix]);
  }
}

void init_barrier(int at, int count) { shared(at, 8, 8); here->barriers[at] = {count, count}; }
void arrive(int at) { update(at, 1, 0); }
void arrive_expecting(int at, int bytes) { update(at, 1, bytes); }
void arrive_once(int at, bool wanted) {
  if (wanted && me->number % WARP == 0) arrive(at);
  give_way();
}

// A barrier knows only whether its phase is odd, so a thread that is two phases out goes wrong as it would on a GPU.
void wait(int at, int phase, int line) {
  Barrier& barrier = barrier_at(at);
  me->paused = true;
  wait_until("a phase of an mbarrier", line, [&] { return barrier.phase % 2 != phase; });
}

void wait_copies() {
  me->arrivals.finish(me->arrivals.issued);
  for (Work& land : std::exchange(me->copies, {})) land();
}

void arrive_after_copies(int at) {
  issue(me->arrivals, [at, copies = std::exchange(me->copies, {})] {
    for (const Work& land : copies) land();
    arrive(at);
  });
}

void hold_for_copies(int at) { ++barrier_at(at).pending, arrive_after_copies(at); }

void wgmma_fence() { meet(); my_warp().fenced = true; }

void wgmma_commit() {
  meet();
  if (me->number % WARP == 0) my_warp().commits.push_back(my_warp().products.issued);
  meet();
}

namespace model {

void copy(int into, int64_t from, int bytes, bool wanted) {
  require_aligned(from, bytes);
  uchar* place = shared(into, bytes, bytes);
  const char* data = wanted ? global(from, bytes, false) : nullptr;
  memset(place, 0xff, bytes);
  me->copies.push_back([=, thread = me->number] {
    data ? memcpy(place, data, bytes) : memset(place, 0, bytes);
    note_write(into, thread);
  });
}

void load(void* into, int64_t from, int bytes, bool wanted) {
  if (wanted) require_aligned(from, bytes);
  wanted ? memcpy(into, global(from, bytes, false), bytes) : memset(into, 0, bytes);
}

void store(const void* from, int64_t into, int bytes, bool wanted) {
  if (wanted) require_aligned(into, bytes), memcpy(global(into, bytes, true), from, bytes);
}

void put(int at, const void* value, int bytes) { memcpy(shared(at, bytes, bytes), value, bytes), note_write(at, me->number); }
void get(int at, void* value, int bytes) { memcpy(value, shared(at, bytes, bytes), bytes); }

void swap(void* value, int bytes, int mask) {
  uint64_t mine = 0;
  memcpy(&mine, value, bytes);
  memcpy(value, &meet(mine)[me->number % WARP ^ mask][0], bytes);
}

void set_registers(int count, bool more, int line) {
  Warp& warp = my_warp();
  meet();
  if (me->number % WARP == 0) {
    if (count % 8 || count < 24 || count > 256 || (more ? count < warp.registers : count > warp.registers))
      fail("setmaxnreg cannot go from %d registers to %d", warp.registers, count);
    wait_until("registers", line, [&] { return here->spare_registers >= count - warp.registers; });
    here->spare_registers -= count - std::exchange(warp.registers, count);
  }
  meet();
}

void tma_load(int into, const CUtensorMap* map, int full, const int* corner, int rank) {
  if (!map->loadable) fail("TMA needs a load's base to lie within its storage");
  std::vector<Piece> box = pieces(into, *map, corner, rank, false);
  for (Piece piece : box) memset(shared(piece.address, CHUNK, CHUNK), 0xff, CHUNK);
  issue(here->loads.emplace_back(), [full, box = std::move(box)] {
    for (Piece piece : box) {
      uchar* place = (uchar*)memset(shared(piece.address, CHUNK, CHUNK), 0, CHUNK);
      if (piece.bytes) memcpy(place, piece.data, piece.bytes);
      last_write(piece.address) = {};
    }
    update(full, 0, -long(box.size()) * CHUNK);
  });
}

void tma_store(int from, const CUtensorMap* map, const int* corner, int rank) {
  std::vector<Piece> box = pieces(from, *map, corner, rank, true);
  for (Piece piece : box) require_fence(piece.address, me->fenced, "a TMA store");
  issue(me->stores, [box = std::move(box)] {
    for (Piece piece : box)
      if (piece.bytes) memcpy(piece.data, shared(piece.address, CHUNK, CHUNK), CHUNK);
  }, happens(0.9));
}

void wait_stores(int left) { me->stores.finish(me->stores.issued - left); }

// Warp w of a warpgroup has rows 16w to 16w + 15. A lane has rows lane / 4 and 8 more, and two of every eight columns.
void wgmma(float* sums, uint64_t a, uint64_t b, bool add, Operands type, int columns, bool transpose_a, bool transpose_b) {
  Warp& warp = my_warp();
  if (!warp.fenced) fail("wgmma has no wgmma.fence before it");
  auto& given = meet(uint64_t(sums), a, b);
  if (a != given[0][1] || b != given[0][2]) fail("the lanes of a warp give wgmma different descriptors");
  if (me->number % WARP) return;
  std::vector<float*> lanes;
  for (auto& lane : given) lanes.push_back((float*)lane[0]);
  issue(warp.products, [=, first = me->number / WARP % 4 * 16, fenced = me->fenced] {
    static float left[32 * 16], right[32 * 256], row_sums[256];
    read_operand(left, a, transpose_a, type, first, 16, fenced);
    read_operand(right, b, transpose_b, type, 0, columns, fenced);
    for (int row = 0; row < 16; ++row) {
      std::fill_n(row_sums, columns, 0.0f);
      for (int depth = 0; depth < depth_of(type); ++depth)
        for (int column = 0; column < columns; ++column) row_sums[column] += left[depth * 16 + row] * right[depth * columns + column];
      for (int column = 0; column < columns; ++column) {
        float& sum = lanes[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2];
        sum = add ? sum + row_sums[column] : row_sums[column];
      }
    }
  });
}

void wgmma_wait(int left) {
  Warp& warp = my_warp();
  meet();
  if (int(warp.commits.size()) > left) warp.products.finish(warp.commits.end()[-1 - left]);
  if (!left) warp.fenced = false;
  meet();
}

}  // namespace model
}  // namespace ptx
