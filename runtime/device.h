/* The device table: memory, lanes and events. A device serves one replica, on one thread. */
#ifndef LK_RUNTIME_DEVICE_H
#define LK_RUNTIME_DEVICE_H

#include "runtime/base.h"

/* Work on one lane runs in order. Lanes may overlap, except where an event orders them. */
typedef enum lk_lane {
  LK_LANE_COMPUTE,
  LK_LANE_COMMUNICATION,
  LK_LANE_COPY,
  LK_LANE_SIDE, /* Computes what only the update needs, in the gaps that the compute lane leaves. */
  LK_LANE_COUNT
} lk_lane;

/* Every buffer starts on a multiple of this many bytes, which is a GPU's cache line. */
enum { LK_ALIGNMENT = 128 };

typedef struct lk_device lk_device;
struct lk_device {
  const char *name;
  bool is_host; /* Its memory is the host's, and work is done when its call returns. */
  int threads;
  void *self; /* The backend's own. */
  /* Refuses `bytes` more than the device has left, and says how much that is. */
  lk_status (*require_room)(lk_device *, size_t bytes);
  /* Optional: what is in use now, by any program, with the room that require_room() keeps free. */
  lk_status (*taken_bytes)(lk_device *, size_t *out);
  /* Zeroed memory. Releasing accepts NULL. */
  lk_status (*alloc)(lk_device *, size_t bytes, void **out);
  void (*release)(lk_device *, void *memory, size_t bytes);
  /* Host memory that copies reach at full speed, while the host goes on. */
  lk_status (*alloc_staging)(lk_device *, size_t bytes, void **out);
  void (*release_staging)(lk_device *, void *memory, size_t bytes);
  /* Either side may be host memory, which must stay as it is until `synchronize`. */
  lk_status (*copy)(lk_device *, lk_lane, void *to, const void *from, size_t bytes);
  /* Events are slots that a plan numbers from 0. */
  lk_status (*record)(lk_device *, lk_lane, int event);
  lk_status (*wait)(lk_device *, lk_lane, int event);
  /* Has no deadline, so it is not for work that waits for other replicas. */
  lk_status (*synchronize)(lk_device *);

  /* Optional. Between the first two calls, work is recorded and not done. It must start from the
   * compute lane and end there. `status` is that of issuing it, and a failure is passed on. */
  lk_status (*begin_recording)(lk_device *);
  lk_status (*end_recording)(lk_device *, lk_status status, void **out);
  lk_status (*replay)(lk_device *, void *recording);
  void (*discard_recording)(lk_device *, void *recording);
};

/* The host's own cores. */
lk_device lk_cpu_device(int threads);

/* Zeroed pages, huge where the system allows. Freeing accepts NULL. */
lk_status lk_alloc_pages(size_t bytes, void **out);
void lk_free_pages(void *memory, size_t bytes);

#endif
