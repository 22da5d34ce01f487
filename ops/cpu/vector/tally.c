#include "ops/cpu/vector/tally.h"

static double *totals_of(const lk_cpu_call *call, int part) {
  const lk_cpu_tally *tally = &call->kernel->tally;
  return (double *)(call->workspace + tally->start + (size_t)part * tally->part_bytes);
}

double *lk_start_tally(const lk_cpu_call *call) {
  if (call->kernel->tally.channels == 0) return NULL;
  return memset(totals_of(call, call->part), 0, call->kernel->tally.part_bytes);
}

/* Centres on the first pixel, so that a large mean does not spoil the squares. That pixel adds
 * nothing, and an odd count skips it. */
LK_INLINE void tally_vector(double *restrict totals, lk_floats first, size_t channels,
                            size_t pixels, size_t lanes) {
  lk_real centre = lk_load(first, 0, lanes);
  lk_real sums[2] = {0};
  lk_real squares[2] = {0};
  for (size_t pixel = pixels % 2; pixel < pixels; pixel += 2) {
    LK_UNROLLED
    for (size_t turn = 0; turn < 2; turn++) {
      lk_real centred = lk_load(first, (pixel + turn) * channels, lanes) - centre;
      sums[turn] += centred;
      squares[turn] += centred * centred;
    }
  }
  float rows[3][LK_LANES];
  lk_store(lk_fp32(rows[0]), 0, LK_LANES, centre);
  lk_store(lk_fp32(rows[1]), 0, LK_LANES, sums[0] + sums[1]);
  lk_store(lk_fp32(rows[2]), 0, LK_LANES, squares[0] + squares[1]);
  double *restrict square_totals = totals + channels;
#pragma omp simd
  for (size_t lane = 0; lane < lanes; lane++) {
    double sum = rows[1][lane];
    double square = rows[2][lane];
    lk_uncentre(rows[0][lane], (double)pixels, &sum, &square);
    totals[lane] += sum;
    square_totals[lane] += square;
  }
}

LK_INLINE void tally_pixels(double *totals, lk_floats corner, size_t channels, size_t pixels,
                            size_t width) {
  LK_EACH_VECTOR(width, tally_vector(totals + i, lk_skip(corner, (int64_t)i), channels, pixels, n));
}

void lk_tally(double *totals, lk_floats corner, size_t channels, size_t pixels, size_t width) {
  size_t runs = lk_ceil_div(pixels, LK_TALLY_PIXELS);
  for (size_t run = 0; run < runs; run++) {
    lk_range own = lk_share(pixels, run, runs);
    char *first = lk_skip(corner, (int64_t)(own.begin * channels)).data;
    if (corner.is_bf16) {
      tally_pixels(totals, (lk_floats){first, true}, channels, lk_range_size(own), width);
    } else {
      tally_pixels(totals, (lk_floats){first, false}, channels, lk_range_size(own), width);
    }
  }
}

static void collect(const lk_cpu_call *call) {
  const lk_cpu_tally *tally = &call->kernel->tally;
  double *moments = call->operands[LK_MOMENTS_OPERAND];
  memcpy(moments, totals_of(call, 0), 2 * tally->channels * sizeof *moments);
  for (int part = 1; part < call->kernel->parts; part++)
    for (size_t i = 0; i < 2 * tally->channels; i++)
      moments[i] += totals_of(call, part)[i];
  moments[2 * tally->channels] = (double)tally->pixels;
}

void lk_prepare_tally(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  if (request->node->output_count == 1) return;
  const lk_shape *shape = &lk_operand_info(request, request->node->input_count)->type.shape;
  size_t channels = (size_t)shape->dims[1];
  cpu->tally =
      (lk_cpu_tally){.channels = channels,
                     .pixels = lk_elements(shape) / channels,
                     .start = lk_round_up(cpu->base.workspace_bytes, LK_ALIGNMENT),
                     .part_bytes = lk_round_up(2 * channels * sizeof(double), LK_ALIGNMENT)};
  cpu->base.workspace_bytes = cpu->tally.start + (size_t)cpu->parts * cpu->tally.part_bytes;
  cpu->finish = collect;
}
