/* Feeding a plan, and running its handles: one by one at first, and then as a recording where the
 * device can make one. */
#include "executor/plan.h"

#include "runtime/pulse.h"

#include <string.h>

static lk_handle *find_port(lk_handle *ports, int count, const char *name) {
  for (int i = 0; i < count; i++)
    if (strcmp(ports[i].name, name) == 0) return &ports[i];
  return NULL;
}

const lk_tensor *lk_plan_feed(const lk_plan *plan, const char *name) {
  const lk_handle *port = find_port(plan->handles, plan->feed_count, name);
  return port ? &port->host : NULL;
}

const lk_tensor *lk_plan_fetch(const lk_plan *plan, const char *name) {
  lk_handle *fetches = plan->handles + plan->handle_count - plan->fetch_count;
  const lk_handle *port = find_port(fetches, plan->fetch_count, name);
  return port ? &port->host : NULL;
}

static size_t next_set_start(const lk_plan *plan) {
  return (size_t)plan->next_set * plan->feed_bytes;
}

static char *next_place_of(const lk_plan *plan, const lk_handle *port) {
  return plan->feeds + next_set_start(plan) + port->accesses[0].address;
}

lk_status lk_plan_send(lk_plan *plan, const char *name) {
  lk_device *device = &plan->target->device;
  const lk_handle *port = find_port(plan->handles, plan->feed_count, name);
  if (!port || device->is_host) return LK_OK;
  return device->copy(device, port->lane, next_place_of(plan, port), port->host.data,
                      lk_type_bytes(&port->host.type));
}

static lk_status prepare_gather(lk_graph *g, lk_target *target, const lk_type *all,
                                lk_handle *port) {
  lk_value samples = lk_input(g, "samples", all->dtype, all->shape);
  lk_value numbers = lk_input(g, "numbers", LK_I64, LK_SHAPE(port->host.type.shape.dims[0]));
  lk_output(g, "picked", lk_gather(g, samples, numbers, 0));
  LK_TRY(lk_lay_out(&g));
  return target->prepare(target, g, lk_info(g, g->results[0].value)->producer, &port->kernel);
}

lk_status lk_plan_pick(lk_plan *plan, const char *name, const lk_held_samples *from,
                       const int64_t *numbers) {
  lk_device *device = &plan->target->device;
  lk_handle *port = find_port(plan->handles, plan->feed_count, name);
  if (!port->kernel) {
    LK_DOING(LK_PREPARING, "the compilation of a kernel");
    lk_graph *g = NULL;
    LK_TRY(lk_graph_create(&g));
    lk_status status = prepare_gather(g, plan->target, &from->samples.type, port);
    lk_graph_destroy(g);
    LK_TRY(status);
  }
  size_t bytes = (size_t)port->host.type.shape.dims[0] * sizeof *numbers;
  memcpy(port->host.data, numbers, bytes);
  LK_TRY(device->copy(device, port->lane, from->numbers, port->host.data, bytes));
  void *operands[] = {from->samples.data, from->numbers, next_place_of(plan, port)};
  return port->kernel->launch(port->kernel, port->lane, operands, NULL);
}

/* Makes `lane` wait for all that `leader` has so far. Such events are numbered after the handles.
 */
static lk_status follow(lk_plan *plan, lk_lane lane, lk_lane leader) {
  lk_device *device = &plan->target->device;
  int event = plan->handle_count + (int)leader;
  LK_TRY(device->record(device, leader, event));
  return device->wait(device, lane, event);
}

static lk_status start_handle(lk_plan *plan, const lk_handle *handle, char *const *regions) {
  lk_device *device = &plan->target->device;
  void **addresses = plan->addresses;
  for (int i = 0; i < handle->access_count; i++) {
    const lk_access *access = &handle->accesses[i];
    addresses[i] = access->is_present ? regions[access->region] + access->address : NULL;
  }
  if (handle->kind == LK_FETCH)
    return device->copy(device, handle->lane, handle->host.data, addresses[0],
                        lk_type_bytes(&handle->host.type));
  lk_status status = handle->kernel->launch(handle->kernel, handle->lane, addresses,
                                            addresses[handle->access_count - 1]);
  if (status == LK_OK || status == LK_PEER_FAILED || status == LK_TIMEOUT) return status;
  return lk_node_context(status, &(lk_node){.op = handle->op, .name = handle->name});
}

/* All of the work starts from the compute lane and ends there, as a recording must. */
static lk_status start_handles(lk_plan *plan, char *const *regions) {
  lk_device *device = &plan->target->device;
  LK_TRY(follow(plan, LK_LANE_COMMUNICATION, LK_LANE_COMPUTE));
  LK_TRY(follow(plan, LK_LANE_SIDE, LK_LANE_COMPUTE));
  for (int i = plan->feed_count; i < plan->handle_count; i++) {
    lk_handle *handle = &plan->handles[i];
    for (int lane = 0; lane < LK_LANE_COUNT; lane++)
      if (handle->waits[lane] != LK_NO_EVENT)
        LK_TRY(device->wait(device, handle->lane, handle->waits[lane]));
    LK_TRY(start_handle(plan, handle, regions));
    if (plan->is_timed) handle->ended_at = lk_seconds();
    lk_pulse();
    if (handle->event != LK_NO_EVENT) LK_TRY(device->record(device, handle->lane, handle->event));
  }
  LK_TRY(follow(plan, LK_LANE_COMPUTE, LK_LANE_SIDE));
  return follow(plan, LK_LANE_COMPUTE, LK_LANE_COMMUNICATION);
}

static lk_status replay(lk_plan *plan, char *const *regions) {
  lk_device *device = &plan->target->device;
  void **recording = &plan->recordings[plan->next_set];
  if (!*recording) {
    LK_TRY(device->begin_recording(device));
    LK_TRY(device->end_recording(device, start_handles(plan, regions), recording));
  }
  return device->replay(device, *recording);
}

static lk_doing activity_of(const lk_plan *plan) {
  if (plan->target->device.is_host) return LK_WORKING;
  return plan->has_run ? LK_CALLING : LK_PREPARING;
}

lk_status lk_plan_start(lk_plan *plan, char *const *regions) {
  char *all[LK_REGION_COUNT];
  memcpy((void *)all, (const void *)regions, sizeof all);
  if (plan->is_timed) plan->started_at = lk_seconds();
  all[LK_CONSTANTS] = plan->constants;
  all[LK_FEEDS] = plan->feeds + next_set_start(plan);
  LK_TRY(follow(plan, LK_LANE_COMPUTE, LK_LANE_COPY));
  /* Libraries load and connect on first use, which a recording does not allow. */
  bool replays = plan->has_run && plan->target->device.replay;
  LK_DOING(activity_of(plan), "the kernels of a step");
  LK_TRY(replays ? replay(plan, all) : start_handles(plan, all));

  plan->has_run = true;
  plan->next_set = (plan->next_set + 1) % plan->set_count;
  for (int i = 0; i < plan->feed_count; i++)
    plan->handles[i].host.data =
        plan->staging + next_set_start(plan) + plan->handles[i].accesses[0].address;
  return LK_OK;
}

lk_status lk_plan_finish(lk_plan *plan) {
  return plan->target->finish(plan->target);
}
