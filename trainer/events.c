#include "trainer/events.h"

#include "events.pb-c.h"

#include <string.h>
#include <time.h>

enum { MOST_SCALARS = 4, MOST_EVENT_BYTES = 256, LAUNCH_STARTS = 1 };

/* CRC-32C, turned and shifted as the format asks. */
static uint32_t masked_checksum(const uint8_t *data, size_t bytes) {
  uint32_t crc = ~0U;
  for (size_t i = 0; i < bytes; i++) {
    crc ^= data[i];
    for (int bit = 0; bit < 8; bit++)
      crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78U : 0);
  }
  crc = ~crc;
  return (crc >> 15 | crc << 17) + 0xA282EAD8U;
}

static bool put_checked(FILE *file, const void *data, size_t bytes) {
  uint32_t checksum = masked_checksum(data, bytes);
  return fwrite(data, bytes, 1, file) == 1 && fwrite(&checksum, sizeof checksum, 1, file) == 1;
}

static lk_status put_event(lk_events *events, Tb__Event *event) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  event->wall_time = (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
  uint8_t packed[MOST_EVENT_BYTES];
  uint64_t length = tb__event__pack(event, packed);
  bool written = put_checked(events->file, &length, sizeof length) &&
                 put_checked(events->file, packed, length) && fflush(events->file) == 0;
  return written ? LK_OK : lk_fail_errno(LK_IO, "write", events->path.text);
}

lk_status lk_events_open(lk_events *events, const char *folder, int64_t step) {
  /* TensorBoard reads a folder's files in the order of their names. */
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  events->path = lk_path_of("%s/events.out.tfevents.%lld.%09ld.lockstep", folder,
                            (long long)now.tv_sec, now.tv_nsec);
  events->file = fopen(events->path.text, "we");
  if (!events->file) return lk_fail_errno(LK_IO, "write", events->path.text);
  Tb__Event version = TB__EVENT__INIT;
  version.file_version = "brain.Event:2";
  LK_TRY(put_event(events, &version));
  Tb__Launch launch = TB__LAUNCH__INIT;
  launch.status = LAUNCH_STARTS;
  Tb__Event start = TB__EVENT__INIT;
  start.step = step + 1;
  start.launch = &launch;
  return put_event(events, &start);
}

static lk_status put_scalars(lk_events *events, int64_t step, size_t count, char *const *tags,
                             const double *values) {
  if (!events->file) return LK_OK;
  Tb__Scalar scalars[MOST_SCALARS];
  Tb__Scalar *list[MOST_SCALARS];
  for (size_t i = 0; i < count; i++) {
    tb__scalar__init(&scalars[i]);
    scalars[i].tag = tags[i];
    scalars[i].value = (float)values[i];
    list[i] = &scalars[i];
  }
  Tb__Summary summary = TB__SUMMARY__INIT;
  summary.n_scalars = count;
  summary.scalars = list;
  Tb__Event event = TB__EVENT__INIT;
  event.step = step;
  event.summary = &summary;
  return put_event(events, &event);
}

lk_status lk_events_log_step(lk_events *events, const lk_progress *progress) {
  static char *const tags[] = {"train/loss", "train/lr", "train/samples_per_second"};
  double values[] = {progress->loss, progress->learning_rate,
                     1e3 * (double)progress->samples / progress->step_ms};
  return put_scalars(events, progress->step, LK_COUNT(tags), tags, values);
}

lk_status lk_events_log_evaluation(lk_events *events, const lk_progress *progress) {
  static char *const tags[] = {"eval/loss", "eval/accuracy"};
  const lk_evaluation *score = &progress->evaluation;
  return put_scalars(events, progress->step, score->has_accuracy ? 2 : 1, tags,
                     (double[]){score->loss, score->accuracy});
}

void lk_events_close(lk_events *events) {
  if (events->file) fclose(events->file);
  events->file = NULL;
}
