/* Convolution and its input gradient by minimal filtering. The threads first transform the filter
 * together. Each then takes its tiles in chunks whose points stay in the second-level cache. */
#include "ops/cpu/vector/tally.h"
#include "ops/cpu/vector/transpose.h"
#include "ops/cpu/vector/winograd_points.h"

enum { SOURCE, FILTER };
enum { CHUNK_BYTES = 384 << 10, CACHED_FILTER_BYTES = 256 << 10, LINE = 64 };

typedef struct image_conv {
  lk_cpu_kernel cpu;
  lk_conv_tiling tiling;
  bool is_transposed;
  int bias, addend, out;
  size_t depth, words;       /* A group's source channels. */
  size_t vectors, per_group; /* Of target channels. */
  size_t vector_pitch;       /* Of the filter's points, which lie as [vector][point][word]. */
  size_t chunk, tile_pitch;  /* A chunk's points lie as [tile][point][channel]; in bytes. */
} image_conv;

static const image_conv *conv_of(const lk_cpu_call *call) {
  return (const image_conv *)call->kernel;
}

/* They follow the room of the parts. */
static lk_real *filter_points(const lk_cpu_call *call) {
  return lk_part_room(call, call->kernel->parts);
}

/* ---- The filter ---- */

/* The points of the filters between a source channel and a vector of target channels. */
LK_INLINE void load_filter(const image_conv *kernel, const lk_scheme *scheme, lk_floats filter,
                           size_t vector, size_t channel, bool is_merged, lk_square out) {
  size_t output = vector * LK_LANES;
  size_t input = channel;
  size_t output_step = !kernel->is_transposed;
  if (kernel->is_transposed) {
    output = vector / kernel->per_group * kernel->depth + channel;
    input = vector % kernel->per_group * LK_LANES;
  }
  lk_real taps[LK_FILTER_AREA + LK_LANES];
  LK_UNROLLED
  for (size_t tap = 0; tap < LK_FILTER_AREA; tap += LK_LANES) {
    LK_UNROLLED
    for (size_t lane = 0; lane < LK_LANES; lane++) {
      int64_t first = lk_taps_between(&kernel->tiling, output + lane * output_step,
                                      input + lane * (1 - output_step), is_merged);
      size_t count = LK_MIN(LK_FILTER_AREA - tap, LK_LANES);
      taps[tap + lane] =
          is_merged && first < 0 ? lk_splat(0) : lk_load(filter, (size_t)first + tap, count);
    }
    lk_transpose_square(taps + tap);
  }
  LK_EACH_CELL(LK_TAPS, LK_TAPS, {
    size_t tap = y * LK_TAPS + x;
    out[y][x] = kernel->is_transposed ? taps[LK_FILTER_AREA - 1 - tap] : taps[tap];
  })
  lk_to_points(&scheme->filter, scheme->points, out);
}

LK_INLINE void transform_filter_by(const lk_cpu_call *call, const lk_scheme *scheme, bool is_bf16) {
  const image_conv kernel = *conv_of(call);
  const size_t per_word = is_bf16 ? 2 : 1;
  lk_floats filter = {call->operands[FILTER], is_bf16};
  lk_range vectors = lk_part_of(call, kernel.vectors);
  for (size_t vector = vectors.begin; vector < vectors.end; vector++) {
    lk_real *to = filter_points(call) + vector * kernel.vector_pitch;
    for (size_t word = 0; word < kernel.words; word++) {
      lk_square points[2];
      for (size_t i = 0; i < per_word; i++) {
        size_t channel = word * per_word + i;
        if (kernel.tiling.is_merged)
          load_filter(&kernel, scheme, filter, vector, channel, true, points[i]);
        if (!kernel.tiling.is_merged)
          load_filter(&kernel, scheme, filter, vector, channel, false, points[i]);
      }
      LK_EACH_CELL(scheme->points, scheme->points, {
        to[(y * scheme->points + x) * (kernel.words + 1) + word] =
            lk_as_words(points[0][y][x], points[per_word - 1][y][x], is_bf16);
      })
    }
  }
}

/* Both schemes of stride 2 transform the filter alike. */
static lk_status transform_filter(const lk_cpu_call *call) {
  bool is_bf16 = call->kernel->is_bf16[FILTER];
  if (conv_of(call)->tiling.scheme == LK_UNIT_STRIDE) {
    LK_BY_PRECISION(is_bf16, transform_filter_by, call, &lk_schemes[LK_UNIT_STRIDE]);
  } else {
    LK_BY_PRECISION(is_bf16, transform_filter_by, call, &lk_schemes[LK_STRIDED]);
  }
  return LK_OK;
}

/* ---- The images ---- */

LK_INLINE void transform_sources(const lk_cpu_call *call, const lk_scheme *scheme, lk_range tiles,
                                 lk_range channels, bool is_bf16) {
  const image_conv kernel = *conv_of(call);
  const size_t size = is_bf16 ? 2 : 4;
  lk_point_maker maker = {.transform = &scheme->source,
                          .points = scheme->points,
                          .step = scheme->source_step,
                          .image = &kernel.tiling.source,
                          .from = {call->operands[SOURCE], is_bf16},
                          .tile_pitch = kernel.tile_pitch,
                          .vector_pitch = LK_LANES * size,
                          .point_pitch = kernel.depth * size};
  char *room = lk_part_room(call, call->part);
  lk_make_points(&kernel.tiling, &maker, tiles, channels, room);
  /* The products take whole strips, and what the room held before might be slow to multiply. */
  size_t count = lk_range_size(tiles);
  if (count % LK_POINT_ROWS)
    memset(room + count * kernel.tile_pitch, 0,
           (LK_POINT_ROWS - count % LK_POINT_ROWS) * kernel.tile_pitch);
}

/* Stores a vector of channels for a run, whose sums start at row `first` of the strip. */
LK_INLINE void store_run(const lk_cpu_call *call, const lk_scheme *scheme, lk_point_sums *sums,
                         const int64_t *lines, lk_run run, size_t first, size_t column,
                         size_t channel, bool is_bf16) {
  const image_conv *kernel = conv_of(call);
  const lk_tiled_image target = kernel->tiling.target;
  const size_t size = scheme->target.size;
  lk_floats addend = {kernel->addend ? call->operands[kernel->addend] : NULL, is_bf16};
  lk_floats out = {call->operands[kernel->out], is_bf16};
  lk_real bias = kernel->bias ? lk_load(lk_fp32(call->operands[kernel->bias]), channel, LK_LANES)
                              : lk_splat(0);
  size_t ahead = size * (size_t)target.sizes[1] * target.channels;
  for (size_t tile = 0; tile < run.count; tile++) {
    size_t left = (size_t)target.origin[1] + (run.column + tile) * size;
    lk_square cells;
    lk_finish_sums(&scheme->target, scheme->points, sums, first + tile, column, cells);
    LK_EACH_CELL(size, size, {
      if (lines[y] < 0 || left + x >= (size_t)target.sizes[1]) continue;
      size_t place = (size_t)lines[y] + (left + x) * target.channels + channel;
      if (addend.data) cells[y][x] += lk_load(addend, place, LK_LANES);
      lk_store(out, place, LK_LANES, cells[y][x] + bias);
      lk_fetch_early(out, place + ahead);
    })
  }
}

LK_INLINE void store_strip(const lk_cpu_call *call, const lk_scheme *scheme, lk_point_sums *sums,
                           lk_range tiles, lk_range vectors, bool is_bf16) {
  const lk_conv_tiling *tiling = &conv_of(call)->tiling;
  for (size_t done = 0; done < lk_range_size(tiles);) {
    lk_run run = lk_run_from(tiling, (lk_range){tiles.begin + done, tiles.end});
    int64_t lines[LK_MOST_POINTS];
    lk_locate_lines(tiling, &tiling->target, run.row, scheme->target.size, scheme->target.size,
                    lines);
    for (size_t vector = vectors.begin; vector < vectors.end; vector++)
      store_run(call, scheme, sums, lines, run, done, vector - vectors.begin, vector * LK_LANES,
                is_bf16);
    done += run.count;
  }
}

/* For the strip of tiles from `row` of the chunk on, and for vectors of one group. */
static __attribute__((noinline)) void multiply_strip(const lk_cpu_call *call, size_t row,
                                                     lk_range vectors, lk_point_sums *out) {
  const image_conv *kernel = conv_of(call);
  bool is_bf16 = kernel->cpu.is_bf16[SOURCE];
  size_t points = lk_schemes[kernel->tiling.scheme].points;

  lk_point_factors factors = {.a =
                                  (char *)lk_part_room(call, call->part) + row * kernel->tile_pitch,
                              .row_pitch = kernel->tile_pitch,
                              .a_word_pitch = sizeof(float),
                              .a_point_pitch = kernel->words * sizeof(float),
                              .b = filter_points(call) + vectors.begin * kernel->vector_pitch,
                              .vector_pitch = kernel->vector_pitch,
                              .b_point_pitch = kernel->words + 1,
                              .words = kernel->words};
  LK_BY_PRECISION(is_bf16, lk_multiply_points, factors, points * points, lk_range_size(vectors),
                  out);
}

/* How many of a convolution's output pixels the whole rows of tiles before `tile` have. */
static size_t pixels_before(const lk_conv_tiling *tiling, size_t tile) {
  size_t row = tile / tiling->across;
  size_t line = row / tiling->down * (size_t)tiling->target.sizes[0] +
                row % tiling->down * lk_schemes[tiling->scheme].target.size;
  return line * (size_t)tiling->target.sizes[1];
}

static void tally_group(const lk_cpu_call *call, lk_group group, lk_range pixels, double *totals) {
  const image_conv *kernel = conv_of(call);
  size_t channels = kernel->tiling.target.channels;
  size_t first = group.vectors.begin * LK_LANES;
  lk_tally(totals + first,
           lk_skip(lk_operand(call, kernel->out), (int64_t)(pixels.begin * channels + first)),
           channels, lk_range_size(pixels), lk_range_size(group.vectors) * LK_LANES);
}

LK_INLINE void convolve_group(const lk_cpu_call *call, const lk_scheme *scheme, lk_group group,
                              double *totals, bool is_bf16) {
  const image_conv *kernel = conv_of(call);
  lk_range tiles = lk_tiles_of_part(&kernel->tiling, call->part);
  lk_point_sums sums[LK_MOST_POINTS * LK_MOST_POINTS];
  lk_range waiting = {totals ? pixels_before(&kernel->tiling, tiles.begin) : 0};
  for (size_t first = tiles.begin; first < tiles.end; first += kernel->chunk) {
    lk_range chunk = lk_up_to(first, kernel->chunk, tiles.end);
    transform_sources(call, scheme, chunk, group.sources, is_bf16);
    for (lk_range block = group.vectors; block.begin < group.vectors.end; block.begin = block.end) {
      block.end = block.begin + lk_next_width(group.vectors.end - block.begin);
      for (size_t strip = chunk.begin; strip < chunk.end; strip += LK_POINT_ROWS) {
        multiply_strip(call, strip - first, block, sums);
        LK_BY_PRECISION(kernel->cpu.is_bf16[kernel->out], store_strip, call, scheme, sums,
                        lk_up_to(strip, LK_POINT_ROWS, chunk.end), block);
      }
    }
    if (!totals) continue;
    waiting.end = pixels_before(&kernel->tiling, chunk.end);
    if (chunk.end < tiles.end && 2 * lk_range_size(waiting) <= LK_TALLY_PIXELS) continue;
    tally_group(call, group, waiting, totals);
    waiting.begin = waiting.end;
  }
}

static lk_status convolve(const lk_cpu_call *call) {
  const lk_conv_tiling *tiling = &conv_of(call)->tiling;
  bool is_bf16 = call->kernel->is_bf16[SOURCE];
  double *totals = lk_start_tally(call);
  for (lk_range left = lk_vectors_of_part(tiling, call->part); left.begin < left.end;) {
    lk_group group = lk_first_group(tiling, left);
    if (tiling->scheme == LK_UNIT_STRIDE) {
      LK_BY_PRECISION(is_bf16, convolve_group, call, &lk_schemes[LK_UNIT_STRIDE], group, totals);
    } else if (tiling->scheme == LK_STRIDED) {
      LK_BY_PRECISION(is_bf16, convolve_group, call, &lk_schemes[LK_STRIDED], group, totals);
    } else {
      LK_BY_PRECISION(is_bf16, convolve_group, call, &lk_schemes[LK_SPREADING], group, totals);
    }
    left.begin = group.vectors.end;
  }
  return LK_OK;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  image_conv *kernel = (image_conv *)cpu;
  const lk_node *node = request->node;
  const lk_conv_tiling *tiling = &kernel->tiling;
  if (!lk_tile_convolution(request, cpu, &kernel->tiling)) return lk_no_kernel();
  /* A part tallies whole rows of tiles. */
  if (node->op == &lk_op_conv_with_moments && tiling->rows % tiling->tile_parts)
    return lk_no_kernel();
  kernel->is_transposed = node->op == &lk_op_conv_input_grad;
  kernel->bias = lk_if_present(node, node->op->bias_input);
  kernel->addend = lk_if_present(node, node->op->addend_input);
  kernel->out = node->input_count;

  kernel->depth = tiling->source.channels / tiling->groups;
  kernel->words = lk_words_in(kernel->depth, cpu->is_bf16[SOURCE]);
  kernel->vectors = tiling->target.channels / LK_LANES;
  kernel->per_group = kernel->vectors / tiling->groups;

  /* The spare vector and line spread the points over the cache's sets. */
  size_t points = lk_schemes[tiling->scheme].points * lk_schemes[tiling->scheme].points;
  kernel->vector_pitch = points * (kernel->words + 1);
  kernel->tile_pitch = points * kernel->words * sizeof(float) + LINE;
  size_t filter_bytes = kernel->vectors * kernel->vector_pitch * sizeof(lk_real);
  bool is_cached = filter_bytes / tiling->groups <= CACHED_FILTER_BYTES;
  size_t chunk = is_cached ? 1 : CHUNK_BYTES / kernel->tile_pitch;
  kernel->chunk = lk_round_up(LK_MAX(chunk, 1), LK_POINT_ROWS);
  cpu->part_bytes = lk_round_up(kernel->chunk * kernel->tile_pitch, LK_ALIGNMENT);
  cpu->base.workspace_bytes = (size_t)cpu->parts * cpu->part_bytes + filter_bytes;
  cpu->run = transform_filter;
  cpu->run_next = convolve;
  lk_prepare_tally(request, cpu);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_winograd_image_entries) = {
    {&lk_op_conv, prepare, sizeof(image_conv), 0},
    {&lk_op_conv_with_moments, prepare, sizeof(image_conv), LK_BIT(LK_MOMENTS_OPERAND)},
    {&lk_op_conv_input_grad, prepare, sizeof(image_conv), 0},
    {0},
};
