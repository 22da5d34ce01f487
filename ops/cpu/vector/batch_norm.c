/* Batch norm on channels-last data, in two passes each way.
 *
 * The data is one stream whose channel repeats. It is walked a period at a time: enough whole
 * pixels to fill many vectors, so that few or odd channels run as fast as many. What is kept per
 * channel is repeated to the length of a period. */
#include "ops/cpu/vector/vector.h"

enum {
  MIN_PERIOD = 256,
  PERIODS_PER_RUN = 64,
  PERIODS_AT_ONCE = 4,
  ROWS_OF_ROOM = 3,
  AHEAD = 2048
};

typedef struct norm {
  lk_cpu_kernel cpu;
  size_t channels, elements, period, pitch;
  bool all_bf16;
} norm;

/* A part's workspace: three fp32 rows, a period long, and float64 totals for the first two. */
typedef struct room {
  float *rows[ROWS_OF_ROOM];
  double *totals[2];
} room;

static const norm *norm_of(const lk_cpu_call *call) {
  return (const norm *)call->kernel;
}

static room room_of(const lk_cpu_call *call, int part) {
  size_t pitch = norm_of(call)->pitch;
  double *totals = lk_part_room(call, part);
  float *rows = (float *)(totals + 2 * pitch);
  return (room){{rows, rows + pitch, rows + 2 * pitch}, {totals, totals + pitch}};
}

/* This part's elements, from the start of a period. */
static lk_range span_of(const lk_cpu_call *call) {
  const norm *kernel = norm_of(call);
  lk_range periods = lk_part_of(call, lk_ceil_div(kernel->elements, kernel->period));
  return lk_overlap((lk_range){periods.begin * kernel->period, periods.end * kernel->period},
                    (lk_range){0, kernel->elements});
}

/* The loops are compiled a second time for images that are all bf16, without a test per load. */
LK_INLINE lk_floats image_at(const lk_cpu_call *call, int operand, bool all_bf16) {
  return (lk_floats){call->operands[operand], all_bf16 || call->kernel->is_bf16[operand]};
}

static void repeat_channels(const norm *kernel, float *row) {
  for (size_t i = kernel->channels; i < kernel->period; i += kernel->channels)
    memcpy(row + i, row, kernel->channels * sizeof *row);
}

/* ---- Sums per channel, in rows 0 and 1, around a centre in row 2 ---- */

/* Adds `count` periods, each `length` long, and goes to the rows only once for them all. */
typedef void period_sums(const lk_cpu_call *call, const room *own, size_t start, size_t length,
                         size_t count);

LK_INLINE void sum_periods(const lk_cpu_call *call, const room *own, period_sums *add_period) {
  const norm *kernel = norm_of(call);
  lk_range span = span_of(call);
  size_t run = PERIODS_PER_RUN * kernel->period;
  repeat_channels(kernel, own->rows[2]);
  memset(own->totals[0], 0, 2 * kernel->pitch * sizeof(double));
  for (size_t begin = span.begin; begin < span.end; begin += run) {
    memset(own->rows[0], 0, 2 * kernel->pitch * sizeof(float));
    size_t end = LK_MIN(span.end, begin + run);
    size_t start = begin;
    for (; start + PERIODS_AT_ONCE * kernel->period <= end;
         start += PERIODS_AT_ONCE * kernel->period)
      add_period(call, own, start, kernel->period, PERIODS_AT_ONCE);
    for (; start < end; start += kernel->period)
      add_period(call, own, start, LK_MIN(kernel->period, end - start), 1);
    for (size_t i = 0; i < 2 * kernel->pitch; i++)
      own->totals[0][i] += own->rows[0][i];
  }
}

/* Adds up all parts and repeats into `sums`: the channels of row 0, and then those of row 1. */
static void collect_sums(const lk_cpu_call *call, double *sums) {
  const norm *kernel = norm_of(call);
  memset(sums, 0, 2 * kernel->channels * sizeof *sums);
  for (int part = 0; part < kernel->cpu.parts; part++) {
    room other = room_of(call, part);
    for (size_t row = 0; row < 2; row++)
      for (size_t start = 0; start < kernel->period; start += kernel->channels)
        for (size_t c = 0; c < kernel->channels; c++)
          sums[row * kernel->channels + c] += other.totals[row][start + c];
  }
}

/* ---- channel_moments(x), centred on the first pixel ---- */

static inline void add_moments(const lk_cpu_call *call, const room *own, size_t start,
                               size_t length, size_t count) {
  lk_floats x = lk_skip(lk_operand(call, 0), (int64_t)start);
  lk_floats sums = lk_fp32(own->rows[0]);
  lk_floats squares = lk_fp32(own->rows[1]);
  lk_floats centre = lk_fp32(own->rows[2]);
  size_t ahead = 2 * count * length;
  LK_EACH_VECTOR(length, {
    lk_real sum = lk_load(sums, i, n);
    lk_real square = lk_load(squares, i, n);
    for (size_t k = 0; k < count; k++) {
      lk_fetch_early(x, k * length + i + ahead);
      lk_real centred = lk_load(x, k * length + i, n) - lk_load(centre, i, n);
      sum += centred;
      square += centred * centred;
    }
    lk_store(sums, i, n, sum);
    lk_store(squares, i, n, square);
  });
}

static lk_status run_moments(const lk_cpu_call *call) {
  room own = room_of(call, call->part);
  lk_floats x = lk_operand(call, 0);
  LK_EACH_VECTOR(norm_of(call)->channels, lk_store(lk_fp32(own.rows[2]), i, n, lk_load(x, i, n)));
  sum_periods(call, &own, add_moments);
  return LK_OK;
}

static void finish_moments(const lk_cpu_call *call) {
  size_t channels = norm_of(call)->channels;
  size_t pixels = norm_of(call)->elements / channels;
  double *moments = call->operands[1];
  const float *centres = room_of(call, 0).rows[2];
  collect_sums(call, moments);
  for (size_t c = 0; c < channels; c++)
    lk_uncentre(centres[c], (double)pixels, &moments[c], &moments[channels + c]);
  moments[2 * channels] = (double)pixels;
}

/* ---- batch_statistics ---- */

static lk_status run_statistics(const lk_cpu_call *call) {
  enum { MOMENTS, OLD_MEAN, OLD_VAR, STATISTICS, NEW_MEAN, NEW_VAR };
  size_t channels = norm_of(call)->channels;
  float *const *vectors = (float *const *)call->operands;
  for (size_t c = 0; c < channels; c++) {
    lk_channel_statistics channel =
        lk_channel_statistics_of(lk_norm_rule_of(&call->kernel->attrs), call->operands[MOMENTS],
                                 channels, c, vectors[OLD_MEAN][c], vectors[OLD_VAR][c]);
    vectors[STATISTICS][c] = (float)channel.mean;
    vectors[STATISTICS][channels + c] = (float)channel.inverse_deviation;
    vectors[STATISTICS][2 * channels] = (float)channel.inverse_count;
    vectors[NEW_MEAN][c] = (float)channel.running_mean;
    vectors[NEW_VAR][c] = (float)channel.running_var;
  }
  return LK_OK;
}

/* ---- normalize: y = x * factor + shift ---- */

LK_INLINE void normalize(const lk_cpu_call *call, bool all_bf16) {
  enum { X, STATISTICS, SCALE, BIAS, RESIDUAL, Y };
  const norm *kernel = norm_of(call);
  float *const *vectors = (float *const *)call->operands;
  room own = room_of(call, call->part);
  for (size_t c = 0; c < kernel->channels; c++) {
    own.rows[0][c] = vectors[SCALE][c] * vectors[STATISTICS][kernel->channels + c];
    own.rows[1][c] = vectors[BIAS][c] - vectors[STATISTICS][c] * own.rows[0][c];
  }
  repeat_channels(kernel, own.rows[0]);
  repeat_channels(kernel, own.rows[1]);

  lk_floats x = image_at(call, X, all_bf16);
  lk_floats residual = image_at(call, RESIDUAL, all_bf16);
  lk_floats y = image_at(call, Y, all_bf16);
  lk_real floor = lk_splat(kernel->cpu.attrs.relu ? 0 : -INFINITY);
  lk_range span = span_of(call);
  for (size_t start = span.begin; start < span.end; start += kernel->period) {
    LK_EACH_VECTOR(LK_MIN(kernel->period, span.end - start), {
      lk_real value = lk_load(x, start + i, n) * lk_load(lk_fp32(own.rows[0]), i, n) +
                      lk_load(lk_fp32(own.rows[1]), i, n);
      if (residual.data) value += lk_load(residual, start + i, n);
      lk_fetch_early(x, start + i + AHEAD);
      lk_fetch_early(y, start + i + AHEAD);
      if (residual.data) lk_fetch_early(residual, start + i + AHEAD);
      lk_store(y, start + i, n, lk_larger(floor, value));
    });
  }
}

static lk_status run_normalize(const lk_cpu_call *call) {
  if (norm_of(call)->all_bf16) normalize(call, true);
  if (!norm_of(call)->all_bf16) normalize(call, false);
  return LK_OK;
}

/* ---- normalize_sums, centred on the mean ---- */

enum { SUMS_DY, SUMS_X, SUMS_STATISTICS, SUMS_Y, SUMS_PASSED, SUMS_OUT, SUMS_DSCALE, SUMS_DBIAS };

LK_INLINE void add_gradient_sums(const lk_cpu_call *call, const room *own, size_t start,
                                 size_t length, size_t count, bool all_bf16) {
  lk_floats dy = image_at(call, SUMS_DY, all_bf16);
  lk_floats x = image_at(call, SUMS_X, all_bf16);
  lk_floats y = image_at(call, SUMS_Y, all_bf16);
  lk_floats passed = image_at(call, SUMS_PASSED, all_bf16);
  lk_floats sums = lk_fp32(own->rows[0]);
  lk_floats products = lk_fp32(own->rows[1]);
  lk_floats mean = lk_fp32(own->rows[2]);
  size_t ahead = 2 * count * length;
  LK_EACH_VECTOR(length, {
    lk_real sum = lk_load(sums, i, n);
    lk_real product = lk_load(products, i, n);
    lk_real centre = lk_load(mean, i, n);
    for (size_t k = 0; k < count; k++) {
      size_t at = start + k * length + i;
      lk_fetch_early(dy, at + ahead);
      lk_fetch_early(x, at + ahead);
      lk_real gradient = lk_load(dy, at, n);
      /* Before the store, for which it would wait if their addresses end alike. */
      lk_real centred = lk_load(x, at, n) - centre;
      if (y.data) {
        lk_fetch_early(y, at + ahead);
        gradient = lk_real_relu_grad(lk_load(y, at, n), gradient);
        lk_store(passed, at, n, gradient);
      }
      sum += gradient;
      product += gradient * centred;
    }
    lk_store(sums, i, n, sum);
    lk_store(products, i, n, product);
  });
}

static inline void add_bf16_gradient_sums(const lk_cpu_call *call, const room *own, size_t start,
                                          size_t length, size_t count) {
  add_gradient_sums(call, own, start, length, count, true);
}

static inline void add_any_gradient_sums(const lk_cpu_call *call, const room *own, size_t start,
                                         size_t length, size_t count) {
  add_gradient_sums(call, own, start, length, count, false);
}

static lk_status run_sums(const lk_cpu_call *call) {
  room own = room_of(call, call->part);
  memcpy(own.rows[2], call->operands[SUMS_STATISTICS], norm_of(call)->channels * sizeof(float));
  if (norm_of(call)->all_bf16) sum_periods(call, &own, add_bf16_gradient_sums);
  if (!norm_of(call)->all_bf16) sum_periods(call, &own, add_any_gradient_sums);
  return LK_OK;
}

static void finish_sums(const lk_cpu_call *call) {
  size_t channels = norm_of(call)->channels;
  float *const *vectors = (float *const *)call->operands;
  double *sums = call->operands[SUMS_OUT];
  collect_sums(call, sums);
  for (size_t c = 0; c < channels; c++) {
    sums[channels + c] *= vectors[SUMS_STATISTICS][channels + c];
    vectors[SUMS_DBIAS][c] = (float)sums[c];
    vectors[SUMS_DSCALE][c] = (float)sums[channels + c];
  }
}

/* ---- normalize_grad: dx = dy * factor + x * slope + shift ---- */

LK_INLINE void differentiate(const lk_cpu_call *call, bool all_bf16) {
  enum { DY, X, STATISTICS, SCALE, SUMS, DX };
  const norm *kernel = norm_of(call);
  size_t channels = kernel->channels;
  const float *statistics = call->operands[STATISTICS];
  const float *scale = call->operands[SCALE];
  const double *sums = call->operands[SUMS];
  room own = room_of(call, call->part);
  for (size_t c = 0; c < channels; c++) {
    lk_channel_gradient channel = lk_channel_gradient_of(statistics, scale, sums, channels, c);
    own.rows[0][c] = channel.factor;
    own.rows[1][c] = channel.slope;
    own.rows[2][c] = channel.shift;
  }
  for (int row = 0; row < ROWS_OF_ROOM; row++)
    repeat_channels(kernel, own.rows[row]);

  lk_floats dy = image_at(call, DY, all_bf16);
  lk_floats x = image_at(call, X, all_bf16);
  lk_floats dx = image_at(call, DX, all_bf16);
  lk_range span = span_of(call);
  for (size_t start = span.begin; start < span.end; start += kernel->period) {
    LK_EACH_VECTOR(LK_MIN(kernel->period, span.end - start), {
      lk_real shared = lk_load(x, start + i, n) * lk_load(lk_fp32(own.rows[1]), i, n) +
                       lk_load(lk_fp32(own.rows[2]), i, n);
      lk_fetch_early(x, start + i + AHEAD);
      lk_fetch_early(dy, start + i + AHEAD);
      lk_store(dx, start + i, n,
               lk_load(dy, start + i, n) * lk_load(lk_fp32(own.rows[0]), i, n) + shared);
    });
  }
}

static lk_status run_gradient(const lk_cpu_call *call) {
  if (norm_of(call)->all_bf16) differentiate(call, true);
  if (!norm_of(call)->all_bf16) differentiate(call, false);
  return LK_OK;
}

/* The images are the operands that are shaped like the first. */
static bool has_only_bf16_images(const lk_cpu_request *request, const lk_shape *shape) {
  for (int i = 0; i < request->node->input_count + request->node->output_count; i++) {
    const lk_type *type = &lk_operand_info(request, i)->type;
    if (lk_shape_equal(&type->shape, shape) && type->dtype != LK_BF16) return false;
  }
  return true;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  norm *kernel = (norm *)cpu;
  const lk_op_def *op = request->node->op;
  const lk_shape *shape = &lk_operand_info(request, 0)->type.shape;
  kernel->channels = (size_t)shape->dims[1];
  kernel->elements = lk_elements(shape);
  kernel->all_bf16 = has_only_bf16_images(request, shape);
  kernel->period = kernel->channels;
  while (kernel->channels < MIN_PERIOD &&
         (kernel->period < MIN_PERIOD || kernel->period % LK_LANES))
    kernel->period += kernel->channels;
  /* The extra vector keeps the rows from lying a multiple of 4 KiB apart. */
  kernel->pitch = lk_round_up(kernel->period, LK_LANES) + LK_LANES;

  cpu->run = op == &lk_op_normalize ? run_normalize : run_gradient;
  if (op == &lk_op_channel_moments) {
    cpu->run = run_moments;
    cpu->finish = finish_moments;
  } else if (op == &lk_op_normalize_sums) {
    cpu->run = run_sums;
    cpu->finish = finish_sums;
  }
  lk_cpu_split(request, cpu, kernel->elements,
               kernel->pitch * (2 * sizeof(double) + ROWS_OF_ROOM * sizeof(float)));
  return LK_OK;
}

static lk_status prepare_statistics(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  ((norm *)cpu)->channels = lk_elements(&lk_operand_info(request, 1)->type.shape);
  cpu->run = run_statistics;
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_batch_norm_entries) = {
    {&lk_op_channel_moments, prepare, sizeof(norm), LK_BIT(1)},
    {&lk_op_batch_statistics, prepare_statistics, sizeof(norm), LK_BIT(0)},
    {&lk_op_normalize, prepare, sizeof(norm), 0},
    {&lk_op_normalize_sums, prepare, sizeof(norm), LK_BIT(SUMS_OUT)},
    {&lk_op_normalize_grad, prepare, sizeof(norm), LK_BIT(4)},
    {0},
};
