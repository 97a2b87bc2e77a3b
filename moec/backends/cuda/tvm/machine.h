// One block of a GPU: threads as fibers, memory that checks every access, and work that finishes late.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#define MODEL
#include "model.h"

// A kernel sees region n at (n + 1) << 44, plus its real address's last bits. So every address names its buffer.
struct Region {
  char* data;
  int64_t size, in_flight, written;
  const char* name;
};

struct Launch {
  void (*kernel)(void**);
  void** arguments;
  Region* regions;
  int64_t region_count, threads, shared, registers, dependent, blocks;
};

namespace machine {

constexpr int WARP = 32, SHARED_START = 1024, CHUNK = 16, STACK_BYTES = 1 << 18;
using Work = std::function<void()>;

// Finishes in order, each piece at some moment before it is waited for.
struct Queue {
  std::deque<Work> pending;
  long issued = 0, done = 0;
  void finish_one() {
    Work work = std::move(pending.front());
    pending.pop_front();
    ++done;
    work();
  }
  void finish(long count) { while (done < count) finish_one(); }
};

struct Fiber {
  jmp_buf start, resume;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
};

struct Thread {
  int number, line = 0;
  bool begun = false, ended = false, paused = false, waited = false;
  const char* waits_for = "";
  const std::function<bool()>* ready = nullptr;
  long fenced = -1, meetings = 0;
  std::vector<Work> copies;  // by cp.async
  Queue arrivals, stores;
};

struct Warp {
  long meetings = 0;
  bool fenced = false;  // by wgmma.fence, since its accumulators were last read
  int arrived = 0, registers = 0;
  double pace = 1;
  uint64_t given[2][WARP][3];  // what lanes bring to a meeting, and to the next
  Queue products;
  std::vector<long> commits;
};

struct Barrier { int count, pending; long bytes = 0, phase = 0; };
struct NamedBarrier { int arrived = 0; long phase = 0; };
struct Write { int thread = -1; long time = 0; };  // the last to a chunk of shared memory, unless by TMA

struct Block {
  int number;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<uchar> shared;
  std::vector<Write> writes;
  std::map<int, Barrier> barriers;
  NamedBarrier named[16];
  std::deque<Queue> loads;  // TMA loads finish in any order
  std::vector<Queue*> busy;
  long clock = 0, spare_registers = 0;
};

Launch* launch;
Block* here;
Thread* me;
std::mt19937_64 chance;
std::vector<std::unique_ptr<Fiber>> fibers;
jmp_buf scheduler, failure;
char message[512];
bool any_waited;

bool happens(double probability) { return chance() < probability * 0x1p64; }
Warp& my_warp() { return here->warps[me->number / WARP]; }

[[noreturn]] void fail(const char* format, ...) {
  int used = me ? snprintf(message, sizeof message, "block %d, thread %d: ", here->number, me->number)
                : snprintf(message, sizeof message, "block %d: ", here->number);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof message - used, format, values);
  _longjmp(failure, 1);
}

void yield() { if (!_setjmp(fibers[me->number]->resume)) _longjmp(scheduler, 1); }

void wait_until(const char* what, int line, const std::function<bool()>& ready) {
  me->waits_for = what, me->line = line, me->ready = &ready;
  yield();
  me->ready = nullptr;
}

// Lets other warps run before this thread goes on.
void give_way() { me->paused = true; yield(); }

// Every lane of the warp brings three words, and gets everyone's.
auto& meet(uint64_t a = 0, uint64_t b = 0, uint64_t c = 0) {
  Warp& warp = my_warp();
  long meeting = me->meetings++;
  auto& given = warp.given[meeting % 2];
  uint64_t* mine = given[me->number % WARP];
  mine[0] = a, mine[1] = b, mine[2] = c;
  if (++warp.arrived == WARP) warp.arrived = 0, ++warp.meetings;
  else wait_until("the rest of its warp", 0, [&] { return warp.meetings > meeting; });
  return given;
}

// Work that is `idle` finishes only when it is waited for.
void issue(Queue& queue, Work work, bool idle = false) {
  queue.pending.push_back(std::move(work));
  ++queue.issued;
  if (!idle && std::find(here->busy.begin(), here->busy.end(), &queue) == here->busy.end()) here->busy.push_back(&queue);
}

// False if nothing is in flight.
bool finish_any() {
  std::erase_if(here->busy, [](Queue* queue) { return queue->pending.empty(); });
  if (here->busy.empty()) return false;
  me = nullptr;
  here->busy[chance() % here->busy.size()]->finish_one();
  return true;
}

char* global(int64_t address, int bytes, bool writes) {
  int64_t number = ((address + (1l << 43)) >> 44) - 1;
  if (number < 0 || number >= launch->region_count) fail("uses the address %#lx, which is in no buffer", address);
  Region& region = launch->regions[number];
  int64_t offset = address - ((number + 1) << 44) - int64_t(region.data) % 256;
  const char* verb = writes ? "writes" : "reads";
  if (offset < 0 || offset + bytes > region.size) fail("%s %s at byte %ld, out of its %ld", verb, region.name, offset, region.size);
  if (launch->dependent && !me->waited && (writes || region.in_flight)) fail("%s %s before its wait for the earlier launch", verb, region.name);
  region.written |= writes;
  return region.data + offset;
}

uchar* shared(int address, int bytes, int alignment) {
  int offset = address - SHARED_START;
  if (offset < 0 || offset + bytes > launch->shared) fail("uses shared memory at byte %d, out of its %ld", offset, launch->shared);
  if (address % alignment) fail("uses shared memory at byte %d, which is not aligned to %d", offset, alignment);
  return &here->shared[offset];
}

Write& last_write(int address) { return here->writes[(address - SHARED_START) / CHUNK]; }

void run_fiber(int number) {
  if (!_setjmp(fibers[number]->start)) _longjmp(scheduler, 1);
  launch->kernel(launch->arguments);
  me->ended = true;
  _longjmp(scheduler, 1);
}

// Contexts only start a fiber. Switching by them would cost a system call.
void add_fiber() {
  static ucontext_t context;
  fibers.push_back(std::make_unique<Fiber>());
  getcontext(&context);
  context.uc_stack.ss_sp = fibers.back()->stack.get(), context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, (void (*)())run_fiber, 1, int(fibers.size() - 1));
  if (!_setjmp(scheduler)) setcontext(&context);
}

bool runnable(const Thread& thread) { return !thread.ended && (!thread.ready || (*thread.ready)()); }

__attribute__((noinline)) void resume(Thread& thread) {
  me = &thread;
  Fiber& fiber = *fibers[thread.number];
  if (!_setjmp(scheduler)) _longjmp(std::exchange(me->begun, true) ? fiber.resume : fiber.start, 1);
}

// Runs a warp's lanes, in some order, until each has paused or is blocked. False if none could run.
bool run_warp(int warp) {
  Thread* lanes = &here->threads[warp * WARP];
  for (int lane = 0; lane < WARP; ++lane) lanes[lane].paused = false;
  bool ran = false;
  for (bool again = true; std::exchange(again, false);)
    for (int order = chance() % WARP, lane = 0; lane < WARP; ++lane)
      if (Thread& thread = lanes[lane ^ order]; !thread.paused && runnable(thread)) resume(thread), ran = again = true;
  return ran;
}

void run_block(Block& block) {
  // Each block has its own habits: which warps lag, and how promptly work in flight finishes.
  double promptness = (double[]){0, 0, 0.3, 0.9}[chance() % 4];
  for (size_t first = 0; first < block.warps.size(); first += 4) {
    double pace = (double[]){1, 0.3, 0.03}[chance() % 3];
    for (size_t warp = first; warp < std::min(first + 4, block.warps.size()); ++warp)
      block.warps[warp].pace = pace * (happens(0.25) ? 0.2 : 1), block.warps[warp].registers = launch->registers;
  }
  std::vector<int> candidates;
  std::vector<double> paces;
  while (true) {
    while (happens(promptness) && finish_any()) {}
    candidates.clear(), paces.clear();
    for (size_t warp = 0; warp < block.warps.size(); ++warp)
      if (Thread* lanes = &block.threads[warp * WARP]; std::any_of(lanes, lanes + WARP, runnable))
        candidates.push_back(warp), paces.push_back(block.warps[warp].pace);
    if (!candidates.empty()) {
      run_warp(candidates[std::discrete_distribution<int>(paces.begin(), paces.end())(chance)]);
      continue;
    }
    if (std::all_of(block.threads.begin(), block.threads.end(), [](Thread& thread) { return thread.ended; })) break;
    if (finish_any()) continue;
    std::map<std::string, int> waits;  // and the first thread at each
    for (Thread& thread : block.threads)
      if (!thread.ended) waits.emplace(thread.waits_for + (thread.line ? ", at line " + std::to_string(thread.line) : ""), thread.number);
    std::string all;
    for (auto& [what, thread] : waits) all += "; thread " + std::to_string(thread) + " waits for " + what;
    me = nullptr;
    fail("deadlock%s", all.c_str());
  }
  bool storing = std::any_of(block.threads.begin(), block.threads.end(), [](Thread& one) { return one.stores.pending.size(); });
  if (me = nullptr; storing || finish_any()) fail("ends while a copy or a product is in flight");
}

}  // namespace machine

// Null, or what went wrong.
extern "C" const char* moec_simulate(Launch* wanted, const int* order, uint64_t seed) {
  using namespace machine;
  static std::unique_ptr<Block> block;
  launch = wanted, any_waited = false;
  chance.seed(seed);
  if (_setjmp(failure)) return message;
  while (int64_t(fibers.size()) < launch->threads) add_fiber();
  for (int n = 0; n < launch->blocks; ++n) {
    block = std::make_unique<Block>();
    here = block.get(), here->number = order[n];
    here->threads.resize(launch->threads), here->warps.resize(launch->threads / WARP);
    for (int thread = 0; thread < launch->threads; ++thread) here->threads[thread].number = thread;
    here->shared.assign(launch->shared, 0xff), here->writes.resize(launch->shared / CHUNK + 1);
    run_block(*here);
  }
  return launch->dependent && !any_waited ? "no block waits for the earlier launch" : nullptr;
}
