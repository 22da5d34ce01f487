/* Stands in for the backend where the CUDA headers were not found. */
#include "ops/cuda/backend.h"

static lk_status refuse(void) {
  return lk_fail(LK_UNSUPPORTED, "this build has no CUDA backend: `make cuda` builds one that has");
}

lk_status lk_cuda_find(bool *has_gpu) {
  *has_gpu = false;
  return refuse();
}

lk_status lk_cuda_open(lk_target *target, lk_cuda_seat seat, const lk_cuda_options *options) {
  return refuse();
}

lk_status lk_cuda_issue_ticket(lk_cuda_ticket *out) {
  return refuse();
}

lk_status lk_cuda_connect(lk_target *target, const lk_cuda_ticket *ticket) {
  return refuse();
}
