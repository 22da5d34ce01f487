/* A filter's gradient by minimal filtering. The products run over a chunk of tiles at a time, and
 * their taps add up in blocks: for one target channel, a vector of source channels per tap. At the
 * end each block is transposed, which gives the filter's own layout. */
#include "ops/cpu/vector/transpose.h"
#include "ops/cpu/vector/winograd_points.h"

enum { TARGET, SOURCE, OUT };
enum { CHUNK_WORDS = 128, BLOCK = LK_FILTER_AREA * LK_LANES };

/* A part's room holds a chunk's points as [vector][point][word], first the source's. */
typedef struct filter_conv {
  lk_cpu_kernel cpu;
  lk_conv_tiling tiling;
  size_t per_group; /* Vectors of source channels. */
  size_t chunk, point_pitch, vector_pitch;

  size_t blocks;
  size_t shares_in_output; /* 1, but merged groups have more blocks than fit there. */
} filter_conv;

static const filter_conv *conv_of(const lk_cpu_call *call) {
  return (const filter_conv *)call->kernel;
}

/* Each share of the tiles adds up after the parts' room, or in the output. */
static float *blocks_of(const lk_cpu_call *call, size_t tile_part) {
  const filter_conv *kernel = conv_of(call);
  if (tile_part < kernel->shares_in_output) return call->operands[OUT];
  return (float *)lk_part_room(call, call->kernel->parts) +
         (tile_part - kernel->shares_in_output) * kernel->blocks * BLOCK;
}

LK_INLINE void transform_tiles(const lk_cpu_call *call, const lk_scheme *scheme, int operand,
                               lk_range tiles, lk_range channels, lk_real *to, bool is_bf16) {
  const filter_conv kernel = *conv_of(call);
  bool is_source = operand == SOURCE;
  lk_point_maker maker = {.transform = is_source ? &scheme->source : &scheme->target,
                          .points = scheme->points,
                          .step = is_source ? scheme->source_step : scheme->target.size,
                          .pairs = is_bf16,
                          .image = is_source ? &kernel.tiling.source : &kernel.tiling.target,
                          .from = {call->operands[operand], is_bf16},
                          .tile_pitch = sizeof(lk_real),
                          .vector_pitch = kernel.vector_pitch * sizeof(lk_real),
                          .point_pitch = kernel.point_pitch * sizeof(lk_real)};
  lk_make_points(&kernel.tiling, &maker, tiles, channels, (char *)to);
}

static __attribute__((noinline)) void multiply_strip(const filter_conv *kernel,
                                                     const float *targets, const lk_real *sources,
                                                     size_t words, size_t width,
                                                     lk_point_sums *out) {
  size_t points = lk_schemes[kernel->tiling.scheme].points;
  lk_point_factors factors = {.a = (const char *)targets,
                              .row_pitch = sizeof(float),
                              .a_word_pitch = sizeof(lk_real),
                              .a_point_pitch = kernel->point_pitch * sizeof(lk_real),
                              .b = sources,
                              .vector_pitch = kernel->vector_pitch,
                              .b_point_pitch = kernel->point_pitch,
                              .words = words};
  LK_BY_PRECISION(kernel->cpu.is_bf16[SOURCE], lk_multiply_points, factors, points * points, width,
                  out);
}

/* `blocks` is that of the strip's first row and vector. */
LK_INLINE void add_taps(const lk_scheme *scheme, lk_point_sums *sums, size_t width, float *blocks,
                        size_t per_group, bool is_first) {
  for (size_t row = 0; row < LK_POINT_ROWS; row++) {
    for (size_t column = 0; column < width; column++) {
      lk_floats block = lk_fp32(blocks + (row * per_group + column) * BLOCK);
      lk_square taps;
      lk_finish_sums(&scheme->filter, scheme->points, sums, row, column, taps);
      LK_EACH_CELL(LK_TAPS, LK_TAPS, {
        size_t place = (y * LK_TAPS + x) * LK_LANES;
        if (!is_first) taps[y][x] += lk_load(block, place, LK_LANES);
        lk_store(block, place, LK_LANES, taps[y][x]);
      })
    }
  }
}

/* Adds a chunk's products to the blocks of these target channels. */
LK_INLINE void add_chunk(const lk_cpu_call *call, const lk_scheme *scheme, lk_range channels,
                         size_t words, bool is_first) {
  const filter_conv *kernel = conv_of(call);
  const lk_real *room = lk_part_room(call, call->part);
  float *blocks = blocks_of(call, (size_t)call->part / kernel->tiling.channel_parts) +
                  channels.begin * kernel->per_group * BLOCK;
  lk_point_sums sums[LK_MOST_POINTS * LK_MOST_POINTS];
  for (size_t column = 0, width = 0; column < kernel->per_group; column += width) {
    width = lk_next_width(kernel->per_group - column);
    for (size_t row = 0; row < lk_range_size(channels); row += LK_POINT_ROWS) {
      const lk_real *targets = room + (kernel->per_group + row / LK_LANES) * kernel->vector_pitch;
      multiply_strip(kernel, (const float *)targets + row % LK_LANES,
                     room + column * kernel->vector_pitch, words, width, sums);
      add_taps(scheme, sums, width, blocks + (row * kernel->per_group + column) * BLOCK,
               kernel->per_group, is_first);
    }
  }
}

LK_INLINE void sum_group(const lk_cpu_call *call, const lk_scheme *scheme, lk_group group,
                         bool is_bf16) {
  const filter_conv *kernel = conv_of(call);
  lk_real *room = lk_part_room(call, call->part);
  lk_range tiles = lk_tiles_of_part(&kernel->tiling, call->part);
  lk_range targets = {group.vectors.begin * LK_LANES, group.vectors.end * LK_LANES};
  for (size_t first = tiles.begin; first < tiles.end; first += kernel->chunk) {
    lk_range chunk = lk_up_to(first, kernel->chunk, tiles.end);
    transform_tiles(call, scheme, SOURCE, chunk, group.sources, room, is_bf16);
    transform_tiles(call, scheme, TARGET, chunk, targets,
                    room + kernel->per_group * kernel->vector_pitch, is_bf16);
    add_chunk(call, scheme, targets, lk_range_size(chunk), first == tiles.begin);
  }
}

static lk_status sum_tiles(const lk_cpu_call *call) {
  const lk_conv_tiling *tiling = &conv_of(call)->tiling;
  bool is_bf16 = call->kernel->is_bf16[SOURCE];
  for (lk_range left = lk_vectors_of_part(tiling, call->part); left.begin < left.end;) {
    lk_group group = lk_first_group(tiling, left);
    if (tiling->scheme == LK_UNIT_STRIDE) {
      LK_BY_PRECISION(is_bf16, sum_group, call, &lk_schemes[LK_UNIT_STRIDE], group);
    } else {
      LK_BY_PRECISION(is_bf16, sum_group, call, &lk_schemes[LK_STRIDED], group);
    }
    left.begin = group.vectors.end;
  }
  return LK_OK;
}

static lk_status join_blocks(const lk_cpu_call *call) {
  const filter_conv *kernel = conv_of(call);
  lk_floats out = lk_fp32(call->operands[OUT]);
  lk_range blocks = lk_part_of(call, kernel->blocks);
  const lk_conv_tiling tiling = kernel->tiling;
  for (size_t block = blocks.begin; block < blocks.end; block++) {
    size_t start = block * BLOCK;
    size_t output = block / kernel->per_group;
    size_t input = block % kernel->per_group * LK_LANES;
    lk_real taps[LK_FILTER_AREA + LK_LANES] = {0};
    for (size_t part = 0; part < tiling.tile_parts; part++) {
      LK_UNROLLED
      for (size_t tap = 0; tap < LK_FILTER_AREA; tap++)
        taps[tap] += lk_load(lk_fp32(blocks_of(call, part)), start + tap * LK_LANES, LK_LANES);
    }
    LK_UNROLLED
    for (size_t tap = 0; tap < LK_FILTER_AREA; tap += LK_LANES) {
      lk_transpose_square(taps + tap);
      LK_UNROLLED
      for (size_t lane = 0; lane < LK_LANES; lane++) {
        int64_t first = lk_taps_between(&tiling, output, input + lane, tiling.is_merged);
        if (first >= 0)
          lk_store(out, (size_t)first + tap, LK_MIN(LK_FILTER_AREA - tap, LK_LANES),
                   taps[tap + lane]);
      }
    }
  }
  return LK_OK;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  filter_conv *kernel = (filter_conv *)cpu;
  const lk_conv_tiling *tiling = &kernel->tiling;
  if (!lk_tile_convolution(request, cpu, &kernel->tiling)) return lk_no_kernel();
  size_t points = lk_schemes[tiling->scheme].points;
  size_t tiles = lk_ceil_div(tiling->count, tiling->tile_parts);

  size_t target_vectors = lk_ceil_div(tiling->target.channels / LK_LANES,
                                      LK_MAX(tiling->channel_parts, tiling->groups));
  kernel->per_group = tiling->source.channels / tiling->groups / LK_LANES;
  kernel->chunk = lk_even_block(tiles, CHUNK_WORDS, 1);
  kernel->point_pitch = kernel->chunk | 1; /* It spreads the points over the cache's sets. */
  kernel->vector_pitch = points * points * kernel->point_pitch;

  kernel->blocks = tiling->target.channels * kernel->per_group;
  kernel->shares_in_output = !tiling->is_merged;
  size_t room = (kernel->per_group + target_vectors) * kernel->vector_pitch;
  cpu->part_bytes = lk_round_up(room * sizeof(lk_real), LK_ALIGNMENT);
  cpu->base.workspace_bytes =
      (size_t)cpu->parts * cpu->part_bytes +
      (tiling->tile_parts - kernel->shares_in_output) * kernel->blocks * BLOCK * sizeof(float);
  cpu->run = sum_tiles;
  cpu->run_next = join_blocks;
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_winograd_filter_entries) = {
    {&lk_op_conv_filter_grad, prepare, sizeof(filter_conv), 0},
    {0},
};
