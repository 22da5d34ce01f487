/* The CUDA backend, as the rest of the library sees it. Its libraries are loaded on first use, so
 * one build serves machines with and without them. */
#ifndef LK_OPS_CUDA_BACKEND_H
#define LK_OPS_CUDA_BACKEND_H

#include "ops/kernel.h"

/* Fails with LK_UNSUPPORTED, and says why, unless a GPU can be used. */
lk_status lk_cuda_find(bool *has_gpu);

typedef struct lk_cuda_options {
  bool tf32, nondeterministic;
} lk_cuda_options;

typedef struct lk_cuda_seat {
  int host_rank;         /* Of the process, among those on its host. */
  int replica, replicas; /* Within the process. */
} lk_cuda_seat;

/* Turns a CPU target into one on the seat's GPU. It must then be closed, even if this fails. */
lk_status lk_cuda_open(lk_target *target, lk_cuda_seat seat, const lk_cuda_options *options);

/* One process issues the ticket, with which all replicas of a job of several connect at once. */
typedef struct lk_cuda_ticket {
  char bytes[128];
} lk_cuda_ticket;
lk_status lk_cuda_issue_ticket(lk_cuda_ticket *out);
lk_status lk_cuda_connect(lk_target *target, const lk_cuda_ticket *ticket);

#endif
