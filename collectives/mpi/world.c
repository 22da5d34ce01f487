/* Starting and ending MPI, and finding out which processes share memory and cores. */
#include "collectives/mpi/transport.h"

#include "runtime/device.h"

#include <lockstep/mpi.h>

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool was_launched(void) {
  return getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK");
}

/* Probing networks takes Open MPI over a second and prints errors that mean nothing, so a job on
 * one host skips it. What the user has set wins. */
static void skip_networks_on_one_host(void) {
  const char *all = getenv("OMPI_COMM_WORLD_SIZE");
  const char *here = getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (!all || !here || strcmp(all, here) != 0 || getenv("OMPI_MCA_pml")) return;
  setenv("OMPI_MCA_pml", "ob1", 0);
  setenv("OMPI_MCA_btl", "^tcp,ofi,openib,uct,usnic,smcuda", 0);
  setenv("OMPI_MCA_osc", "sm", 0);
  setenv("OMPI_MCA_coll", "^ucc,hcoll", 0);
}

/* Over TCP, Open MPI aborts a rank whose peer has died, and mpirun may then blame the survivor. A
 * pause before the abort lets it name the rank that died. */
static void let_the_dead_be_named(void) {
  setenv("OMPI_MCA_opal_abort_delay", "2", 0);
}

static lk_status open_communicators(lk_world *world, MPI_Comm comm) {
  struct lk_mpi *mpi = world->mpi;
  int rank = 0;
  int size = 0;
  LK_MPI(MPI_Comm_dup(comm, &mpi->all));
  LK_MPI(MPI_Comm_set_errhandler(mpi->all, MPI_ERRORS_RETURN));
  LK_MPI(MPI_Comm_rank(mpi->all, &rank));
  LK_MPI(MPI_Comm_size(mpi->all, &size));
  world->rank = rank;
  world->size = size;
  LK_MPI(MPI_Comm_dup(mpi->all, &mpi->background));
  LK_MPI(MPI_Comm_dup(mpi->all, &mpi->gradients));
  LK_MPI(MPI_Comm_dup(mpi->all, &mpi->heartbeats));

  int threading = 0;
  LK_MPI(MPI_Query_thread(&threading));
  LK_MPI(MPI_Allreduce(MPI_IN_PLACE, &threading, 1, MPI_INT, MPI_MIN, mpi->all));
  world->has_background = size == 1 || threading == MPI_THREAD_MULTIPLE;
  world->hosts = lk_calloc((size_t)size, sizeof *world->hosts);
  LK_ALLOCATED(world->hosts);
  LK_MPI(MPI_Allgather(&world->own_host, sizeof world->own_host, MPI_BYTE, world->hosts,
                       sizeof world->own_host, MPI_BYTE, mpi->all));
  return LK_OK;
}

static lk_status add_transport(lk_world *world) {
  world->mpi = lk_calloc(1, sizeof *world->mpi);
  LK_ALLOCATED(world->mpi);
  *world->mpi = (struct lk_mpi){
      .group = MPI_COMM_NULL, .leaders = MPI_COMM_NULL, .lock = PTHREAD_RWLOCK_INITIALIZER};
  return LK_OK;
}

/* Open MPI makes a job of one out of a process whose launcher it cannot reach. */
static lk_status require_launched_size(const lk_world *world) {
  const char *text = getenv("OMPI_COMM_WORLD_SIZE");
  if (!text) text = getenv("PMI_SIZE");
  long launched = text ? strtol(text, NULL, 10) : 1;
  LK_REQUIRE(world->size > 1 || launched <= 1,
             "this process is one of %ld, but MPI finds no others: its launcher has ended, or is "
             "not the mpirun of the Open MPI that Lockstep was built with",
             launched);
  return LK_OK;
}

static lk_status start_mpi(lk_world *world, bool is_running) {
  LK_TRY(add_transport(world));
  if (!is_running) {
    skip_networks_on_one_host();
    let_the_dead_be_named();
  }
  LK_TRY(lk_roll_call_begin(world));
  if (!is_running) {
    int provided = 0;
    LK_MPI(MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided));
    world->mpi->started_here = true;
  }
  LK_TRY(open_communicators(world, MPI_COMM_WORLD));
  return require_launched_size(world);
}

/* There is no roll call, since the launcher's ranks are not this world's. Duplicating blocks, so a
 * wait that can be given up comes first. */
static lk_status adopt_communicator(lk_world *world, MPI_Comm comm) {
  int is_between_groups = 0;
  int rank = 0;
  LK_MPI(MPI_Comm_test_inter(comm, &is_between_groups));
  LK_REQUIRE(!is_between_groups, "a world needs an intracommunicator");
  LK_MPI(MPI_Comm_rank(comm, &rank));
  world->rank = rank;
  LK_TRY(add_transport(world));
  lk_watchdog_expect_food(world, "waiting for the other ranks of its communicator");
  MPI_Request request = MPI_REQUEST_NULL;
  LK_MPI_LOCKED(world, MPI_Ibarrier(comm, &request));
  LK_TRY(lk_mpi_wait(world, (lk_deadline){0}, &request, "the other ranks"));
  return open_communicators(world, comm);
}

/* Each core counts in equal parts for the processes that may run on it. */
static lk_status count_cores(lk_world *world, MPI_Comm host) {
  cpu_set_t mine;
  CPU_ZERO(&mine);
  sched_getaffinity(0, sizeof mine, &mine);
  int users[CPU_SETSIZE];
  for (size_t core = 0; core < CPU_SETSIZE; core++)
    users[core] = CPU_ISSET(core, &mine) ? 1 : 0;
  if (host != MPI_COMM_NULL)
    LK_MPI(MPI_Allreduce(MPI_IN_PLACE, users, CPU_SETSIZE, MPI_INT, MPI_SUM, host));
  double share = 1e-6;
  for (size_t core = 0; core < CPU_SETSIZE; core++)
    if (CPU_ISSET(core, &mine)) share += 1.0 / users[core];
  world->cores = LK_MAX((int)share, 1);
  return LK_OK;
}

static bool can_share_memory(lk_world *world, MPI_Comm host) {
  void *trial = NULL;
  if (lk_mpi_share(world, host, 1, &trial) != LK_OK) {
    lk_notice("ranks on this host use MPI and not shared memory, which is slower: %s",
              lk_error_message());
    return false;
  }
  lk_free_pages(trial, 1);
  const char *wish = getenv("LOCKSTEP_SHARED_MEMORY");
  return !wish || strcmp(wish, "0") != 0;
}

static lk_status split_host(lk_world *world, MPI_Comm host) {
  LK_TRY(count_cores(world, host));
  LK_MPI(MPI_Comm_rank(host, &world->host_rank));
  int color = can_share_memory(world, host) ? 0 : 1 + world->rank;
  LK_MPI(MPI_Comm_split(host, color, world->rank, &world->mpi->group));
  LK_MPI(MPI_Comm_rank(world->mpi->group, &world->group_rank));
  LK_MPI(MPI_Comm_size(world->mpi->group, &world->group_size));
  return LK_OK;
}

/* `sizes` has a place per rank. */
static lk_status list_groups(lk_world *world, int *sizes) {
  bool leads = world->group_rank == 0;
  int size = leads ? world->group_size : 0;
  int leader = world->rank;
  struct lk_mpi *mpi = world->mpi;
  LK_MPI(MPI_Comm_split(mpi->all, leads ? 0 : MPI_UNDEFINED, world->rank, &mpi->leaders));
  LK_MPI(MPI_Allgather(&size, 1, MPI_INT, sizes, 1, MPI_INT, mpi->all));
  LK_MPI(MPI_Bcast(&leader, 1, MPI_INT, 0, mpi->group));
  size_t members = 0;
  world->group_count = 0;
  for (int rank = 0; rank < world->size; rank++) {
    if (rank == leader) world->group = world->group_count;
    if (sizes[rank] == 0) continue;
    world->groups[world->group_count++] =
        (lk_group){rank, {members, members + (size_t)sizes[rank]}};
    members += (size_t)sizes[rank];
  }
  return LK_OK;
}

static lk_status form_groups(lk_world *world) {
  MPI_Comm host = MPI_COMM_NULL;
  LK_MPI(MPI_Comm_split_type(world->mpi->all, MPI_COMM_TYPE_SHARED, world->rank, MPI_INFO_NULL,
                             &host));
  lk_status status = split_host(world, host);
  MPI_Comm_free(&host);
  LK_TRY(status);
  int *sizes = lk_calloc((size_t)world->size, sizeof *sizes);
  LK_ALLOCATED(sizes);
  status = list_groups(world, sizes);
  free(sizes);
  return status;
}

/* The rest of the launcher's processes on this host may be training too, and cannot be asked. So
 * each leaves them their share of the cores, and their GPUs. */
static void leave_room_for_other_worlds(lk_world *world) {
  const char *count = getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  const char *rank = getenv("OMPI_COMM_WORLD_LOCAL_RANK");
  if (!count || !rank) return;
  long share = sysconf(_SC_NPROCESSORS_ONLN) / LK_MAX(strtol(count, NULL, 10), 1);
  world->cores = (int)LK_MIN(world->cores, LK_MAX(share, 1));
  world->host_rank = (int)LK_MAX(strtol(rank, NULL, 10), 0);
}

/* Which processes make up a world. */
typedef struct membership {
  enum { ALONE, ALL_LAUNCHED, COMMUNICATOR } kind;
  MPI_Comm comm;
} membership;

static lk_status find_others(lk_world *world, membership who) {
  int is_running = 0;
  int has_ended = 0;
  LK_MPI(MPI_Initialized(&is_running));
  LK_MPI(MPI_Finalized(&has_ended));
  LK_REQUIRE(!has_ended, "MPI has ended in this process and cannot start again: keep one world");
  if (who.kind == ALL_LAUNCHED)
    return is_running || was_launched() ? start_mpi(world, is_running) : LK_OK;
  LK_REQUIRE(is_running, "a world on a communicator needs MPI_Init_thread() first");
  LK_REQUIRE(who.comm != MPI_COMM_NULL, "the communicator is MPI_COMM_NULL");
  return adopt_communicator(world, who.comm);
}

static lk_status start_watching(lk_world *world) {
  lk_roll_call_end(world);
  if (world->size == 1) return LK_OK;
  if (world->has_background) return lk_heartbeats_start(world);
  lk_notice("MPI was started without MPI_THREAD_MULTIPLE, so there are no heartbeats: a stalled "
            "rank is not named, and ends the job only after ten times the timeout");
  return LK_OK;
}

static lk_status join(lk_world *world, membership who) {
  LK_TRY(lk_watchdog_start(world));
  if (who.kind != ALONE) LK_TRY(find_others(world, who));
  world->groups = lk_calloc((size_t)world->size, sizeof *world->groups);
  LK_ALLOCATED(world->groups);
  world->groups[0] = (lk_group){.members = {0, 1}};
  LK_TRY(world->size > 1 ? form_groups(world) : count_cores(world, MPI_COMM_NULL));
  if (who.kind == COMMUNICATOR) leave_room_for_other_worlds(world);
  return world->mpi ? start_watching(world) : LK_OK;
}

static lk_status create(membership who, double timeout, lk_world **out) {
  *out = NULL;
  LK_REQUIRE(timeout > 0, "the timeout must be above 0 seconds, and is %g", timeout);
  lk_world *world = lk_calloc(1, sizeof *world);
  LK_ALLOCATED(world);
  *world = (lk_world){.size = 1,
                      .group_count = 1,
                      .group_size = 1,
                      .has_background = true,
                      .timeout = timeout,
                      .collective_name = ""};
  lk_begin_activity(LK_WORKING, "work of its own");
  gethostname(world->own_host.text, sizeof world->own_host.text - 1);
  lk_status status = join(world, who);
  if (status != LK_OK) {
    world->broken = true;
    lk_world_destroy(world);
    return status;
  }
  *out = world;
  return LK_OK;
}

lk_status lk_world_create(lk_world **out) {
  return create((membership){ALL_LAUNCHED}, LK_DEFAULT_TIMEOUT, out);
}

lk_status lk_world_create_within(double timeout, lk_world **out) {
  return create((membership){ALL_LAUNCHED}, timeout, out);
}

lk_status lk_world_create_on(MPI_Comm comm, double timeout, lk_world **out) {
  return create((membership){COMMUNICATOR, comm}, timeout, out);
}

lk_status lk_world_create_alone(lk_world **out) {
  return create((membership){ALONE}, LK_DEFAULT_TIMEOUT, out);
}

/* Some rank may still be at work, so the heartbeats go on until all have come. */
static lk_status wait_for_all(lk_world *world) {
  MPI_Request request = MPI_REQUEST_NULL;
  lk_world_begin_collective(world, "the end of the job");
  LK_MPI_LOCKED(world, MPI_Ibarrier(world->mpi->all, &request));
  return lk_mpi_wait(world, (lk_deadline){0}, &request, "the other ranks");
}

static lk_status end_mpi(lk_world *world) {
  struct lk_mpi *mpi = world->mpi;
  LK_TRY(wait_for_all(world));
  lk_watchdog_expect_food(world, "ending MPI");
  LK_TRY(lk_heartbeats_stop(world));
  MPI_Comm *comms[] = {&mpi->leaders,   &mpi->group,      &mpi->heartbeats,
                       &mpi->gradients, &mpi->background, &mpi->all};
  for (size_t i = 0; i < LK_COUNT(comms); i++)
    if (*comms[i] != MPI_COMM_NULL) LK_MPI(MPI_Comm_free(comms[i]));
  if (mpi->started_here) LK_MPI(MPI_Finalize());
  return LK_OK;
}

/* A caller may be about to print the last error, so this keeps it. */
static void leave(lk_world *world) {
  char message[LK_MESSAGE_BYTES];
  snprintf(message, sizeof message, "%s", lk_error_message());
  if (!world->broken && end_mpi(world) != LK_OK) lk_watchdog_escalate(world);
  lk_world_give_up(world);
  lk_roll_call_end(world);
  lk_heartbeats_stop(world);
  lk_set_message("%s", message);
}

void lk_world_destroy(lk_world *world) {
  if (!world) return;
  if (world->mpi) leave(world);
  lk_watchdog_stop(world);
  free(world->mpi);
  free(world->hosts);
  free(world->groups);
  free(world);
}

int lk_world_rank(const lk_world *world) {
  return world->rank;
}

int lk_world_size(const lk_world *world) {
  return world->size;
}

bool lk_world_reports_errors(const lk_world *world) {
  if (lk_watchdog_has_ruled(world)) return lk_watchdog_is_author(world);
  return world->rank == 0 || world->broken;
}
