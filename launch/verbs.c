#include "launch/verbs.h"

#include "launch/bench_collectives.h"
#include "launch/progress.h"
#include "launch/signals.h"

#include <inttypes.h>
#include <jansson.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_first(const command *self) {
  return lk_world_rank(self->world) == 0;
}

static lk_status load_graph(command *self, lk_graph **out) {
  return lk_graph_load_on_all(self->world, self->target, out);
}

/* ---- train and resume ---- */

static void announce(const lk_trainer *trainer) {
  const lk_progress *progress = lk_trainer_progress(trainer);
  if (progress->finished) {
    printf("nothing to do: the run is at step %" PRId64 " of %" PRId64 "\n", progress->step,
           progress->total_steps);
  } else if (progress->step) {
    printf("resuming after step %" PRId64 " with %s\n", progress->step,
           lk_trainer_describe(trainer));
  } else {
    printf("training with %s\n", lk_trainer_describe(trainer));
  }
  fflush(stdout);
}

static lk_status take_steps(const command *self, lk_trainer *trainer) {
  bool talks = is_first(self) && !self->quiet;
  if (talks) announce(trainer);
  progress_printer printer = {0};
  while (!lk_trainer_progress(trainer)->finished) {
    lk_status status = lk_trainer_step(trainer);
    if (status != LK_OK) return status;
    if (talks) print_progress(&printer, lk_trainer_progress(trainer));
  }
  return LK_OK;
}

/* Takes the graph, which may be NULL, and frees it as soon as the trainer has its own copy. */
static lk_status run_job(command *self, lk_graph *graph, const char *folder) {
  lk_job job = {graph, self->data, self->eval_data, self->settings, folder};
  lk_trainer *trainer = NULL;
  lk_status status = lk_trainer_create(self->world, &job, &trainer);
  lk_graph_destroy(graph);
  pass_signals_to(trainer);
  if (status == LK_OK) status = take_steps(self, trainer);
  pass_signals_to(NULL);
  lk_trainer_destroy(trainer);
  return status;
}

static lk_status train(command *self) {
  lk_graph *graph = NULL;
  lk_status status = load_graph(self, &graph);
  if (status == LK_OK) return run_job(self, graph, self->out);
  lk_graph_destroy(graph);
  return status;
}

static lk_status resume(command *self) {
  return run_job(self, NULL, self->target);
}

/* ---- The others ---- */

static void print_json(const lk_evaluation *score) {
  json_t *object = json_pack("{s:I, s:o?, s:o*}", "samples", (json_int_t)score->samples, "loss",
                             json_real(score->loss), "accuracy",
                             score->has_accuracy ? json_real(score->accuracy) : NULL);
  json_dumpf(object, stdout, JSON_REAL_PRECISION(12));
  json_decref(object);
  printf("\n");
}

static lk_status evaluate(command *self) {
  lk_graph *graph = NULL;
  lk_evaluation score;
  lk_status status = load_graph(self, &graph);
  if (status == LK_OK) status = lk_evaluate(self->world, graph, self->data, self->settings, &score);
  if (status == LK_OK && is_first(self)) (self->json ? print_json : print_evaluation)(&score);
  lk_graph_destroy(graph);
  return status;
}

static lk_status predict(command *self) {
  lk_graph *graph = NULL;
  lk_status status = load_graph(self, &graph);
  if (status == LK_OK)
    status = (self->whole ? lk_predict_whole : lk_predict)(self->world, graph, self->data,
                                                           self->settings, self->out);
  lk_graph_destroy(graph);
  return status;
}

static lk_status export(command *self) {
  const char *ending = strrchr(self->out, '.');
  bool as_onnx = ending && strcmp(ending, ".onnx") == 0;
  if (!as_onnx && (!ending || strcmp(ending, ".safetensors") != 0))
    return lk_error(LK_INVALID, "%s must end in .onnx or .safetensors", self->out);
  lk_graph *graph = NULL;
  lk_status status = is_first(self) ? lk_graph_load(self->target, &graph) : LK_OK;
  if (graph)
    status = as_onnx ? lk_graph_save(graph, LK_FOR_INFERENCE, self->out)
                     : lk_graph_save_weights(graph, self->out);
  lk_graph_destroy(graph);
  return lk_world_agree(self->world, status);
}

static void print_verdict(const char *path, const char *fault, void *context) {
  printf("%-8s %s\n", fault ? "damaged" : "whole", path);
}

static void add_verdict(const char *path, const char *fault, void *parts) {
  json_array_append_new(
      parts, json_pack("{s:s, s:b, s:s*}", "path", path, "whole", !fault, "fault", fault));
}

static lk_status verify(const command *self) {
  if (!self->json) return lk_verify_run(self->target, print_verdict, NULL);
  json_t *parts = json_array();
  lk_status status = lk_verify_run(self->target, add_verdict, parts);
  json_t *report = json_pack("{s:b, s:o}", "whole", status == LK_OK, "parts", parts);
  json_dumpf(report, stdout, JSON_INDENT(2));
  json_decref(report);
  printf("\n");
  return status;
}

static lk_status inspect(command *self) {
  if (self->verify) return lk_world_agree(self->world, is_first(self) ? verify(self) : LK_OK);
  char *text = NULL;
  lk_status status = is_first(self) ? lk_inspect(self->target, self->data, self->settings,
                                                 self->json, self->dot, &text)
                                    : LK_OK;
  if (text) fputs(text, stdout);
  free(text);
  return lk_world_agree(self->world, status);
}

static lk_status report(command *self) {
  char usual[PATH_MAX];
  snprintf(usual, sizeof usual, "%s/report.html", self->target);
  const char *path = self->out ? self->out : usual;
  lk_status status = is_first(self) ? lk_write_report(self->target, path) : LK_OK;
  if (status == LK_OK && is_first(self)) printf("%s\n", path);
  return lk_world_agree(self->world, status);
}

enum { TRAINING_OPTIONS = OPTION_DATA | OPTION_EVAL_DATA | OPTION_QUIET };

const verb verbs[] = {
    {"train",
     "MODEL.onnx --data DATA --out RUN [options]",
     "Train a model, and keep its checkpoints and metrics in the folder RUN",
     LK_IN_TRAIN,
     TRAINING_OPTIONS | OPTION_OUT,
     OPTION_DATA | OPTION_OUT,
     train,
     {"mpirun -np 4 lockstep train net.onnx --data train.npz --out run --batch 256 --epochs 10",
      "lockstep train resnet.onnx --data photos/ --augment crop-flip --out run",
      "lockstep train gpt.onnx --data input.txt --context 256 --out run --steps 5000"}},
    {"resume",
     "RUN [--steps N | --epochs N] [options]",
     "Go on from a run's newest checkpoint",
     LK_IN_RESUME,
     TRAINING_OPTIONS,
     0,
     resume,
     {"lockstep resume run", "mpirun -np 8 lockstep resume run --epochs 20"}},
    {"eval",
     "MODEL.onnx|RUN --data DATA [--json] [options]",
     "Print the loss and accuracy on a data set",
     LK_IN_EVAL,
     OPTION_DATA | OPTION_JSON,
     OPTION_DATA,
     evaluate,
     {"lockstep eval run --data test.npz"}},
    {"predict",
     "MODEL.onnx|RUN --data DATA -o OUT.npz [--whole] [options]",
     "Write the model's outputs for every sample",
     LK_IN_PREDICT,
     OPTION_WHOLE | OPTION_DATA | OPTION_OUT,
     OPTION_DATA | OPTION_OUT,
     predict,
     {"lockstep predict run --data test.npz -o outputs.npz"}},
    {"export",
     "RUN -o FILE.onnx|FILE.safetensors",
     "Write the trained model for inference, or its weights",
     0,
     OPTION_OUT,
     OPTION_OUT,
     export,
     {"lockstep export run -o trained.onnx", "lockstep export run -o weights.safetensors"}},
    {"inspect",
     "MODEL.onnx|RUN [--ranks N] [--json] [--dot FILE] [--verify] [train's options]",
     "Describe a model or run, the step that would train it, and its memory",
     LK_IN_TRAIN | LK_IN_INSPECT,
     OPTION_DATA | OPTION_JSON | OPTION_DOT | OPTION_VERIFY,
     0,
     inspect,
     {"lockstep inspect net.onnx --ranks 4 --batch 256 --precision bf16",
      "lockstep inspect run --verify"}},
    {"report",
     "RUN [-o FILE.html]",
     "Write a page with a run's curves, time and memory",
     0,
     OPTION_OUT,
     0,
     report,
     {"lockstep report run"}},
    {"bench-collectives",
     "[--max-mb N] [--json]",
     "Time the all-reduce from 4 bytes to 1 GiB, beside MPI_Allreduce",
     0,
     OPTION_JSON | OPTION_MAX_MB,
     0,
     bench_collectives,
     {"mpirun -np 2 lockstep bench-collectives"},
     .takes_no_target = true},
    {0},
};
