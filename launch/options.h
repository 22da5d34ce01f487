/* The command line. */
#ifndef LK_LAUNCH_OPTIONS_H
#define LK_LAUNCH_OPTIONS_H

#include <lockstep/lockstep.h>

#include <popt.h>

/* The options that are not the library's settings, as bits. */
enum {
  OPTION_DATA = 1 << 0,
  OPTION_EVAL_DATA = 1 << 1,
  OPTION_OUT = 1 << 2,
  OPTION_JSON = 1 << 3,
  OPTION_QUIET = 1 << 4,
  OPTION_VERIFY = 1 << 5,
  OPTION_WHOLE = 1 << 6,
  OPTION_DOT = 1 << 7,
  OPTION_MAX_MB = 1 << 8,
};

typedef struct command command;

typedef struct verb {
  const char *name, *usage, *summary;
  unsigned setting_uses; /* Which of the library's settings it takes. */
  unsigned options, required_options;
  lk_status (*run)(command *);
  const char *examples[4]; /* Up to a NULL. */
  bool takes_no_target;
} verb;

enum { MAX_OPTIONS = 80 };

/* Fills a zeroed table with the verb's options. */
void list_options(const verb *chosen, struct poptOption *table);

struct command {
  lk_world *world;
  const verb *verb;
  char *target, *out; /* The model or run, and where to write. */
  char *dot;          /* Where to draw. */
  double max_mb;      /* 0 unless it is given. */
  lk_data *data, *eval_data;
  lk_settings *settings;
  bool json, whole, quiet, verify, wants_help;
};

/* Parses what follows the verb, opens the data, and prints the help if that is asked for. Free the
 * command even if this fails. */
lk_status parse_command(command *self, int count, char **words);
void free_command(command *self);

/* The value of --timeout, or the default, for the start-up that comes before parsing. */
double timeout_among(int count, char **words);

#endif
