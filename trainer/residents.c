/* Small data sets live on the GPU, which then picks each batch itself. A host would take longer to
 * gather and send a small model's batch than the GPU takes to train on it. */
#include "trainer/engine.h"

#include "runtime/pulse.h"

#include <string.h>

enum { FEWEST_PASSES = 2, SHARE_OF_FREE_MEMORY = 4, PIECE_ELEMENTS = 1 << 21 };
static const size_t most_bytes = (size_t)4 << 30;

typedef struct lk_kept_array {
  struct lk_kept_array *next;
  const lk_task *task;
  const char *input;
  lk_held_samples resident;
  size_t bytes;
} kept_array;

static lk_status upload(lk_device *device, const lk_tensor *array, const lk_tensor *to,
                        void *piece) {
  LK_DOING(LK_FILING, "the copying of the data to its GPU");
  size_t from_size = lk_dtype_size(array->type.dtype);
  size_t to_size = lk_dtype_size(to->type.dtype);
  for (size_t first = 0; first < lk_size(to); first += PIECE_ELEMENTS) {
    size_t count = LK_MIN(PIECE_ELEMENTS, lk_size(to) - first);
    lk_convert(piece, to->type.dtype, (const char *)array->data + first * from_size,
               array->type.dtype, count);
    LK_TRY(device->copy(device, LK_LANE_COPY, (char *)to->data + first * to_size, piece,
                        count * to_size));
    LK_TRY(device->synchronize(device));
    lk_pulse();
  }
  return LK_OK;
}

/* The samples are kept in the input's type. */
static lk_status keep(lk_engine *engine, int replica, const lk_cached_plan *cached,
                      const char *input, const lk_tensor *array) {
  lk_replica *own = &engine->replicas[replica];
  lk_device *device = &cached->plan->target->device;
  const lk_tensor *port = lk_plan_feed(cached->plan, input);
  if (!port || !array) return LK_OK;
  lk_type type = port->type;
  type.shape.dims[0] = array->type.shape.dims[0];
  size_t sample_bytes = lk_round_up(lk_type_bytes(&type), LK_ALIGNMENT);
  size_t bytes = sample_bytes + own->most_rows * sizeof(int64_t);
  if (lk_type_bytes(&type) < (size_t)type.shape.dims[0] * sizeof(int64_t) || bytes > most_bytes ||
      device->require_room(device, SHARE_OF_FREE_MEMORY * bytes) != LK_OK)
    return LK_OK;

  kept_array *kept = lk_arena_alloc(&engine->arena, 1, sizeof *kept);
  LK_ALLOCATED(kept);
  *kept = (kept_array){own->kept_arrays, cached->task, input, {.samples.type = type}, bytes};
  own->kept_arrays = kept;
  lk_tensor *samples = &kept->resident.samples;
  LK_TRY(device->alloc(device, bytes, &samples->data));
  kept->resident.numbers = (int64_t *)((char *)samples->data + sample_bytes);
  void *piece = NULL;
  size_t piece_bytes = LK_MIN(PIECE_ELEMENTS, lk_size(samples)) * lk_dtype_size(type.dtype);
  LK_TRY(device->alloc_staging(device, piece_bytes, &piece));
  lk_status status = upload(device, array, samples, piece);
  device->release_staging(device, piece, piece_bytes);
  return status;
}

lk_status lk_keep_samples_on_devices(lk_engine *engine, const lk_task *task, int64_t steps) {
  const lk_target *target = lk_team_target(engine->team, 0);
  int64_t steps_per_pass = lk_steps_per_epoch(&task->sampler) * target->comm->size;
  if (target->device.is_host || task->is_fed || task->set_count > 0 ||
      engine->settings.memory_limit > 0 || steps / FEWEST_PASSES < steps_per_pass)
    return LK_OK;
  for (int r = 0; r < engine->settings.replicas; r++) {
    const lk_cached_plan *cached = engine->replicas[r].plans;
    while (cached->task != task)
      cached++;
    for (const lk_feed *feed = task->inputs; feed < task->inputs + task->input_count; feed++)
      if (feed->name != task->image_input) LK_TRY(keep(engine, r, cached, feed->name, feed->array));
    LK_TRY(keep(engine, r, cached, LK_LABEL_INPUT, task->labels));
  }
  return LK_OK;
}

void lk_release_samples(lk_replica *replica, lk_device *device) {
  for (const kept_array *kept = replica->kept_arrays; kept; kept = kept->next)
    device->release(device, kept->resident.samples.data, kept->bytes);
  replica->kept_arrays = NULL;
}

const lk_held_samples *lk_find_resident(const lk_replica *replica, const lk_task *task,
                                        const char *input) {
  for (const kept_array *kept = replica->kept_arrays; kept; kept = kept->next)
    if (kept->task == task && strcmp(kept->input, input) == 0) return &kept->resident;
  return NULL;
}
