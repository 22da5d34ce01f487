/* A text matcher on ragged tokens: one tower for queries and one for documents, trained against
 * the other documents of the batch, and scored by top-k recall. It makes up its own data.
 *
 *   mpirun -np 2 two_towers RUN
 */
#include <lockstep/lockstep.h>

#include <stdio.h>
#include <stdlib.h>

enum { WORDS = 2000, TOPICS = 200, WIDTH = 32, LONGEST = 40, TOP = 5 };
enum { TRAINING_PAIRS = 12800, TEST_PAIRS = 1280, STEPS = 300 };
#define BATCH "128"

#define TRY(call)                                                                                  \
  do {                                                                                             \
    lk_status tried = (call);                                                                      \
    if (tried != LK_OK) return tried;                                                              \
  } while (0)

/* ---- The data: a query and its document draw most of their words from one topic ---- */

typedef struct texts {
  int64_t offsets[TRAINING_PAIRS + 1];
  int32_t tokens[TRAINING_PAIRS * LONGEST];
} texts;

static int draw(uint64_t *state, int count) {
  *state = *state * 6364136223846793005U + 1442695040888963407U;
  return (int)((*state >> 33) % (uint64_t)count);
}

static void write_text(texts *all, int pair, int topic, int longest, uint64_t *state) {
  int64_t end = all->offsets[pair] + 3 + draw(state, longest - 2);
  for (int64_t i = all->offsets[pair]; i < end; i++) {
    bool is_noise = draw(state, 4) == 0;
    all->tokens[i] = is_noise ? draw(state, WORDS) : topic + TOPICS * draw(state, WORDS / TOPICS);
  }
  all->offsets[pair + 1] = end;
}

static lk_status make_pairs(lk_data *data, texts *queries, texts *documents, int pairs) {
  uint64_t state = (uint64_t)pairs;
  for (int pair = 0; pair < pairs; pair++) {
    int topic = draw(&state, TOPICS);
    write_text(queries, pair, topic, 8, &state);
    write_text(documents, pair, topic, LONGEST, &state);
  }
  TRY(lk_data_add_array(data, "query", LK_I32, LK_SHAPE(queries->offsets[pairs]), queries->tokens));
  TRY(lk_data_add_array(data, "query.offsets", LK_I64, LK_SHAPE(pairs + 1), queries->offsets));
  TRY(lk_data_add_array(data, "document", LK_I32, LK_SHAPE(documents->offsets[pairs]),
                        documents->tokens));
  return lk_data_add_array(data, "document.offsets", LK_I64, LK_SHAPE(pairs + 1),
                           documents->offsets);
}

/* ---- The model ---- */

static lk_value tower(lk_graph *g, const char *input, const char *table_name) {
  lk_ragged text = lk_ragged_input(g, input, LK_I64, LK_SHAPE(LK_UNKNOWN));
  lk_value table = lk_parameter(g, table_name, LK_SHAPE(WORDS, WIDTH), (lk_init){.deviation = 0.1});
  text.rows = lk_dropout(g, lk_gather(g, table, text.rows, 0), 0.1);
  return lk_sequence_pool(g, text, LK_POOL_MEAN);
}

static lk_value row_sums(lk_graph *g, lk_value x) {
  return lk_reduce_sum(g, x, 1, (int[]){1}, true);
}

static lk_value unit_rows(lk_graph *g, lk_value x) {
  return lk_div(g, x, lk_sqrt(g, row_sums(g, lk_mul(g, x, x))));
}

/* Softmax cross-entropy of each query's own document among all. */
static lk_value contrastive_loss(lk_graph *g, lk_value own, lk_value all) {
  lk_value sharpness = lk_scalar(g, LK_F32, 10);
  lk_value total = row_sums(g, lk_exp(g, lk_mul(g, all, sharpness)));
  return lk_sub(g, lk_log(g, total), lk_mul(g, own, sharpness));
}

/* 1 where the query's own document is among the best. The margin covers rounding. */
static lk_value is_recalled(lk_graph *g, lk_value own, lk_value all) {
  lk_value last = lk_slice(g, lk_top_k(g, all, TOP, NULL), 1, TOP - 1, TOP, 1);
  return lk_cast(g, lk_less(g, last, lk_add(g, own, lk_scalar(g, LK_F32, 1e-5))), LK_F32);
}

typedef lk_value measure(lk_graph *g, lk_value own, lk_value all);

static lk_status build(lk_graph **out, measure *per_query) {
  TRY(lk_graph_create(out));
  lk_graph *g = *out;
  lk_value queries = tower(g, "query", "query.table");
  lk_value documents = tower(g, "document", "document.table");
  lk_value own = lk_cosine_similarity(g, queries, documents);
  queries = unit_rows(g, queries);
  documents = unit_rows(g, documents);
  /* This meets every query with every document of the global batch, on any number of ranks. */
  lk_graph_scope(g, "pairs");
  lk_value all = lk_linear(g, queries, documents, LK_NO_VALUE);
  lk_output(g, "mean", lk_reduce_mean(g, per_query(g, own, all), 0, NULL, false));
  return lk_graph_status(g);
}

/* ---- Training and scoring ---- */

typedef struct program {
  lk_world *world;
  lk_settings *settings;
  lk_data *training, *test;
  lk_graph *learner, *scorer;
  lk_trainer *trainer;
  texts texts[4];
} program;

static lk_status print_recall(const program *self, const char *when) {
  lk_evaluation recall;
  TRY(lk_evaluate(self->world, self->scorer, self->test, self->settings, &recall));
  if (lk_world_rank(self->world) == 0)
    printf("recall at %d of " BATCH " %s training: %.3f\n", TOP, when, recall.loss);
  return LK_OK;
}

static lk_status train(program *self, const char *folder) {
  char text[4096];
  snprintf(text, sizeof text, "%d", STEPS);
  TRY(lk_settings_set(self->settings, "steps", text));
  TRY(lk_settings_set(self->settings, "lr", "0.02"));
  lk_job job = {
      .graph = self->learner, .data = self->training, .settings = self->settings, .folder = folder};
  TRY(lk_trainer_create(self->world, &job, &self->trainer));
  while (!lk_trainer_progress(self->trainer)->finished)
    TRY(lk_trainer_step(self->trainer));
  snprintf(text, sizeof text, "%s/checkpoints/step-%08d/model.safetensors", folder, STEPS);
  return lk_settings_set(self->settings, "weights", text);
}

static lk_status run(program *self, const char *folder) {
  TRY(lk_world_create(&self->world));
  TRY(lk_data_create(&self->training));
  TRY(lk_data_create(&self->test));
  TRY(make_pairs(self->training, &self->texts[0], &self->texts[1], TRAINING_PAIRS));
  TRY(make_pairs(self->test, &self->texts[2], &self->texts[3], TEST_PAIRS));
  TRY(build(&self->learner, contrastive_loss));
  TRY(build(&self->scorer, is_recalled));
  TRY(lk_settings_create(&self->settings));
  TRY(lk_settings_set(self->settings, "loss", "model"));
  TRY(lk_settings_set(self->settings, "batch", BATCH));
  TRY(print_recall(self, "before"));
  TRY(train(self, folder));
  return print_recall(self, "after");
}

int main(int count, char **words) {
  if (count != 2) {
    fprintf(stderr, "usage: two_towers RUN\n");
    return 2;
  }
  static program self;
  lk_status status = run(&self, words[1]);
  if (status != LK_OK) fprintf(stderr, "two_towers: %s\n", lk_error_message());
  lk_trainer_destroy(self.trainer);
  lk_graph_destroy(self.learner);
  lk_graph_destroy(self.scorer);
  lk_settings_destroy(self.settings);
  lk_data_destroy(self.training);
  lk_data_destroy(self.test);
  lk_world_destroy(self.world);
  return status == LK_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
