#include "tests/support/command.h"

#include "data/data.h"

#include <fcntl.h>
#include <jansson.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* Open MPI's own allocations outlive MPI_Finalize, so leaks are sought in runs without it. */
static const char *launcher_for(int ranks) {
  if (ranks == WITHOUT_MPIRUN) return "";
  return test_text("mpirun -np %d --allow-run-as-root --oversubscribe --bind-to none "
                   "-x LSAN_OPTIONS=detect_leaks=0",
                   ranks);
}

/* A bundle of the tests has its programs elsewhere. */
static char *program(const char *variable, char *built) {
  char *path = getenv(variable);
  return path ? path : built;
}

static char **words_for(int ranks, const char *arguments) {
  char **words = split_words(test_text("%s lockstep %s", launcher_for(ranks), arguments));
  for (char **word = words; *word; word++) {
    const char *mark = strchr(*word, '@');
    if (mark) *word = (char *)test_text("%.*s%s", (int)(mark - *word), *word, test_path(mark + 1));
    if (strcmp(*word, "mpirun") == 0) *word = program("LOCKSTEP_TEST_MPIRUN", MPIRUN);
    if (strcmp(*word, "lockstep") == 0) *word = program("LOCKSTEP_TEST_COMMAND", LOCKSTEP_COMMAND);
  }
  return words;
}

pid_t start_lockstep(int ranks, const char *arguments) {
  const int flags = O_WRONLY | O_CREAT | O_TRUNC;
  char **words = words_for(ranks, arguments);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, test_path("stdout"), flags, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, test_path("stderr"), flags, 0600);
  pid_t process = 0;
  int error = posix_spawn(&process, words[0], &actions, NULL, words, environ);
  posix_spawn_file_actions_destroy(&actions);
  expect(error == 0, "cannot start %s: %s", words[0], strerror(error));
  return process;
}

const char *text_of(const char *name) {
  struct stat facts;
  expect(stat(test_path(name), &facts) == 0, "%s is missing", name);
  return facts.st_size ? (const char *)read_whole(test_path(name)).data : "";
}

outcome wait_for_lockstep(pid_t process) {
  int status = 0;
  expect(waitpid(process, &status, 0) == process, "cannot wait for the command");
  expect(WIFEXITED(status), "signal %d ended the command: %s", WTERMSIG(status), text_of("stderr"));
  return (outcome){WEXITSTATUS(status), text_of("stdout"), text_of("stderr")};
}

outcome run_lockstep(int ranks, const char *arguments) {
  return wait_for_lockstep(start_lockstep(ranks, arguments));
}

const char *lockstep_output(int ranks, const char *arguments) {
  outcome result = run_lockstep(ranks, arguments);
  expect(result.status == 0 && !result.errors[0], "`%s` on %d rank(s) exited with %d: %s",
         arguments, ranks, result.status, result.errors);
  return result.out;
}

void save_job(const lk_graph *graph, samples set) {
  expect_ok(lk_graph_save(graph, LK_FOR_TRAINING, test_path("model.onnx")));
  write_npy(test_path("data/x.npy"), &set.x);
  if (set.labels.data) write_npy(test_path("data/label.npy"), &set.labels);
  if (set.offsets.data) write_npy(test_path("data/x.offsets.npy"), &set.offsets);
}

history history_of(const char *run) {
  const char *text = text_of(test_text("%s/metrics.jsonl", run));
  history steps = {0, test_memory(strlen(text), sizeof(double)),
                   test_memory(strlen(text), sizeof(double))};
  for (size_t length = 0; *text; text += length + 1) {
    length = strcspn(text, "\n");
    json_t *row = json_loadb(text, length, 0, NULL);
    expect(row && text[length] == '\n', "this is no whole line of JSON: %s", text);
    int step = 0;
    double step_ms = 0;
    bool is_step =
        json_unpack(row, "{s:i, s:F, s:F, s:F}", "step", &step, "loss", &steps.losses[steps.count],
                    "lr", &steps.rates[steps.count], "step_ms", &step_ms) == 0;
    json_decref(row);
    if (is_step) steps.count++;
    expect(step == steps.count, "step %d follows step %d", step, steps.count);
  }
  return steps;
}

void expect_same_checkpoint(const char *run, const char *other, int step) {
  static const char *const files[] = {"model.safetensors", "optimizer.safetensors"};
  for (size_t i = 0; i < LK_COUNT(files); i++) {
    const char *name = test_text("checkpoints/step-%08d/%s", step, files[i]);
    lk_mapping got = read_whole(test_path(test_text("%s/%s", run, name)));
    lk_mapping want = read_whole(test_path(test_text("%s/%s", other, name)));
    expect(got.bytes == want.bytes && memcmp(got.data, want.data, got.bytes) == 0, "%s differs",
           name);
  }
  expect_same_losses(history_of(run), history_of(other), 0);
}

double number_in(const char *text, const char *key) {
  json_t *object = json_loads(text, 0, NULL);
  expect(json_is_number(json_object_get(object, key)), "there is no number '%s' in: %s", key, text);
  double value = json_number_value(json_object_get(object, key));
  json_decref(object);
  return value;
}

lk_tensor logits_of(int ranks, const char *model) {
  lockstep_output(ranks, test_text("predict %s --data @data -o @out.npz --batch 4", model));
  lk_data *data = NULL;
  expect_ok(lk_data_create(&data));
  expect_ok(lk_data_add(data, test_path("out.npz")));
  expect(lk_find_array(data, "logits"), "the output is missing");
  lk_tensor logits = as_dtype(&lk_find_array(data, "logits")->tensor, LK_F32);
  lk_data_destroy(data);
  return logits;
}
