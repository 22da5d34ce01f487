/* Collectives between GPUs. They are queued on the communication lane, through one communicator,
 * so batch norm's and the gradients' keep one order on every GPU and cannot deadlock. Each GPU is a
 * group of one. What is on the host still goes through the host's communicator. */
#ifndef LK_COLLECTIVES_NCCL_NCCL_COMM_H
#define LK_COLLECTIVES_NCCL_NCCL_COMM_H

#include "collectives/comm.h"
#include "runtime/cuda/gpu.h"

enum { LK_NCCL_ID_BYTES = 128 };

typedef struct lk_nccl_comm {
  lk_comm comm;
  lk_comm *host;
  lk_gpu *gpu;
  struct ncclComm *handle; /* NULL while it is not connected. */
  struct lk_errand *aborting;
  bool shares_process; /* With other replicas. */
} lk_nccl_comm;

/* A replica that is alone never has to connect. */
lk_nccl_comm lk_nccl_comm_of(lk_comm *host, lk_gpu *gpu);

lk_status lk_nccl_make_id(void *id);
/* Collective, and bounded by the watchdog. */
lk_status lk_nccl_connect(lk_nccl_comm *comm, const void *id);

/* Fails if a collective under way has. */
lk_status lk_nccl_check(lk_nccl_comm *comm);
/* Makes the collectives under way end, and does not wait for that. */
void lk_nccl_abort(lk_nccl_comm *comm);
/* Every recording with a collective in it must be gone. Accepts a zeroed one. */
void lk_nccl_close(lk_nccl_comm *comm);

#endif
