/* Starting and ending MPI, and finding out which processes share memory and cores. */
#include "collectives/mpi/transport.h"

#include "runtime/device.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

static const double startup_patience = 600;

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

static lk_status start_mpi(lk_world *world, bool is_running) {
  world->mpi = lk_calloc(1, sizeof *world->mpi);
  LK_ALLOCATED(world->mpi);
  *world->mpi = (struct lk_mpi){MPI_COMM_NULL, MPI_COMM_NULL, MPI_COMM_NULL, MPI_COMM_NULL, false};
  int threading = 0;
  if (!is_running) {
    skip_networks_on_one_host();
    LK_MPI(MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &threading));
    world->mpi->started_here = true;
  }
  LK_MPI(MPI_Comm_dup(MPI_COMM_WORLD, &world->mpi->all));
  LK_MPI(MPI_Comm_set_errhandler(world->mpi->all, MPI_ERRORS_RETURN));
  LK_MPI(MPI_Comm_rank(world->mpi->all, &world->rank));
  LK_MPI(MPI_Comm_size(world->mpi->all, &world->size));
  LK_MPI(MPI_Comm_dup(world->mpi->all, &world->mpi->background));
  LK_MPI(MPI_Query_thread(&threading));
  LK_MPI(MPI_Allreduce(MPI_IN_PLACE, &threading, 1, MPI_INT, MPI_MIN, world->mpi->all));
  world->has_background = world->size == 1 || threading == MPI_THREAD_MULTIPLE;
  return LK_OK;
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

static lk_status find_others(lk_world *world) {
  int is_running = 0;
  int has_ended = 0;
  LK_MPI(MPI_Initialized(&is_running));
  LK_MPI(MPI_Finalized(&has_ended));
  LK_REQUIRE(!has_ended, "MPI has ended in this process and cannot start again: keep one world");
  return is_running || was_launched() ? start_mpi(world, is_running) : LK_OK;
}

static lk_status join(lk_world *world, bool alone) {
  if (!alone) LK_TRY(find_others(world));
  world->groups = lk_calloc((size_t)world->size, sizeof *world->groups);
  LK_ALLOCATED(world->groups);
  world->groups[0] = (lk_group){.members = {0, 1}};
  return world->size > 1 ? form_groups(world) : count_cores(world, MPI_COMM_NULL);
}

static lk_status create(bool alone, lk_world **out) {
  *out = NULL;
  lk_world *world = lk_calloc(1, sizeof *world);
  LK_ALLOCATED(world);
  *world = (lk_world){.size = 1,
                      .group_count = 1,
                      .group_size = 1,
                      .has_background = true,
                      .patience = startup_patience};
  lk_status status = join(world, alone);
  if (status != LK_OK) {
    world->broken = true;
    lk_world_destroy(world);
    return status;
  }
  *out = world;
  return LK_OK;
}

lk_status lk_world_create(lk_world **out) {
  return create(false, out);
}

lk_status lk_world_create_alone(lk_world **out) {
  return create(true, out);
}

void lk_world_destroy(lk_world *world) {
  if (!world) return;
  struct lk_mpi *mpi = world->mpi;
  if (mpi && !world->broken) {
    if (mpi->leaders != MPI_COMM_NULL) MPI_Comm_free(&mpi->leaders);
    if (mpi->group != MPI_COMM_NULL) MPI_Comm_free(&mpi->group);
    MPI_Comm_free(&mpi->background);
    MPI_Comm_free(&mpi->all);
    if (mpi->started_here) MPI_Finalize();
  }
  free(mpi);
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
  return world->rank == 0 || world->broken;
}
