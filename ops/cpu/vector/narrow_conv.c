/* Convolutions whose groups are one channel wide, or a few, and so give a product nothing to sum
 * over. Each lane of a vector is a channel. A band of one image is first copied to a plane of fp32
 * vectors with its padding, so that every tap is one load at a fixed offset.
 *
 * In a group of several channels, lane c needs the others too. So the plane holds each pixel once
 * per channel of a group, with lane c ^ turn in place of lane c, and each turn is a tap of its own.
 */
#include "ops/cpu/vector/conv_axis.h"
#include "ops/cpu/vector/tally.h"
#include "ops/cpu/vector/winograd.h"

#include <stdlib.h>

enum { CELLS_AT_ONCE = 8, TAPS_AT_ONCE = 9, WIDEST_GROUP = 8 };
enum { PLANE_VECTORS = 384, LEAST_BAND = 4 };

typedef struct tap {
  size_t offset; /* In the plane. */
  size_t place;  /* In one channel's filter of [height, width]. */
  size_t turn;
} tap;

/* From the start of the plane, and from the band's first result of the same phase. */
typedef struct cell {
  size_t corner, target;
} cell;

typedef struct narrow_conv {
  lk_cpu_kernel cpu;
  bool is_transposed;
  int source, bias, addend, out; /* Operands. Only `source` may be 0 and present. */
  size_t samples, channels, blocks, group, area;
  lk_conv_axis rows, columns;
  size_t band, bands, pitch, plane_vectors;
  cell *cells; /* A band of them for each phase of the columns. */
  size_t tap_count;
  tap *taps; /* Sorted by phase. */
  size_t phase_ends[LK_LONGEST_NARROW_STRIDE * LK_LONGEST_NARROW_STRIDE +
                    1]; /* In `taps`, after a 0. */
} narrow_conv;

/* One block of channels, in one band of cells' rows of one sample. */
typedef struct piece {
  size_t sample, channel, lanes;
  lk_range cells;
} piece;

static const narrow_conv *conv_of(const lk_cpu_call *call) {
  return (const narrow_conv *)call->kernel;
}

static lk_range own_pieces(const lk_cpu_call *call) {
  const narrow_conv *kernel = conv_of(call);
  return lk_part_of(call, kernel->samples * kernel->bands * kernel->blocks);
}

static piece piece_at(const narrow_conv *kernel, size_t number) {
  size_t channel = number % kernel->blocks * LK_LANES;
  size_t first = number / kernel->blocks % kernel->bands * kernel->band;
  return (piece){number / kernel->blocks / kernel->bands,
                 channel,
                 LK_MIN(kernel->channels - channel, LK_LANES),
                 {first, LK_MIN(first + kernel->band, (size_t)kernel->rows.cells)}};
}

/* Where a piece starts in an operand that is shaped like the convolution's output. */
static lk_floats first_cell(const lk_cpu_call *call, int operand, const piece *own) {
  const narrow_conv *kernel = conv_of(call);
  size_t row = own->sample * (size_t)kernel->rows.cells + own->cells.begin;
  size_t pixel = row * (size_t)kernel->columns.cells;
  return lk_skip(lk_operand(call, operand), (int64_t)(pixel * kernel->channels + own->channel));
}

/* A part's room has a vector per block and tap, and then the plane. */
static lk_real *filter_of(const lk_cpu_call *call, int part, size_t channel) {
  return (lk_real *)lk_part_room(call, part) + channel / LK_LANES * conv_of(call)->tap_count;
}

static lk_real *plane_of(const lk_cpu_call *call) {
  return filter_of(call, call->part, conv_of(call)->blocks * LK_LANES);
}

LK_INLINE lk_real turned(lk_real values, size_t turn) {
  lk_bits from = lk_lane_numbers() ^ (uint32_t)turn;
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)from, values);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(values, (__m256i)from);
#else
  return (lk_real){values[from[0]], values[from[1]], values[from[2]], values[from[3]]};
#endif
}

/* The same pixels of the next band are `ahead` elements further on. */
LK_INLINE void copy_pixels(lk_real *to, lk_floats from, size_t count, size_t stride, size_t lanes,
                           size_t group, size_t ahead) {
  for (size_t i = 0; i < count; i++) {
    lk_fetch_early(from, i * stride + ahead);
    lk_real pixel = lk_load(from, i * stride, lanes);
    *to++ = pixel;
    for (size_t turn = 1; turn < group; turn++)
      *to++ = turned(pixel, turn);
  }
}

static void fill_plane(const lk_cpu_call *call, const piece *own) {
  const narrow_conv *kernel = conv_of(call);
  const lk_conv_axis *rows = &kernel->rows;
  const lk_conv_axis *columns = &kernel->columns;
  int64_t width = (int64_t)(kernel->pitch / kernel->group);
  int64_t begin = LK_MIN(LK_MAX(-columns->origin, 0), width);
  int64_t end = LK_MAX(LK_MIN(columns->source - columns->origin, width), begin);
  int64_t top = rows->origin + (int64_t)own->cells.begin * rows->step;
  int64_t bottom = top + (int64_t)(lk_range_size(own->cells) - 1) * rows->step + rows->reach;
  size_t ahead = kernel->band * (size_t)(rows->step * columns->source) * kernel->channels;
  lk_real *line = plane_of(call);
  for (int64_t row = top; row < bottom; row++, line += kernel->pitch) {
    size_t count = row >= 0 && row < rows->source ? (size_t)(end - begin) : 0;
    lk_real *first = line + (size_t)begin * kernel->group;
    for (lk_real *zero = line; zero < first; zero++)
      *zero = lk_splat(0);
    for (lk_real *zero = first + count * kernel->group; zero < line + kernel->pitch; zero++)
      *zero = lk_splat(0);
    if (count == 0) continue;
    int64_t pixel =
        ((int64_t)own->sample * rows->source + row) * columns->source + columns->origin + begin;
    lk_floats from = lk_skip(lk_operand(call, kernel->source),
                             pixel * (int64_t)kernel->channels + (int64_t)own->channel);
    if (own->lanes == LK_LANES && kernel->group == 1) {
      copy_pixels(first, from, count, kernel->channels, LK_LANES, 1, ahead);
    } else {
      copy_pixels(first, from, count, kernel->channels, own->lanes, kernel->group, ahead);
    }
  }
}

/* Where the whole filter has the weight by which `own` joins an output channel to an input one. */
static size_t weight_place(const narrow_conv *kernel, size_t channel, const tap *own) {
  size_t other = channel ^ own->turn;
  size_t out = kernel->is_transposed ? other : channel;
  size_t in = (kernel->is_transposed ? channel : other) & (kernel->group - 1);
  return (out * kernel->group + in) * kernel->area + own->place;
}

/* ---- The convolution, and the input's gradient ---- */

static lk_status pack_filter(const lk_cpu_call *call) {
  const narrow_conv *kernel = conv_of(call);
  lk_floats weights = lk_operand(call, 1);
  memset(filter_of(call, 0, 0), 0, kernel->blocks * kernel->tap_count * sizeof(lk_real));
  for (size_t channel = 0; channel < kernel->channels; channel++) {
    float *lane = (float *)filter_of(call, 0, channel) + channel % LK_LANES;
    for (size_t t = 0; t < kernel->tap_count; t++)
      lane[t * LK_LANES] =
          lk_load_one(weights, (int64_t)weight_place(kernel, channel, &kernel->taps[t]));
  }
  return LK_OK;
}

/* What the cells of one piece and phase share. */
typedef struct stencil {
  const lk_real *plane, *filter;
  const tap *taps;
  size_t tap_count, ahead;
  lk_real bias;
  lk_floats addend, out;
} stencil;

/* Sums CELLS_AT_ONCE cells side by side, and stores the first `count`. */
LK_INLINE void sum_cells(const stencil *job, const cell *cells, size_t count, size_t lanes) {
  const lk_real *corners[CELLS_AT_ONCE];
  lk_real sums[CELLS_AT_ONCE];
  LK_UNROLLED
  for (size_t i = 0; i < CELLS_AT_ONCE; i++) {
    corners[i] = job->plane + cells[i < count ? i : 0].corner;
    sums[i] = job->bias;
  }
  for (size_t t = 0; t < job->tap_count; t++) {
    size_t offset = job->taps[t].offset;
    LK_UNROLLED
    for (size_t i = 0; i < CELLS_AT_ONCE; i++)
      sums[i] += job->filter[t] * corners[i][offset];
  }
  LK_UNROLLED
  for (size_t i = 0; i < CELLS_AT_ONCE; i++) {
    if (i == count) break;
    if (job->addend.data) sums[i] += lk_load(job->addend, cells[i].target, lanes);
    lk_fetch_early(job->out, cells[i].target + job->ahead);
    lk_store(job->out, cells[i].target, lanes, sums[i]);
  }
}

static void sum_phase(const lk_cpu_call *call, const piece *own, int64_t phase) {
  const narrow_conv *kernel = conv_of(call);
  const lk_conv_axis *rows = &kernel->rows;
  const lk_conv_axis *columns = &kernel->columns;
  int64_t down = phase / columns->phases;
  int64_t right = phase % columns->phases;
  size_t height =
      lk_range_size(lk_overlap(own->cells, (lk_range){0, (size_t)lk_cells_in_phase(rows, down)}));
  size_t count = height * (size_t)lk_cells_in_phase(columns, right);
  int64_t row =
      (int64_t)own->sample * rows->target + (int64_t)own->cells.begin * rows->phases + down;
  int64_t start =
      (row * columns->target + right) * (int64_t)kernel->channels + (int64_t)own->channel;
  size_t first_tap = kernel->phase_ends[phase];
  stencil job = {plane_of(call),
                 filter_of(call, 0, own->channel) + first_tap,
                 kernel->taps + first_tap,
                 kernel->phase_ends[phase + 1] - first_tap,
                 kernel->band * (size_t)(rows->phases * columns->target) * kernel->channels,
                 .out = lk_skip(lk_operand(call, kernel->out), start)};
  if (kernel->bias) job.bias = lk_load(lk_operand(call, kernel->bias), own->channel, own->lanes);
  if (kernel->addend) job.addend = lk_skip(lk_operand(call, kernel->addend), start);
  const cell *cells = kernel->cells + (size_t)right * kernel->band * (size_t)columns->cells;
  size_t done = 0;
  for (; own->lanes == LK_LANES && done + CELLS_AT_ONCE <= count; done += CELLS_AT_ONCE)
    sum_cells(&job, cells + done, CELLS_AT_ONCE, LK_LANES);
  for (; done < count; done += CELLS_AT_ONCE)
    sum_cells(&job, cells + done, LK_MIN(count - done, CELLS_AT_ONCE), own->lanes);
}

static void tally_piece(const lk_cpu_call *call, const piece *own, double *totals) {
  const narrow_conv *kernel = conv_of(call);
  size_t width = (size_t)kernel->columns.cells;
  lk_tally(totals + own->channel, first_cell(call, kernel->out, own), kernel->channels,
           lk_range_size(own->cells) * width, own->lanes);
}

static lk_status run_image_op(const lk_cpu_call *call) {
  const narrow_conv *kernel = conv_of(call);
  double *totals = lk_start_tally(call);
  lk_range pieces = own_pieces(call);
  for (size_t number = pieces.begin; number < pieces.end; number++) {
    piece own = piece_at(kernel, number);
    fill_plane(call, &own);
    for (int64_t phase = 0; phase < kernel->rows.phases * kernel->columns.phases; phase++)
      sum_phase(call, &own, phase);
    if (totals) tally_piece(call, &own, totals);
  }
  return LK_OK;
}

/* ---- The filter's gradient, of which each part sums its own ---- */

static void sum_taps(const lk_cpu_call *call, const piece *own, size_t first, const lk_real *dy) {
  const narrow_conv *kernel = conv_of(call);
  const lk_real *starts[TAPS_AT_ONCE];
  lk_real sums[TAPS_AT_ONCE] = {0};
  LK_UNROLLED
  for (size_t i = 0; i < TAPS_AT_ONCE; i++)
    starts[i] = plane_of(call) + kernel->taps[LK_MIN(first + i, kernel->tap_count - 1)].offset;
  size_t step = (size_t)kernel->columns.step * kernel->group;
  size_t width = (size_t)kernel->columns.cells * step;
  for (size_t row = 0; row < lk_range_size(own->cells); row++) {
    size_t begin = row * (size_t)kernel->rows.step * kernel->pitch;
    for (size_t corner = begin; corner < begin + width; corner += step, dy++) {
      LK_UNROLLED
      for (size_t i = 0; i < TAPS_AT_ONCE; i++)
        sums[i] += *dy * starts[i][corner];
    }
  }
  lk_real *totals = filter_of(call, call->part, own->channel);
  LK_UNROLLED
  for (size_t i = 0; i < TAPS_AT_ONCE; i++)
    if (first + i < kernel->tap_count) totals[first + i] += sums[i];
}

static lk_status run_filter_grad(const lk_cpu_call *call) {
  const narrow_conv *kernel = conv_of(call);
  size_t width = (size_t)kernel->columns.cells;
  lk_real *dy = plane_of(call) + kernel->plane_vectors;
  memset(filter_of(call, call->part, 0), 0, kernel->blocks * kernel->tap_count * sizeof(lk_real));
  lk_range pieces = own_pieces(call);
  for (size_t number = pieces.begin; number < pieces.end; number++) {
    piece own = piece_at(kernel, number);
    copy_pixels(dy, first_cell(call, 0, &own), lk_range_size(own.cells) * width, kernel->channels,
                own.lanes, 1, kernel->band * width * kernel->channels);
    fill_plane(call, &own);
    for (size_t first = 0; first < kernel->tap_count; first += TAPS_AT_ONCE)
      sum_taps(call, &own, first, dy);
  }
  return LK_OK;
}

static void finish_filter_grad(const lk_cpu_call *call) {
  const narrow_conv *kernel = conv_of(call);
  lk_real *totals = filter_of(call, 0, 0);
  for (int part = 1; part < kernel->cpu.parts; part++)
    for (size_t i = 0; i < kernel->blocks * kernel->tap_count; i++)
      totals[i] += filter_of(call, part, 0)[i];
  float *gradient = call->operands[kernel->out];
  for (size_t channel = 0; channel < kernel->channels; channel++) {
    const float *lane = (float *)filter_of(call, 0, channel) + channel % LK_LANES;
    for (size_t t = 0; t < kernel->tap_count; t++)
      gradient[weight_place(kernel, channel, &kernel->taps[t])] = lane[t * LK_LANES];
  }
}

/* ---- Preparing ---- */

static void list_taps(narrow_conv *kernel) {
  int64_t width = kernel->cpu.attrs.window.size[1];
  int64_t across = kernel->columns.phases;
  for (int64_t phase = 0; phase < kernel->rows.phases * across; phase++) {
    for (size_t place = 0; place < kernel->area; place++) {
      int64_t down = lk_tap_distance(&kernel->rows, phase / across, (int64_t)place / width);
      int64_t right = lk_tap_distance(&kernel->columns, phase % across, (int64_t)place % width);
      size_t offset = (size_t)down * kernel->pitch + (size_t)right * kernel->group;
      for (size_t turn = 0; down >= 0 && right >= 0 && turn < kernel->group; turn++)
        kernel->taps[kernel->tap_count++] = (tap){offset + turn, place, turn};
    }
    kernel->phase_ends[phase + 1] = kernel->tap_count;
  }
}

static void list_cells(narrow_conv *kernel) {
  const lk_conv_axis *rows = &kernel->rows;
  const lk_conv_axis *columns = &kernel->columns;
  for (int64_t phase = 0; phase < columns->phases; phase++) {
    cell *next = kernel->cells + phase * (int64_t)kernel->band * columns->cells;
    for (int64_t y = 0; y < (int64_t)kernel->band; y++)
      for (int64_t x = 0; x < lk_cells_in_phase(columns, phase); x++)
        *next++ = (cell){
            (size_t)(y * rows->step) * kernel->pitch + (size_t)(x * columns->step) * kernel->group,
            (size_t)(y * rows->phases * columns->target + x * columns->phases) * kernel->channels};
  }
}

static void plan_bands(narrow_conv *kernel) {
  const lk_conv_axis *rows = &kernel->rows;
  const lk_conv_axis *columns = &kernel->columns;
  kernel->pitch = (size_t)((columns->cells - 1) * columns->step + columns->reach) * kernel->group;
  size_t longest = LK_MAX(PLANE_VECTORS / (kernel->pitch * (size_t)rows->step), LEAST_BAND);
  kernel->band = lk_ceil_div((size_t)rows->cells, lk_ceil_div((size_t)rows->cells, longest));
  kernel->bands = lk_ceil_div((size_t)rows->cells, kernel->band);
  kernel->plane_vectors =
      ((kernel->band - 1) * (size_t)rows->step + (size_t)rows->reach) * kernel->pitch;
}

static bool is_narrow(const lk_attrs *attrs, const lk_shape *source, const lk_shape *target) {
  int64_t group = source->dims[1] / attrs->groups;
  return attrs->groups > 1 && source->dims[1] == target->dims[1] && lk_elements(target) > 0 &&
         group <= LK_MIN((int)WIDEST_GROUP, (int)LK_LANES) && (group & (group - 1)) == 0 &&
         LK_MAX(attrs->window.stride[0], attrs->window.stride[1]) <= LK_LONGEST_NARROW_STRIDE;
}

static void release(lk_cpu_kernel *cpu) {
  free(((narrow_conv *)cpu)->taps);
  free(((narrow_conv *)cpu)->cells);
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  narrow_conv *kernel = (narrow_conv *)cpu;
  const lk_node *node = request->node;
  const lk_window *window = &cpu->attrs.window;
  bool of_filter = node->op == &lk_op_conv_filter_grad;
  kernel->is_transposed = node->op == &lk_op_conv_input_grad;
  kernel->source = of_filter;
  kernel->bias = lk_if_present(node, node->op->bias_input);
  kernel->addend = lk_if_present(node, node->op->addend_input);
  kernel->out = node->input_count;
  const lk_shape *source = &lk_operand_info(request, kernel->source)->type.shape;
  const lk_shape *target = &lk_operand_info(request, of_filter ? 0 : kernel->out)->type.shape;
  if (!is_narrow(&cpu->attrs, source, target) || lk_suits_winograd(request)) return lk_no_kernel();

  kernel->samples = (size_t)source->dims[0];
  kernel->channels = (size_t)source->dims[1];
  kernel->blocks = lk_ceil_div(kernel->channels, LK_LANES);
  kernel->group = kernel->channels / (size_t)cpu->attrs.groups;
  kernel->area = (size_t)(window->size[0] * window->size[1]);
  kernel->rows =
      lk_conv_axis_of(window, 0, source->dims[2], target->dims[2], kernel->is_transposed);
  kernel->columns =
      lk_conv_axis_of(window, 1, source->dims[3], target->dims[3], kernel->is_transposed);
  plan_bands(kernel);
  cpu->begin = of_filter ? NULL : pack_filter;
  cpu->run = of_filter ? run_filter_grad : run_image_op;
  cpu->finish = of_filter ? finish_filter_grad : NULL;
  cpu->release = release;
  kernel->taps = lk_calloc(kernel->area * kernel->group, sizeof(tap));
  kernel->cells = lk_calloc(kernel->band * (size_t)(kernel->columns.phases * kernel->columns.cells),
                            sizeof(cell));
  LK_ALLOCATED(kernel->taps && kernel->cells);
  list_taps(kernel);
  list_cells(kernel);
  size_t vectors = kernel->blocks * kernel->tap_count + kernel->plane_vectors +
                   (of_filter ? kernel->band * (size_t)kernel->columns.cells : 0);
  lk_cpu_split(request, cpu, lk_elements(target) * kernel->area, vectors * sizeof(lk_real));
  lk_prepare_tally(request, cpu);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_narrow_conv_entries) = {
    {&lk_op_conv, prepare, sizeof(narrow_conv), 0},
    {&lk_op_conv_with_moments, prepare, sizeof(narrow_conv), LK_BIT(LK_MOMENTS_OPERAND)},
    {&lk_op_conv_input_grad, prepare, sizeof(narrow_conv), 0},
    {&lk_op_conv_filter_grad, prepare, sizeof(narrow_conv), 0},
    {0},
};
