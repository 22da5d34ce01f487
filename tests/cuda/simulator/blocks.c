/* Runs a grid block by block. A fiber runs one thread after another until one blocks; only then
 * does the next need a fiber of its own. Woken threads go before those not yet started, so one warp
 * gets as far ahead of the others as the barriers let it. */
#include "kernels.h"
#include "numbers.h"

#include <sys/mman.h>

enum { WARP = 32, STACK = 256 << 10, GUARD = 4096, SAVED_REGISTERS = 6 };

typedef enum { RUNNING, AT_BARRIER, AT_SHUFFLE } thread_state;

typedef struct {
  void *fiber; /* Its saved stack pointer, while it is blocked. */
  thread_state state;
  unsigned mask, source;
  unsigned long given, received;
} thread;

static struct {
  const sim_launch *launch;
  uint64_t salt; /* Chooses this launch's order of blocks and of threads. */
  unsigned started, exited, at_barrier;
  unsigned at_shuffle[SIM_MAX_THREADS / WARP]; /* A mask of lanes for each warp. */
  unsigned woken[SIM_MAX_THREADS], woken_count;
} block;

static thread threads[SIM_MAX_THREADS];
static void *idle_fibers[SIM_MAX_THREADS];
static unsigned idle_count;
static void *scheduler;
static sim_hooks hooks;

/* Saves the registers that a callee must keep, leaves the stack pointer in `*save`, and goes on
 * from one that was left before. */
void sim_switch(void **save, void *resume);
__asm__(".pushsection .text\n"
        ".globl sim_switch\n"
        ".hidden sim_switch\n"
        ".type sim_switch, @function\n"
        "sim_switch:\n"
        "  .irp register, rbp, rbx, r12, r13, r14, r15\n"
        "  push %\\register\n"
        "  .endr\n"
        "  mov %rsp, (%rdi)\n"
        "  mov %rsi, %rsp\n"
        "  .irp register, r15, r14, r13, r12, rbx, rbp\n"
        "  pop %\\register\n"
        "  .endr\n"
        "  ret\n"
        ".popsection\n");

/* Which of `count` comes at `position`: a rotation, forward or backward. */
static uint64_t in_order(uint64_t position, uint64_t count) {
  uint64_t rotated = (position + (block.salt & 2 ? block.salt >> 32 : 0)) % count;
  return block.salt & 1 ? count - 1 - rotated : rotated;
}

static void wake(unsigned id) {
  threads[id].state = RUNNING;
  block.woken[block.woken_count++] = id;
}

static void suspend(void) {
  sim_switch(&threads[hooks.thread.x].fiber, scheduler);
}

static void release_full_barrier(void) {
  unsigned count = block.launch->threads;
  if (!block.at_barrier || block.at_barrier + block.exited < count) return;
  block.at_barrier = 0;
  for (unsigned position = count; position-- > 0;) {
    unsigned id = (unsigned)in_order(position, count);
    if (threads[id].state == AT_BARRIER) wake(id);
  }
}

static void barrier(void) {
  threads[hooks.thread.x].state = AT_BARRIER;
  block.at_barrier++;
  release_full_barrier();
  suspend();
}

static void exchange(unsigned warp, unsigned mask) {
  thread *lanes = &threads[(size_t)warp * WARP];
  block.at_shuffle[warp] &= ~mask;
  for (unsigned position = WARP; position-- > 0;) {
    unsigned lane = (unsigned)in_order(position, WARP);
    if (!(mask >> lane & 1)) continue;
    if (lanes[lane].mask != mask)
      sim_fail("the lanes of a shuffle in %s disagree on its mask", block.launch->name);
    lanes[lane].received = lanes[lanes[lane].source].given;
    wake(warp * WARP + lane);
  }
}

static unsigned long shuffle(unsigned mask, unsigned long bits, int flip) {
  unsigned id = hooks.thread.x, warp = id / WARP, lane = id % WARP;
  unsigned source = (lane ^ (unsigned)flip) % WARP;
  if (!(mask >> lane & 1) || !(mask >> source & 1))
    sim_fail("a shuffle in %s uses a lane outside its mask", block.launch->name);
  threads[id] = (thread){.state = AT_SHUFFLE, .mask = mask, .source = source, .given = bits};
  block.at_shuffle[warp] |= 1U << lane;
  if ((block.at_shuffle[warp] & mask) == mask) exchange(warp, mask);
  suspend();
  return threads[id].received;
}

static void run_fiber(void) {
  for (;;) {
    const sim_launch *launch = block.launch;
    while (block.started < launch->threads && !block.woken_count) {
      hooks.thread.x = (unsigned)in_order(block.started++, launch->threads);
      launch->module->call(launch->kernel, launch->arguments);
      block.exited++;
      release_full_barrier();
    }
    sim_switch(&idle_fibers[idle_count++], scheduler);
  }
}

static void *take_fiber(void) {
  if (idle_count) return idle_fibers[--idle_count];
  char *stack = mmap(NULL, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stack == MAP_FAILED || mprotect(stack, GUARD, PROT_NONE)) sim_fail("cannot map a stack");
  /* As if run_fiber had been called from address 0, and had switched away at once. */
  uintptr_t *top = (uintptr_t *)(stack + STACK);
  top[-2] = (uintptr_t)run_fiber;
  return top - 2 - SAVED_REGISTERS;
}

static void run_block(void) {
  const sim_launch *launch = block.launch;
  launch->module->spoil_shared_memory();
  block.started = block.exited = 0;
  while (block.exited < launch->threads) {
    if (block.woken_count) {
      hooks.thread.x = block.woken[--block.woken_count];
      sim_switch(&scheduler, threads[hooks.thread.x].fiber);
    } else if (block.started < launch->threads) {
      sim_switch(&scheduler, take_fiber());
    } else {
      sim_fail("deadlock in %s: a shuffle lacks a lane of its mask; %u threads have exited and %u "
               "are at a barrier",
               launch->name, block.exited, block.at_barrier);
    }
  }
}

bool sim_run_grid(void *job) {
  static uint64_t launches[SIM_MAX_DEVICES];
  const sim_launch *launch = job;
  sim_index grid = launch->grid;
  block.launch = launch;
  block.salt = sim_scramble(launches[sim_device()]++);
  hooks = (sim_hooks){.block_size = {launch->threads, 1, 1},
                      .grid_size = grid,
                      .barrier = barrier,
                      .shuffle = shuffle,
                      .from_f16 = sim_from_f16,
                      .to_f16 = sim_to_f16,
                      .to_bf16 = sim_to_bf16};
  *launch->module->hooks = &hooks;
  uint64_t count = (uint64_t)grid.x * grid.y * grid.z;
  for (uint64_t position = 0; position < count; position++) {
    uint64_t index = in_order(position, count);
    hooks.block.x = (unsigned)(index % grid.x);
    hooks.block.y = (unsigned)(index / grid.x % grid.y);
    hooks.block.z = (unsigned)(index / grid.x / grid.y);
    run_block();
  }
  return true;
}
