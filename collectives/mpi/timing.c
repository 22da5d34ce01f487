/* Times the reducer beside MPI's own all-reduce. */
#include "collectives/mpi/transport.h"

#include "collectives/reducer.h"
#include "runtime/device.h"
#include "runtime/host_memory.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { OURS, PLAIN, WAYS };
enum { ROUNDS = 15, ROUNDS_IF_LONG = 3, LONG_FLOATS = 32 << 20, MOST_CALLS = 1000 };

/* Less than a slice of the scheduler's time, so that most rounds escape other programs. */
static const double seconds_per_round = 5e-4;

typedef struct trial {
  lk_reducer *reducer;
  lk_float_array floats;
} trial;

static lk_status sum(const trial *self, int way, size_t calls) {
  lk_world *world = self->reducer->world;
  LK_DOING(LK_WORKING, "the timing of an all-reduce");
  for (size_t call = 0; way == OURS && call < calls; call++)
    LK_TRY(lk_reducer_sum(self->reducer, 1, &self->floats, 1));
  for (size_t call = 0; way == PLAIN && call < calls; call++)
    LK_MPI(MPI_Allreduce(MPI_IN_PLACE, self->floats.values, (int)self->floats.count, MPI_FLOAT,
                         MPI_SUM, world->mpi->all));
  return LK_OK;
}

/* Small whole numbers, whose sums are exact in any order. It leaves zeros, which stay zeros. */
static lk_status check(const trial *self, int way) {
  enum { PERIOD = 7 };
  lk_world *world = self->reducer->world;
  size_t rank = (size_t)world->rank;
  size_t size = (size_t)world->size;
  float *values = self->floats.values;
  for (size_t i = 0; i < self->floats.count; i++)
    values[i] = (float)(i % PERIOD + rank % 2);
  LK_TRY(sum(self, way, 1));
  size_t odd_ranks = size / 2;
  size_t wrong = 0;
  for (size_t i = 0; i < self->floats.count; i++)
    wrong += values[i] != (float)(i % PERIOD * size + odd_ranks);
  memset(values, 0, self->floats.count * sizeof *values);
  if (wrong == 0) return lk_world_agree(world, LK_OK);
  return lk_world_agree(world, lk_fail(LK_FAILED, "%s gave rank %zu %zu wrong sums",
                                       way == OURS ? "the reducer" : "MPI", rank, wrong));
}

/* Gives the slowest process's time per call. A first call, which is not timed, undoes what the
 * other way has left in the caches. */
static lk_status time_calls(const trial *self, int way, size_t calls, double *out) {
  lk_world *world = self->reducer->world;
  LK_TRY(sum(self, way, 1));
  LK_TRY(lk_world_agree(world, LK_OK));
  double began = lk_seconds();
  LK_TRY(sum(self, way, calls));
  *out = (lk_seconds() - began) / (double)calls;
  MPI_Request request = MPI_REQUEST_NULL;
  LK_MPI_LOCKED(
      world, MPI_Iallreduce(MPI_IN_PLACE, out, 1, MPI_DOUBLE, MPI_MAX, world->mpi->all, &request));
  return lk_mpi_wait(world, (lk_deadline){0}, &request, "the other ranks");
}

static int by_time(const void *left, const void *right) {
  double a = *(const double *)left;
  double b = *(const double *)right;
  return (a > b) - (a < b);
}

static lk_status time_rounds(const trial *self, lk_sum_timing *out) {
  double seconds[WAYS][ROUNDS];
  size_t calls[WAYS];
  size_t rounds = self->floats.count < LONG_FLOATS ? ROUNDS : ROUNDS_IF_LONG;
  for (int way = 0; way < WAYS; way++) {
    LK_TRY(check(self, way));
    double once = 0;
    LK_TRY(time_calls(self, way, 1, &once));
    calls[way] = LK_MIN(1 + (size_t)(seconds_per_round / LK_MAX(once, 1e-9)), MOST_CALLS);
  }
  for (size_t round = 0; round < rounds; round++)
    for (int way = 0; way < WAYS; way++)
      LK_TRY(time_calls(self, way, calls[way], &seconds[way][round]));
  for (int way = 0; way < WAYS; way++)
    qsort(seconds[way], rounds, sizeof(double), by_time);
  *out = (lk_sum_timing){seconds[OURS][rounds / 2], seconds[PLAIN][rounds / 2]};
  return LK_OK;
}

static lk_status reserve(trial *self) {
  const lk_world *world = self->reducer->world;
  size_t count = self->floats.count;
  LK_REQUIRE(world->size > 1, "timing a sum takes two processes or more");
  LK_REQUIRE(count > 0 && count <= INT_MAX, "MPI cannot sum %zu floats", count);
  /* MPI may take as much again. The last process of a host counts for all of them. */
  size_t needed = 2 * count * sizeof(float) * ((size_t)world->host_rank + 1);
  size_t available = lk_available_memory();
  if (needed > available)
    return lk_fail(LK_NO_MEMORY, "a sum of %zu bytes needs %zu MiB on %s, which has %zu MiB",
                   count * sizeof(float), needed >> 20, world->own_host.text, available >> 20);
  return lk_alloc_pages(count * sizeof(float), (void **)&self->floats.values);
}

lk_status lk_reducer_time(lk_reducer *reducer, size_t count, lk_sum_timing *out) {
  trial self = {reducer, {NULL, count}};
  lk_status status = lk_world_agree(reducer->world, reserve(&self));
  if (status == LK_OK && self.floats.values) status = time_rounds(&self, out);
  lk_free_pages(self.floats.values, count * sizeof(float));
  return status;
}
