#include "launch/bench_collectives.h"

#include <lockstep/parts.h>
#include <stdio.h>

enum { MIB = 1 << 20, USUAL_MAX_MB = 1024, BUCKET_BYTES = 25 * MIB };

/* Powers of four, and the size of a trainer's bucket. */
static size_t size_after(size_t bytes) {
  size_t power = 4;
  while (power <= bytes)
    power *= 4;
  return bytes < BUCKET_BYTES && power > BUCKET_BYTES ? BUCKET_BYTES : power;
}

static void print_row(const command *self, size_t bytes, lk_sum_timing timing) {
  /* What each process must send at the least, so that rates compare across rank counts. */
  double ranks = lk_world_size(self->world);
  double gigabytes = 1e-9 * (double)bytes * 2 * (ranks - 1) / ranks;
  printf(self->json ? "{\"bytes\": %zu, \"us\": %.3f, \"bus_gb_per_s\": %.3f, \"mpi_us\": %.3f, "
                      "\"mpi_bus_gb_per_s\": %.3f, \"over_mpi\": %.3f}\n"
                    : "%10zu %12.2f %9.2f %12.2f %9.2f %9.2f\n",
         bytes, 1e6 * timing.seconds, gigabytes / timing.seconds, 1e6 * timing.mpi_seconds,
         gigabytes / timing.mpi_seconds, timing.mpi_seconds / timing.seconds);
  fflush(stdout);
}

lk_status bench_collectives(command *self) {
  if (lk_world_size(self->world) < 2)
    return lk_error(LK_INVALID,
                    "it takes two ranks or more: mpirun -np 2 lockstep bench-collectives");
  size_t most = (size_t)((self->max_mb > 0 ? self->max_mb : USUAL_MAX_MB) * MIB);
  bool prints = lk_world_rank(self->world) == 0;
  lk_reducer *reducer = NULL;
  lk_status status = lk_world_require_same(self->world, most, "--max-mb");
  if (status == LK_OK) status = lk_reducer_create(self->world, 0, &reducer);
  if (status == LK_OK && prints && !self->json)
    printf("%10s %12s %9s %12s %9s %9s\n", "bytes", "us", "bus GB/s", "MPI us", "bus GB/s",
           "over MPI");
  for (size_t bytes = sizeof(float); status == LK_OK && bytes <= most; bytes = size_after(bytes)) {
    lk_sum_timing timing;
    status = lk_reducer_time(reducer, bytes / sizeof(float), &timing);
    if (status == LK_OK && prints) print_row(self, bytes, timing);
  }
  lk_reducer_destroy(reducer);
  return status;
}
