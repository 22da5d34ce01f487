/* Which convolutions go by minimal filtering, and how their tiles lie. */
#include "ops/cpu/vector/winograd.h"

/* With fewer channels in a group, the transforms cost more than they save. */
enum { LEAST_CHANNELS = 2 * LK_MERGED_WIDTH, LEAST_SIDE = 4 };

/* Threads share out the target's channels too, while each keeps this many: all of them then
 * transform the same patches. */
enum { LEAST_CHANNELS_PER_PART = 64, LEAST_TILES_PER_PART = 48 };

static bool window_suits(const lk_window *window) {
  for (int axis = 0; axis < 2; axis++)
    if (window->size[axis] != LK_TAPS || window->dilation[axis] != 1) return false;
  return window->stride[0] == window->stride[1] && window->stride[0] <= 2;
}

static lk_tiled_image image_of(const lk_shape *shape) {
  return (lk_tiled_image){(size_t)shape->dims[1], {shape->dims[2], shape->dims[3]}};
}

static bool image_suits(const lk_tiled_image *image, size_t groups) {
  size_t channels = image->channels / groups;
  return channels >= LEAST_CHANNELS && channels % LK_LANES == 0 &&
         LK_MIN(image->sizes[0], image->sizes[1]) >= LEAST_SIDE;
}

/* Two groups of half the least width, with zeros between them, take half the time of narrow_conv.c.
 * Four of a quarter gain nothing. */
static void merge_groups(lk_conv_tiling *tiling) {
  size_t channels = tiling->source.channels;
  tiling->is_merged = channels == tiling->target.channels && tiling->groups % 2 == 0 &&
                      channels == tiling->groups * LK_MERGED_WIDTH;
  if (tiling->is_merged) tiling->groups /= 2;
}

/* Sets the origins, and returns the number of tiles along the axis. */
static size_t place_tiles(lk_conv_tiling *tiling, int axis, int64_t padding, bool is_transposed) {
  int64_t *source = &tiling->source.origin[axis];
  int64_t *target = &tiling->target.origin[axis];
  *source = is_transposed ? padding - (LK_TAPS - 1) : -padding;
  if (tiling->scheme == LK_SPREADING) {
    /* A tile starts with a cell that only the middle tap reaches. */
    *target = padding % 2 - 1;
    *source = (padding + *target - 1) / 2;
  }
  return lk_ceil_div((size_t)(tiling->target.sizes[axis] - *target),
                     lk_schemes[tiling->scheme].target.size);
}

static void share_out(lk_conv_tiling *tiling, size_t threads, bool of_filter) {
  /* Parts that split the tiles of a filter's gradient each need sums of their own. */
  size_t wanted = of_filter ? threads : lk_ceil_div(threads * LEAST_TILES_PER_PART, tiling->count);
  size_t most = LK_MAX(tiling->target.channels / LEAST_CHANNELS_PER_PART, 1);
  tiling->channel_parts = LK_MIN(wanted, LK_MIN(most, threads));
  while (threads % tiling->channel_parts)
    tiling->channel_parts--;
  tiling->tile_parts = LK_MIN(threads / tiling->channel_parts, tiling->count);
}

bool lk_tile_convolution(const lk_cpu_request *request, lk_cpu_kernel *cpu, lk_conv_tiling *out) {
  const lk_node *node = request->node;
  const lk_window *window = &cpu->attrs.window;
  bool of_filter = node->op == &lk_op_conv_filter_grad;
  bool is_transposed = node->op == &lk_op_conv_input_grad;
  const lk_type *source = &lk_operand_info(request, of_filter)->type;
  const lk_type *target = &lk_operand_info(request, of_filter ? 0 : node->input_count)->type;
  *out = (lk_conv_tiling){.scheme = is_transposed ? LK_SPREADING : LK_STRIDED,
                          .source = image_of(&source->shape),
                          .target = image_of(&target->shape),
                          .groups = (size_t)cpu->attrs.groups};
  out->filter_inputs = (is_transposed ? out->target.channels : out->source.channels) / out->groups;
  merge_groups(out);
  if (!window_suits(window) || !lk_can_multiply(source->dtype) ||
      lk_multiplies_with_amx(source->dtype) || !image_suits(&out->source, out->groups) ||
      !image_suits(&out->target, out->groups))
    return false;
  if (source->dtype == LK_F32 && target->dtype != LK_F32) return false;
  if (window->stride[0] == 1) out->scheme = LK_UNIT_STRIDE;
  out->down = place_tiles(out, 0, window->pad_before[0], is_transposed);
  out->across = place_tiles(out, 1, window->pad_before[1], is_transposed);
  out->rows = (size_t)source->shape.dims[0] * out->down;
  out->count = lk_words_in(out->rows, of_filter && source->dtype == LK_BF16) * out->across;

  size_t points = lk_schemes[out->scheme].points;
  size_t outputs = lk_span(is_transposed ? &source->shape : &target->shape, 2, 4);
  if (out->down * out->across * points * points >= outputs * LK_FILTER_AREA) return false;
  lk_cpu_split(request, cpu, lk_elements(&target->shape) * LK_FILTER_AREA, 0);
  share_out(out, (size_t)cpu->parts, of_filter);
  cpu->parts = (int)(out->tile_parts * out->channel_parts);
  return true;
}

bool lk_suits_winograd(const lk_cpu_request *request) {
  lk_conv_tiling unused;
  return lk_tile_convolution(request, &(lk_cpu_kernel){.attrs = request->node->attrs}, &unused);
}
