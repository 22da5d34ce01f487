#include "launch/options.h"

#include "launch/help.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* popt gives back each option's `val`: a bit for ours, and these for the rest. */
enum { HELP = 1 << 9, FIRST_SETTING = 1 << 10 };

static const struct poptOption own_options[] = {
    {"data", '\0', POPT_ARG_STRING, NULL, OPTION_DATA,
     "arrays (a folder, .npz, .safetensors or NAME=FILE), a text, tokens, or a folder of images; "
     "may be repeated",
     "DATA"},
    {"eval-data", '\0', POPT_ARG_STRING, NULL, OPTION_EVAL_DATA, "the same, to evaluate on",
     "DATA"},
    {"whole", '\0', POPT_ARG_NONE, NULL, OPTION_WHOLE,
     "feed each array once, with no sample axis, and run the file as ONNX defines it", NULL},
    {"out", 'o', POPT_ARG_STRING, NULL, OPTION_OUT, "where to write", "PATH"},
    {"json", '\0', POPT_ARG_NONE, NULL, OPTION_JSON, "print JSON", NULL},
    {"dot", '\0', POPT_ARG_STRING, NULL, OPTION_DOT,
     "draw the graph before and after the passes, for Graphviz", "FILE"},
    {"quiet", '\0', POPT_ARG_NONE, NULL, OPTION_QUIET, "print only warnings and errors", NULL},
    {"verify", '\0', POPT_ARG_NONE, NULL, OPTION_VERIFY,
     "only check every byte of a run against its checksums", NULL},
    {"max-mb", '\0', POPT_ARG_STRING, NULL, OPTION_MAX_MB, "MiB of the largest sum (default 1024)",
     "N"},
};
enum { OWN_OPTIONS = sizeof own_options / sizeof own_options[0] };

void list_options(const verb *chosen, struct poptOption *table) {
  for (int i = 0; i < OWN_OPTIONS; i++)
    if (chosen->options & (unsigned)own_options[i].val) *table++ = own_options[i];
  const lk_setting_info *info = NULL;
  for (int i = 0; (info = lk_setting_at(i)); i++) {
    unsigned kind = info->argument ? POPT_ARG_STRING : POPT_ARG_NONE;
    if (info->uses & chosen->setting_uses)
      *table++ = (struct poptOption){info->name,        '\0',       kind,          NULL,
                                     FIRST_SETTING + i, info->help, info->argument};
  }
  *table = (struct poptOption){"help", 'h', POPT_ARG_NONE, NULL, HELP, "show this", NULL};
}

static lk_status add_data(lk_data **data, const char *source) {
  lk_status status = *data ? LK_OK : lk_data_create(data);
  return status == LK_OK ? lk_data_add(*data, source) : status;
}

static lk_status read_max_mb(command *self, const char *argument) {
  char *end = NULL;
  self->max_mb = strtod(argument, &end);
  if (*end == '\0' && self->max_mb >= 0.001 && self->max_mb <= 4096) return LK_OK;
  return lk_error(LK_INVALID, "--max-mb %s: it must be a number from 0.001 to 4096", argument);
}

static lk_status take_option(command *self, int option, const char *argument) {
  self->whole |= option == OPTION_WHOLE;
  self->json |= option == OPTION_JSON;
  self->quiet |= option == OPTION_QUIET;
  self->verify |= option == OPTION_VERIFY;
  self->wants_help |= option == HELP;
  if (option == OPTION_MAX_MB) return read_max_mb(self, argument);
  if (option == OPTION_DATA) return add_data(&self->data, argument);
  if (option == OPTION_EVAL_DATA) return add_data(&self->eval_data, argument);
  if (option >= FIRST_SETTING)
    return lk_settings_set(self->settings, lk_setting_at(option - FIRST_SETTING)->name, argument);
  if (option == OPTION_OUT || option == OPTION_DOT) {
    char **path = option == OPTION_OUT ? &self->out : &self->dot;
    free(*path);
    *path = strdup(argument);
    if (!*path) return lk_error(LK_NO_MEMORY, "out of memory");
  }
  return LK_OK;
}

static lk_status refuse_option(command *self, const char *word, int error) {
  const char *name = self->verb->name;
  const lk_setting_info *info = NULL;
  for (int i = 0; error == POPT_ERROR_BADOPT && (info = lk_setting_at(i)); i++) {
    if (strncmp(word, "--", 2) != 0 || strcmp(word + 2, info->name) != 0) continue;
    if (self->verb->setting_uses == LK_IN_RESUME)
      return lk_error(LK_INVALID, "%s cannot change on a resume", word);
    return lk_error(LK_INVALID, "%s does not apply to `lockstep %s`", word, name);
  }
  return lk_error(LK_INVALID, "%s: %s%s", word, poptStrerror(error),
                  hint_for(self->verb, error == POPT_ERROR_BADOPT ? word : ""));
}

static lk_status read_words(command *self, poptContext parser) {
  const verb *chosen = self->verb;
  unsigned seen = 0;
  int option = 0;
  while ((option = poptGetNextOpt(parser)) > 0) {
    char *argument = poptGetOptArg(parser);
    lk_status status = take_option(self, option, argument);
    free(argument);
    if (status != LK_OK || self->wants_help) return status;
    if (option < HELP) seen |= (unsigned)option;
  }
  if (option < -1)
    return refuse_option(self, poptBadOption(parser, POPT_BADOPTION_NOALIAS), option);

  const char *target = chosen->takes_no_target ? "" : poptGetArg(parser);
  if (!target) return lk_error(LK_INVALID, "usage: lockstep %s %s", chosen->name, chosen->usage);
  if (poptPeekArg(parser))
    return lk_error(LK_INVALID, "'%s' is one argument too many; usage: lockstep %s %s",
                    poptPeekArg(parser), chosen->name, chosen->usage);
  for (int i = 0; i < OWN_OPTIONS; i++)
    if (chosen->required_options & ~seen & (unsigned)own_options[i].val)
      return lk_error(LK_INVALID, "--%s is missing; usage: lockstep %s %s", own_options[i].longName,
                      chosen->name, chosen->usage);
  self->target = strdup(target);
  return self->target ? LK_OK : lk_error(LK_NO_MEMORY, "out of memory");
}

lk_status parse_command(command *self, int count, char **words) {
  lk_status status = lk_settings_create(&self->settings);
  if (status != LK_OK) return status;
  struct poptOption table[MAX_OPTIONS] = {POPT_TABLEEND};
  list_options(self->verb, table);
  poptContext parser =
      poptGetContext(NULL, count, (const char **)words, table, POPT_CONTEXT_NO_EXEC);
  if (!parser) return lk_error(LK_NO_MEMORY, "out of memory");
  status = read_words(self, parser);
  poptFreeContext(parser);
  if (self->wants_help && lk_world_rank(self->world) == 0) print_help(self->verb);
  return status;
}

void free_command(command *self) {
  free(self->target);
  free(self->out);
  free(self->dot);
  lk_data_destroy(self->data);
  lk_data_destroy(self->eval_data);
  lk_settings_destroy(self->settings);
}

/* A bad value is refused later, with the other options. */
double timeout_among(int count, char **words) {
  static const char joined[] = "--timeout=";
  double seconds = 0;
  for (int i = 1; i < count; i++) {
    if (strcmp(words[i - 1], "--timeout") == 0) seconds = strtod(words[i], NULL);
    if (strncmp(words[i], joined, strlen(joined)) == 0)
      seconds = strtod(words[i] + strlen(joined), NULL);
  }
  return seconds > 0 ? seconds : LK_DEFAULT_TIMEOUT;
}
