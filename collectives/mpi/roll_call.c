/* Finding the rank that MPI_Init waits for. MPI cannot be asked yet, but the launcher can, through
 * PMIx. Each rank posts numbered answers there, and looks for those of the next rank. A start-up
 * that takes less than a quarter of the timeout calls nothing.
 *
 * MPI loads PMIx itself, and packages of it often lack the headers. So the calls are found by
 * name, and declared as version 1 of the PMIx standard's ABI fixes them. Without them start-up is
 * still bounded, but nobody is named. */
#include "collectives/mpi/transport.h"
#include "collectives/survey.h"
#include "collectives/ticker.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PMIX_SUCCESS = 0, PMIX_BOOL = 1, PMIX_STRING = 3, PMIX_UINT32 = 14 };
static const uint32_t whole_job = UINT32_MAX - 1;

typedef struct pmix_process {
  char job[256];
  uint32_t rank;
} pmix_process;

typedef struct pmix_value {
  uint16_t type;
  union {
    bool flag;
    char *string;
    uint32_t number;
    void *widest[3];
  };
} pmix_value;

typedef struct pmix_info {
  char key[512];
  uint32_t flags;
  pmix_value value;
} pmix_info;

typedef struct pmix_lookup {
  pmix_process publisher;
  char key[512];
  pmix_value value;
} pmix_lookup;

typedef struct pmix_calls {
  int (*initialized)(void);
  int (*get)(const pmix_process *, const char *key, const pmix_info *, size_t, pmix_value **out);
  int (*publish)(const pmix_info *, size_t count);
  int (*lookup)(pmix_lookup *, size_t count, const pmix_info *, size_t);
} pmix_calls;

static const char *const call_names[] = {"PMIx_Initialized", "PMIx_Get", "PMIx_Publish",
                                         "PMIx_Lookup"};

static const double tick_seconds = 0.1;
/* The ranks of a sound job do not start at the same instant. */
static const double skew_seconds = 1.5;
/* One launcher serves all ranks, so they ask it seldom. */
enum { ANSWERS_PER_TIMEOUT = 20 };

typedef struct lk_roll_call {
  lk_world *world;
  lk_ticker ticker;
  void *library;
  pmix_calls pmix;
  pmix_process own;
  int answers, answers_heard;
  double seconds, since_answer, since_heard;
} roll_call;

/* Open MPI 4 loads PMIx only within MPI_Init, so it is sought until it is there. */
static bool is_pmix_running(roll_call *self) {
  if (self->pmix.initialized) return self->pmix.initialized();
  if (!self->library) self->library = dlopen("libpmix.so.2", RTLD_LAZY | RTLD_NOLOAD);
  void *found[LK_COUNT(call_names)];
  _Static_assert(sizeof found == sizeof self->pmix, "each call has a name");
  for (size_t i = 0; i < LK_COUNT(call_names); i++) {
    found[i] = dlsym(self->library ? self->library : RTLD_DEFAULT, call_names[i]);
    if (!found[i]) return false;
  }
  memcpy(&self->pmix, (const void *)found, sizeof found);
  return self->pmix.initialized();
}

static lk_text key_of(const roll_call *self, uint32_t rank, int answer) {
  lk_text key = {0};
  lk_text_add(&key, "", "lockstep.%s.%u.%d", self->own.job, rank, answer);
  return key;
}

static void post_answer(roll_call *self) {
  pmix_info info = {.value = {.type = PMIX_BOOL, .flag = true}};
  snprintf(info.key, sizeof info.key, "%.511s", key_of(self, self->own.rank, self->answers).text);
  if (self->pmix.publish(&info, 1) == PMIX_SUCCESS) self->answers++;
}

static bool is_posted(const roll_call *self, uint32_t rank, int answer) {
  pmix_lookup wanted = {0};
  snprintf(wanted.key, sizeof wanted.key, "%.511s", key_of(self, rank, answer).text);
  return self->pmix.lookup(&wanted, 1, NULL, 0) == PMIX_SUCCESS;
}

/* What the launcher knows of a rank, as text. Empty if it does not know. */
static lk_text ask(const roll_call *self, uint32_t rank, const char *key) {
  pmix_process process = self->own;
  process.rank = rank;
  pmix_value *value = NULL;
  lk_text text = {0};
  if (self->pmix.get(&process, key, NULL, 0, &value) != PMIX_SUCCESS || !value) return text;
  if (value->type == PMIX_STRING) lk_text_add(&text, "", "%s", value->string);
  if (value->type == PMIX_UINT32) lk_text_add(&text, "", "%u", value->number);
  if (value->type == PMIX_STRING) free(value->string);
  free(value);
  return text;
}

static bool is_overdue(const roll_call *self) {
  return self->since_heard > self->world->timeout + (self->answers_heard ? 0 : skew_seconds);
}

static void call_next_rank(roll_call *self) {
  uint32_t size = (uint32_t)strtoul(ask(self, whole_job, "pmix.job.size").text, NULL, 10);
  if (size == 0) return;
  uint32_t next = (self->own.rank + 1) % size;
  for (; is_posted(self, next, self->answers_heard); self->answers_heard++)
    self->since_heard = 0;
  /* A launcher that keeps no answers would make every rank look absent. */
  if (!is_overdue(self) || !is_posted(self, self->own.rank, 0)) return;
  lk_text host = ask(self, next, "pmix.hname");
  lk_text verdict = {0};
  lk_text_add(&verdict, "",
              "rank %u on %s has been silent for %g s at start-up: it has not reached MPI_Init, or "
              "has stopped there",
              next, host.length ? host.text : "an unknown host", self->world->timeout);
  lk_watchdog_rule(self->world, verdict.text, true, 0);
}

/* While the ranks answer, start-up counts as slow work. */
static void tick(void *context, double seconds) {
  roll_call *self = context;
  double timeout = self->world->timeout;
  self->seconds += seconds;
  self->since_answer += seconds;
  self->since_heard += seconds;
  bool is_slow = self->seconds > timeout / 4;
  bool is_hopeless = self->seconds > (LK_SLOW_WORK_TIMEOUTS - 1) * timeout + skew_seconds;
  if (!is_slow || is_hopeless || lk_watchdog_has_ruled(self->world) || !is_pmix_running(self))
    return;
  if (self->since_answer < timeout / ANSWERS_PER_TIMEOUT) return;
  self->since_answer = 0;
  post_answer(self);
  call_next_rank(self);
  lk_watchdog_feed(self->world);
}

lk_status lk_roll_call_begin(lk_world *world) {
  lk_watchdog_expect_food(world, "starting MPI");
  const char *job = getenv("PMIX_NAMESPACE");
  const char *rank = getenv("PMIX_RANK");
  if (!job || !rank) return LK_OK;
  roll_call *self = lk_calloc(1, sizeof *self);
  LK_ALLOCATED(self);
  world->mpi->roll_call = self;
  self->world = world;
  snprintf(self->own.job, sizeof self->own.job, "%s", job);
  self->own.rank = (uint32_t)strtoul(rank, NULL, 10);
  world->rank = (int)self->own.rank; /* For messages, until MPI knows. */
  return lk_ticker_start(&self->ticker, tick_seconds, tick, self);
}

void lk_roll_call_end(lk_world *world) {
  roll_call *self = world->mpi->roll_call;
  if (self) lk_ticker_stop(&self->ticker);
  if (self && self->library) dlclose(self->library);
  free(self);
  world->mpi->roll_call = NULL;
  lk_watchdog_expect_food(world, NULL);
}
