/* The communicator by itself, between processes that share no memory. Given arguments, this program
 * is a rank that runs the check that they name. */
#include "collectives/host_comm.h"
#include "runtime/device.h"
#include "tests/support/faults.h"

#include <unistd.h>

typedef struct rank_state {
  lk_world *world;
  lk_comm *comm;
  float *values;
  size_t count;
  const char *signal_file;
} rank_state;

/* Small whole numbers, so sums are exact. The period is prime, so a misplaced piece shows. */
static float value_at(size_t index, int rank) {
  return (float)(index % 8191 + (size_t)rank);
}

static void fill(const rank_state *self) {
  for (size_t i = 0; i < self->count; i++)
    self->values[i] = value_at(i, self->comm->rank);
}

static lk_status require_sum_of(const rank_state *self, int ranks, lk_range range) {
  for (size_t i = range.begin; i < range.end; i++) {
    float want = 0;
    for (int rank = 0; rank < ranks; rank++)
      want += value_at(i, rank);
    LK_REQUIRE(self->values[i] == want, "element %zu is %g, and not %g", i, self->values[i], want);
  }
  return LK_OK;
}

static lk_status moves_every_byte(const rank_state *self) {
  lk_comm *comm = self->comm;
  lk_range all = {0, self->count};
  size_t bytes = self->count * sizeof(float);
  fill(self);
  LK_TRY(lk_world_broadcast(self->world, self->values, bytes));
  LK_TRY(require_sum_of(self, 1, all));

  fill(self);
  bool sends = comm->rank == 0;
  LK_TRY(lk_world_exchange(self->world, 1, self->values, sends ? bytes : 0, 0, self->values,
                           sends ? 0 : bytes));
  LK_TRY(require_sum_of(self, 1, all));

  fill(self);
  LK_TRY(comm->reduce_scatter(comm, self->values, 0, self->count));
  LK_TRY(comm->all_gather(comm, self->values, sizeof(float), self->count));
  LK_TRY(comm->barrier(comm));
  return require_sum_of(self, comm->size, all);
}

/* Rank 1 finishes the sum while rank 0, which has only begun it, makes no call of ours. */
static lk_status sums_in_the_background(const rank_state *self) {
  lk_comm *comm = self->comm;
  fill(self);
  char has_begun = 1;
  if (comm->rank == 1) LK_TRY(lk_world_exchange(self->world, 0, NULL, 0, 0, &has_begun, 1));
  LK_TRY(comm->reduce_scatter(comm, self->values, 0, self->count));
  if (comm->rank == 0) LK_TRY(lk_world_exchange(self->world, 1, &has_begun, 1, 1, NULL, 0));
  while (comm->rank == 0 && !lk_exists(self->signal_file))
    usleep(1000);
  LK_TRY(comm->barrier(comm));
  if (comm->rank == 1) LK_TRY(lk_write_file(self->signal_file, "", 0));
  return require_sum_of(self, comm->size, lk_own_shard(comm, self->count));
}

/* The words are the check, a count of floats, and a file's path. */
static lk_status be_a_rank(char **words) {
  rank_state self = {.count = strtoull(words[1], NULL, 10), .signal_file = words[2]};
  lk_host_comms *comms = NULL;
  LK_TRY(lk_world_create(&self.world));
  LK_TRY(lk_host_comms_create(self.world, 1, LK_F32, &comms));
  LK_TRY(lk_alloc_pages(self.count * sizeof(float), (void **)&self.values));
  self.comm = lk_host_comm(comms, 0);
  LK_TRY(strcmp(words[0], "moves") == 0 ? moves_every_byte(&self) : sums_in_the_background(&self));
  lk_host_comms_destroy(comms);
  lk_world_destroy(self.world);
  return LK_OK;
}

static void run_on_two_ranks(const char *check, size_t bytes) {
  launch_this_program();
  set_variable("LOCKSTEP_SHARED_MEMORY", "0");
  lockstep_output(2, test_text("%s %zu @signal", check, bytes / sizeof(float)));
}

/* Either way, each rank's half takes several messages and ends in a short one. */
static void large_buffers_arrive_whole(void **state) {
  size_t mebibytes = wants_long_form() ? 2100 : 35;
  run_on_two_ranks("moves", (mebibytes << 20) + 100);
}

static void sums_between_hosts_go_on_in_the_background(void **state) {
  run_on_two_ranks("overlaps", (size_t)8 << 20);
}

int main(int count, char **words) {
  if (count > 1) {
    lk_status status = be_a_rank(words + 1);
    if (status != LK_OK) fprintf(stderr, "%s\n", lk_error_message());
    return status != LK_OK;
  }
  const struct CMUnitTest tests[] = {
      TEST(large_buffers_arrive_whole),
      TEST(sums_between_hosts_go_on_in_the_background),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
