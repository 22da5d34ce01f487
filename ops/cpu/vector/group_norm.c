/* Group norm and its gradient, on row-major or channels-last tensors. Each takes one pass for sums
 * per channel, and one that applies a line per channel. Both go block by block, so that the second
 * finds its data in the cache. A block is one group of a sample, or with channels last, all. */
#include "ops/cpu/vector/rows.h"

enum { LONGEST_RUN = 2048, PIXELS_PER_RUN = 32 };

typedef struct group_norm {
  lk_cpu_kernel cpu;
  size_t blocks, channels, block_channels, group_channels, pixels;
  bool is_channels_last;
} group_norm;

/* The vectors lie in the part's room, and have an entry for each of the block's channels. */
typedef struct block {
  const group_norm *kernel;
  lk_floats x, dy, out; /* Forward has no dy. */
  size_t first_channel, first_group, groups;
  float *centre, *sums, *products, *slope, *offset, *gain;
} block;

enum { BLOCK_VECTORS = 6 };

static block block_at(const lk_cpu_call *call, size_t index, int dy, int out) {
  const group_norm *kernel = (const group_norm *)call->kernel;
  size_t count = kernel->block_channels;
  int64_t start = (int64_t)(index * count * kernel->pixels);
  float *room = lk_part_room(call, call->part);
  return (block){.kernel = kernel,
                 .x = lk_skip(lk_operand(call, 0), start),
                 .dy = dy ? lk_skip(lk_operand(call, dy), start) : lk_fp32(NULL),
                 .out = lk_skip(lk_operand(call, out), start),
                 .first_channel = index * count % kernel->channels,
                 .first_group = index * count / kernel->group_channels,
                 .groups = count / kernel->group_channels,
                 .centre = room,
                 .sums = room + count,
                 .products = room + 2 * count,
                 .slope = room + 3 * count,
                 .offset = room + 4 * count,
                 .gain = room + 5 * count};
}

/* ---- The sums of w and of w * d, where d is x - centre, and w is dy or else d ---- */

static void sum_planes(const block own) {
  size_t pixels = own.kernel->pixels;
  for (size_t channel = 0; channel < own.kernel->block_channels; channel++) {
    float centre = own.centre[channel];
    for (size_t done = 0; done < pixels; done += LONGEST_RUN) {
      size_t start = channel * pixels + done;
      lk_turns sums = {0};
      lk_turns products = {0};
      LK_EACH_VECTOR(LK_MIN(pixels - done, LONGEST_RUN), {
        lk_real d = lk_first_lanes(lk_load(own.x, start + i, n) - centre, n, 0);
        lk_real w = own.dy.data ? lk_load(own.dy, start + i, n) : d;
        lk_add_in_turn(&sums, w);
        lk_add_in_turn(&products, w * d);
      });
      own.sums[channel] += lk_sum_of_turns(sums);
      own.products[channel] += lk_sum_of_turns(products);
    }
  }
}

static void sum_pixels(const block own) {
  size_t channels = own.kernel->channels;
  for (size_t first = 0; first < own.kernel->pixels; first += PIXELS_PER_RUN) {
    size_t end = LK_MIN(first + PIXELS_PER_RUN, own.kernel->pixels);
    LK_EACH_VECTOR(channels, {
      lk_real centre = lk_load(lk_fp32(own.centre), i, n);
      lk_real sum = {0};
      lk_real product = {0};
      for (size_t pixel = first; pixel < end; pixel++) {
        lk_real d = lk_load(own.x, pixel * channels + i, n) - centre;
        lk_real w = own.dy.data ? lk_load(own.dy, pixel * channels + i, n) : d;
        sum += w;
        product += w * d;
      }
      lk_accumulate(lk_fp32(own.sums), i, n, sum);
      lk_accumulate(lk_fp32(own.products), i, n, product);
    });
  }
}

static void sum_block(const block *own) {
  memset(own->sums, 0, own->kernel->block_channels * sizeof(float));
  memset(own->products, 0, own->kernel->block_channels * sizeof(float));
  (own->kernel->is_channels_last ? sum_pixels : sum_planes)(*own);
}

/* ---- out = (x - centre) * slope + offset, plus dy * gain ---- */

static void apply_to_planes(const block own) {
  size_t pixels = own.kernel->pixels;
  for (size_t channel = 0; channel < own.kernel->block_channels; channel++) {
    size_t start = channel * pixels;
    float centre = own.centre[channel];
    float slope = own.slope[channel];
    float offset = own.offset[channel];
    float gain = own.dy.data ? own.gain[channel] : 0;
    LK_EACH_VECTOR(pixels, {
      lk_real y = (lk_load(own.x, start + i, n) - centre) * slope + offset;
      if (own.dy.data) y += lk_load(own.dy, start + i, n) * gain;
      lk_store(own.out, start + i, n, y);
    });
  }
}

static void apply_to_pixels(const block own) {
  size_t channels = own.kernel->channels;
  size_t end = own.kernel->pixels * channels;
  for (size_t start = 0; start < end; start += channels) {
    LK_EACH_VECTOR(channels, {
      lk_real d = lk_load(own.x, start + i, n) - lk_load(lk_fp32(own.centre), i, n);
      lk_real y = d * lk_load(lk_fp32(own.slope), i, n) + lk_load(lk_fp32(own.offset), i, n);
      if (own.dy.data) y += lk_load(own.dy, start + i, n) * lk_load(lk_fp32(own.gain), i, n);
      lk_store(own.out, start + i, n, y);
    });
  }
}

static void apply_to_block(const block *own) {
  (own->kernel->is_channels_last ? apply_to_pixels : apply_to_planes)(*own);
}

/* ---- Groups ---- */

static lk_range channels_of(const block *own, size_t group) {
  size_t count = own->kernel->group_channels;
  return (lk_range){group * count, (group + 1) * count};
}

/* From sums per channel, each times its entry of `weights` unless that is NULL. */
static double group_mean(const block *own, size_t group, const float *sums, const float *weights) {
  lk_range channels = channels_of(own, group);
  double total = 0;
  for (size_t c = channels.begin; c < channels.end; c++)
    total += (double)sums[c] * (weights ? weights[c] : 1);
  return total / (double)(lk_range_size(channels) * own->kernel->pixels);
}

static void set_centre(const block *own, size_t group, float centre) {
  lk_range channels = channels_of(own, group);
  for (size_t c = channels.begin; c < channels.end; c++)
    own->centre[c] = centre;
}

/* Moves the centres to the means, and writes the statistics. Returns false if a centre was so far
 * off that its variance has lost digits. */
static bool measure(const block *own, float *statistics) {
  enum { MOST_VARIANCES_OFF = 16 };
  bool is_accurate = true;
  sum_block(own);
  for (size_t group = 0; group < own->groups; group++) {
    double shift = group_mean(own, group, own->sums, NULL);
    double variance = group_mean(own, group, own->products, NULL) - shift * shift;
    is_accurate &= shift * shift <= MOST_VARIANCES_OFF * variance;
    if (variance < 0) variance = 0;
    statistics[2 * group] = (float)(own->centre[channels_of(own, group).begin] + shift);
    statistics[2 * group + 1] = (float)(1 / sqrt(variance + own->kernel->cpu.attrs.epsilon));
    set_centre(own, group, statistics[2 * group]);
  }
  return is_accurate;
}

static lk_status run_forward(const lk_cpu_call *call) {
  enum { SCALE = 1, BIAS, Y, STATISTICS };
  const group_norm *kernel = (const group_norm *)call->kernel;
  const float *scale = call->operands[SCALE];
  const float *bias = call->operands[BIAS];
  lk_range blocks = lk_part_of(call, kernel->blocks);
  for (size_t index = blocks.begin; index < blocks.end; index++) {
    block own = block_at(call, index, 0, Y);
    float *statistics = (float *)call->operands[STATISTICS] + 2 * own.first_group;
    for (size_t group = 0; group < own.groups; group++)
      set_centre(&own, group, lk_load_one(own.x, (int64_t)channels_of(&own, group).begin));
    if (!measure(&own, statistics)) measure(&own, statistics);
    for (size_t c = 0; c < kernel->block_channels; c++) {
      float inverse = statistics[c / kernel->group_channels * 2 + 1];
      own.slope[c] = inverse * scale[own.first_channel + c];
      own.offset[c] = bias ? bias[own.first_channel + c] : 0;
    }
    apply_to_block(&own);
  }
  return LK_OK;
}

enum { DY = 1, STATISTICS, SCALE, DX, DSCALE, DBIAS };

/* A part's dscale and then its dbias, after its block's vectors. */
static float *totals_of(const lk_cpu_call *call, int part) {
  const group_norm *kernel = (const group_norm *)call->kernel;
  return (float *)lk_part_room(call, part) + BLOCK_VECTORS * kernel->block_channels;
}

static void differentiate_group(const lk_cpu_call *call, const block *own, size_t group,
                                float inverse) {
  const float *scale = (const float *)call->operands[SCALE] + own->first_channel;
  float *dscale = totals_of(call, call->part) + own->first_channel;
  float *dbias = dscale + own->kernel->channels;
  double shift = group_mean(own, group, own->sums, scale) * inverse;
  double slope = group_mean(own, group, own->products, scale) * inverse * inverse * inverse;
  lk_range channels = channels_of(own, group);
  for (size_t c = channels.begin; c < channels.end; c++) {
    dscale[c] += own->products[c] * inverse;
    dbias[c] += own->sums[c];
    own->gain[c] = scale[c] * inverse;
    own->slope[c] = (float)-slope;
    own->offset[c] = (float)-shift;
  }
}

static lk_status run_gradient(const lk_cpu_call *call) {
  const group_norm *kernel = (const group_norm *)call->kernel;
  memset(totals_of(call, call->part), 0, 2 * kernel->channels * sizeof(float));
  lk_range blocks = lk_part_of(call, kernel->blocks);
  for (size_t index = blocks.begin; index < blocks.end; index++) {
    block own = block_at(call, index, DY, DX);
    const float *statistics = (const float *)call->operands[STATISTICS] + 2 * own.first_group;
    for (size_t group = 0; group < own.groups; group++)
      set_centre(&own, group, statistics[2 * group]);
    sum_block(&own);
    for (size_t group = 0; group < own.groups; group++)
      differentiate_group(call, &own, group, statistics[2 * group + 1]);
    apply_to_block(&own);
  }
  return LK_OK;
}

static void finish_gradient(const lk_cpu_call *call) {
  size_t channels = ((const group_norm *)call->kernel)->channels;
  for (size_t i = 0; i < 2 * channels; i++) {
    float total = 0;
    for (int part = 0; part < call->kernel->parts; part++)
      total += totals_of(call, part)[i];
    ((float *)call->operands[i < channels ? DSCALE : DBIAS])[i % channels] = total;
  }
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  group_norm *kernel = (group_norm *)cpu;
  const lk_value_info *x = lk_operand_info(request, 0);
  const lk_shape *shape = &x->type.shape;
  kernel->channels = (size_t)shape->dims[1];
  kernel->group_channels = kernel->channels / (size_t)cpu->attrs.groups;
  kernel->pixels = lk_span(shape, 2, shape->rank);
  lk_view row_major = lk_dense_view(shape, NULL);
  lk_view channels_last = lk_channels_last_view(shape);
  kernel->is_channels_last =
      kernel->channels > 1 && lk_same_strides(shape, &x->view, &channels_last);
  if (!kernel->is_channels_last && !lk_same_strides(shape, &x->view, &row_major))
    return lk_no_kernel();
  kernel->block_channels = kernel->is_channels_last ? kernel->channels : kernel->group_channels;
  kernel->blocks = (size_t)shape->dims[0] * kernel->channels / kernel->block_channels;
  bool is_forward = request->node->op == &lk_op_group_norm;
  cpu->run = is_forward ? run_forward : run_gradient;
  cpu->finish = is_forward ? NULL : finish_gradient;
  size_t floats = BLOCK_VECTORS * kernel->block_channels + 2 * kernel->channels;
  lk_cpu_split(request, cpu, lk_elements(shape), floats * sizeof(float));
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_group_norm_entries) = {
    {&lk_op_group_norm, prepare, sizeof(group_norm), 0},
    {&lk_op_group_norm_grad, prepare, sizeof(group_norm), 0},
    {0},
};
