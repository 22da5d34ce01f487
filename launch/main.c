/* The `lockstep` command: a client of the public API alone. */
#include "launch/ending.h"
#include "launch/help.h"
#include "launch/signals.h"
#include "launch/verbs.h"

#include <stdio.h>
#include <string.h>

static void print_notice(const char *message, void *context) {
  const command *self = context;
  if (self->world && lk_world_rank(self->world) != 0) return;
  for (size_t length = 0; *message; message += length + (message[length] != '\0')) {
    length = strcspn(message, "\n");
    fprintf(stderr, "lockstep: warning: %.*s\n", (int)length, message);
  }
}

static const verb *verb_named(const char *name) {
  for (const verb *each = verbs; each->name; each++)
    if (strcmp(name, each->name) == 0) return each;
  return NULL;
}

static lk_status read_command(command *self, int count, char **words) {
  if (count < 2) return lk_error(LK_INVALID, "a verb is missing; see `lockstep --help`");
  if (self->verb) return parse_command(self, count - 1, words + 1);

  bool wants_version = strcmp(words[1], "--version") == 0;
  bool wants_man_page = strcmp(words[1], "--man-page") == 0;
  self->wants_help = wants_version || wants_man_page || strcmp(words[1], "--help") == 0 ||
                     strcmp(words[1], "-h") == 0 || strcmp(words[1], "help") == 0;
  if (!self->wants_help)
    return lk_error(LK_INVALID, "there is no verb '%s'%s", words[1], hint_for(NULL, words[1]));
  if (lk_world_rank(self->world) != 0) return LK_OK;
  if (wants_version) {
    printf("lockstep %s\n%s\n", lk_version(), lk_describe_backends());
  } else if (wants_man_page) {
    print_man_page();
  } else {
    print_overview();
  }
  return LK_OK;
}

/* Ranks that went different ways would not even meet to compare their settings. */
static lk_status require_same_course(const command *self) {
  uint64_t course = self->wants_help ? 0 : 1 + (uint64_t)(self->verb - verbs);
  lk_status status = lk_world_require_same(self->world, course, "the verb");
  if (status != LK_OK) return status;
  return lk_world_require_same(self->world, self->eval_data != NULL, "--eval-data");
}

int main(int count, char **words) {
  command self = {.verb = count > 1 ? verb_named(words[1]) : NULL};
  /* Before the start-up, which may be long: the verbs that train save at their first step then. */
  if (self.verb && self.verb->options & OPTION_EVAL_DATA) catch_signals();
  lk_set_notice_handler(print_notice, &self);
  lk_set_fatal_handler(end_at_once, NULL);
  lk_status status = lk_world_create_within(timeout_among(count, words), &self.world);
  if (status == LK_OK) status = lk_world_agree(self.world, read_command(&self, count, words));
  if (status == LK_OK) status = require_same_course(&self);
  if (status == LK_OK && !self.wants_help) status = self.verb->run(&self);
  if (status != LK_OK && (!self.world || lk_world_reports_errors(self.world)))
    print_error(lk_error_message());
  bool printed = fflush(stdout) == 0;
  if (!printed) perror("lockstep: cannot write the output");
  free_command(&self);
  lk_world_destroy(self.world);
  return status == LK_OK && !printed ? EXIT_FAILED : end_with(status);
}
