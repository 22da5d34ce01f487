/* The cost model of docs/clusters.md. `cluster_cost table` prints its figures for GPUs, and
 * `tests/hosts.sh 4 cluster_cost` checks it against jobs on slow links between simulated hosts. */
#include "bench/delay_line.h"
#include "tests/support/hosts.h"
#include "tests/support/models.h"

#include <math.h>

/* ---- The model ---- */

typedef struct cluster {
  double hosts, replicas_each;
  double bytes_per_second;      /* Of the slowest link, each way. */
  double near_hop, network_hop; /* In seconds. */
} cluster;

typedef struct job {
  double parameters, buckets, norm_layers;
  double gradient_bytes, weight_bytes; /* Per parameter, on the wire. */
  bool syncs_norms;
} job;

typedef struct cost {
  double bytes; /* That a link carries each way in a step. */
  double transfer, bucket_latency, sum_latency;
} cost;

/* The loss's totals, and two checks that no rank has failed. */
enum { SUMS_OF_ANY_STEP = 3 };

static cost cost_of(job work, cluster on) {
  double replicas = on.hosts * on.replicas_each;
  double ring = (replicas - on.hosts) * on.near_hop + (on.hosts - 1) * on.network_hop;
  double tree = 2 * ((on.replicas_each - 1) * on.near_hop + ceil(log2(on.hosts)) * on.network_hop);
  double norm_sums = work.syncs_norms ? 2 * work.norm_layers : fmin(work.norm_layers, 1);
  double bytes =
      (replicas - 1) / replicas * work.parameters * (work.gradient_bytes + work.weight_bytes);
  return (cost){bytes, bytes / on.bytes_per_second, 2 * work.buckets * ring,
                (SUMS_OF_ANY_STEP + norm_sums) * tree};
}

/* ---- For GPUs ---- */

static void print_rows(const char *name, double parameters, double norm_layers) {
  /* The fp32 vectors of a bf16 model have a bucket of their own. */
  double buckets = ceil(4 * parameters / (25 << 20)) + 1;
  static const int counts[] = {8, 16, 64, 256, 1024};
  for (size_t i = 0; i < LK_COUNT(counts); i++) {
    cluster on = {counts[i] / 8.0, 8, counts[i] > 8 ? 50e9 : 200e9, 1e-6, 5e-6};
    cost with = cost_of((job){parameters, buckets, norm_layers, 4, 2, true}, on);
    cost without = cost_of((job){parameters, buckets, norm_layers, 4, 2, false}, on);
    printf("| %s | %d | %.0f | %.1f | %.2f | %.2f | %.2f |\n", name, counts[i], with.bytes / 1e6,
           1e3 * with.transfer, 1e3 * with.bucket_latency, 1e3 * with.sum_latency,
           1e3 * without.sum_latency);
  }
}

/* ---- The check ---- */

enum { HOSTS = 4, STEPS = 5, NORM_LAYERS = 3 };
static const double link_bits_per_second = 4e6;
static const double hop_seconds = 0.1;
/* Under load a link's queue is full, and each round's handshake waits in it. */
static const double queue_seconds = 0.1;

static double fastest_step(void) {
  static const char key[] = "\"step_ms\":";
  double least = INFINITY;
  /* The first step starts unevenly. */
  const char *rest = strchr(text_of("run/metrics.jsonl"), '\n');
  while ((rest = strstr(rest + 1, key)))
    least = fmin(least, strtod(rest + strlen(key), NULL) / 1e3);
  return least;
}

static double seconds_per_step(int hosts, const char *options) {
  use_hosts(hosts, 1);
  train_on_hosts(hosts, test_text("--batch 8 --steps %d --checkpoint-every 0 %s", STEPS, options));
  return fastest_step();
}

static void compare(const char *what, double measured, double modelled, const char *unit) {
  print_message("| %s | %.3g %s | %.3g %s | %.2f |\n", what, modelled, unit, measured, unit,
                measured / modelled);
  expect(fabs(log(measured / modelled)) < log(1.33), "the model is off by over a third");
}

static void shape_links(const char *verb, const char *rule) {
  run_command(test_text("tc qdisc %s dev switch root %s", verb, rule));
  for (int host = 2; host <= HOSTS; host++)
    run_command(test_text("ip netns exec host%d tc qdisc %s dev eth0 root %s", host, verb, rule));
}

static void lift_limits(void *unused) {
  shape_links("delete", "");
}

static void bytes_and_their_time_match(void **state) {
  save_wide_job();
  shape_links("add",
              test_text("tbf rate %.0f burst 4k latency %gs", link_bits_per_second, queue_seconds));
  release_later(lift_limits, NULL);
  for (int hosts = 2; hosts <= HOSTS; hosts *= 2) {
    for (int size = 4; size >= 2; size /= 2) {
      const char *wire = size == 4 ? "fp32" : "bf16";
      cost want = cost_of((job){WIDE_PARAMETERS, 1, 0, size, 4},
                          (cluster){hosts, 1, link_bits_per_second / 8, 0, queue_seconds});
      double before = bytes_sent_by(2);
      double seconds = seconds_per_step(hosts, test_text("--gradient-wire %s", wire));
      const char *what = test_text("%d hosts, %s gradients", hosts, wire);
      compare(what, (bytes_sent_by(2) - before) / STEPS / 1e6, want.bytes / 1e6, "MB");
      compare(what, seconds, want.transfer + want.bucket_latency, "s");
    }
  }
}

static void latencies_match(void **state) {
  save_job(residual_net(lk_gelu), labelled_images(64));
  start_delay_line(HOSTS);
  set_delay(hop_seconds);
  for (int hosts = 2; hosts <= HOSTS; hosts *= 2) {
    for (int syncs = 1; syncs >= 0; syncs--) {
      cost want = cost_of((job){.buckets = 1, .norm_layers = NORM_LAYERS, .syncs_norms = syncs},
                          (cluster){hosts, 1, INFINITY, 0, hop_seconds});
      compare(test_text("%d hosts, %s sync batch norm", hosts, syncs ? "with" : "without"),
              seconds_per_step(hosts, syncs ? "" : "--no-sync-bn"),
              want.bucket_latency + want.sum_latency, "s");
    }
  }
  double overlapped = seconds_per_step(2, "--bucket-mb 0");
  set_variable("LOCKSTEP_OVERLAP", "0");
  double in_turn = seconds_per_step(2, "--bucket-mb 0");
  print_message("with a bucket per tensor, a step takes %.3g s, and %.3g s without overlap\n",
                overlapped, in_turn);
  expect(overlapped < in_turn, "overlap gains nothing");
}

int main(int count, char **words) {
  if (count == 2 && strcmp(words[1], "table") == 0) {
    print_rows("ResNet-50", 25557032, 53);
    print_rows("GPT-2", 124439808, 0);
    return 0;
  }
  if (!is_on_simulated_hosts(HOSTS)) return 1;
  const struct CMUnitTest tests[] = {TEST(bytes_and_their_time_match), TEST(latencies_match)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
