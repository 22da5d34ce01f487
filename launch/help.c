#include "launch/help.h"

#include "launch/verbs.h"

#include <stdio.h>
#include <string.h>

void print_overview(void) {
  printf("usage: [mpirun -np N] lockstep VERB ...\n\n");
  for (const verb *each = verbs; each->name; each++)
    printf("  %-17s %s\n", each->name, each->summary);
  printf("\n`lockstep VERB --help` lists a verb's options.\n");
}

void print_help(const verb *chosen) {
  enum { COLUMN = 28 };
  struct poptOption table[MAX_OPTIONS] = {POPT_TABLEEND};
  list_options(chosen, table);
  printf("usage: lockstep %s %s\n\n%s.\n\n", chosen->name, chosen->usage, chosen->summary);
  for (const struct poptOption *option = table; option->longName; option++) {
    int width = option->shortName ? printf("  -%c, ", option->shortName) : printf("  ");
    width += printf("--%s %s", option->longName, option->argDescrip ? option->argDescrip : "");
    printf("%s%*s%s\n", width < COLUMN ? "" : "\n", width < COLUMN ? COLUMN - width : COLUMN, "",
           option->descrip);
  }
  printf("\nExamples:\n");
  for (const char *const *example = chosen->examples; *example; example++)
    printf("  %s\n", *example);
}

/* ---- The man page ---- */

/* A line of roff. */
static void print_words(const char *start, const char *text) {
  printf("%s\\&", start);
  for (; *text; text++)
    printf(*text == '-' ? "\\%c" : "%c", *text);
  printf("\n");
}

static void print_verb_section(const verb *each) {
  struct poptOption table[MAX_OPTIONS] = {POPT_TABLEEND};
  list_options(each, table);
  printf(".SS lockstep %s\n", each->name);
  print_words("", each->usage);
  printf(".PP\n%s.\n", each->summary);
  for (const struct poptOption *option = table; option->longName; option++) {
    char tag[128];
    snprintf(tag, sizeof tag, "--%s %s", option->longName,
             option->argDescrip ? option->argDescrip : "");
    print_words(".TP\n.B ", tag);
    print_words("", option->descrip);
  }
  printf(".PP\n.EX\n");
  for (const char *const *example = each->examples; *example; example++)
    print_words("", *example);
  printf(".EE\n");
}

void print_man_page(void) {
  printf(".TH LOCKSTEP 1 \"\" \"Lockstep %s\"\n.ad l\n", lk_version());
  printf(".SH NAME\nlockstep \\- train a model data-parallel, with the same result on any rank "
         "count\n");
  printf(".SH SYNOPSIS\n[mpirun \\-np N]\n.B lockstep\nVERB ...\n.SH VERBS\n");
  for (const verb *each = verbs; each->name; each++)
    print_verb_section(each);
  printf(".SH EXIT STATUS\n0 done, 1 failed, 2 wrong usage or bad input, 75 stopped by a signal "
         "after saving.\n.SH SEE ALSO\n.BR mpirun (1)\n");
}

/* ---- Suggestions ---- */

enum { LONGEST_WORD = 40 };

/* How many letters must be added, dropped, changed, or swapped with a neighbour. */
static size_t distance_between(const char *a, size_t length, const char *b) {
  size_t costs[LONGEST_WORD + 1][LONGEST_WORD + 1] = {{0}};
  size_t other = strnlen(b, LONGEST_WORD);
  for (size_t i = 0; i <= length; i++) {
    for (size_t k = 0; k <= other; k++) {
      size_t cost = i + k;
      if (i && k) {
        cost = costs[i - 1][k - 1] + (a[i - 1] != b[k - 1]);
        if (costs[i - 1][k] + 1 < cost) cost = costs[i - 1][k] + 1;
        if (costs[i][k - 1] + 1 < cost) cost = costs[i][k - 1] + 1;
      }
      bool is_swap = i > 1 && k > 1 && a[i - 1] == b[k - 2] && a[i - 2] == b[k - 1];
      if (is_swap && costs[i - 2][k - 2] + 1 < cost) cost = costs[i - 2][k - 2] + 1;
      costs[i][k] = cost;
    }
  }
  return costs[length][other];
}

typedef struct guess {
  const char *word, *best;
  size_t length, distance;
} guess;

/* A word that only goes on, as batch-size does from batch, is close too. */
static void consider(guess *self, const char *name) {
  size_t distance = distance_between(self->word, self->length, name);
  size_t shared = strlen(name) < self->length ? strlen(name) : self->length;
  if (distance > 2 && shared >= 3 && strncmp(self->word, name, shared) == 0) distance = 2;
  if (distance >= self->distance || 2 * distance >= self->length) return;
  self->best = name;
  self->distance = distance;
}

/* As learning-rate does --lr, whose description is "learning rate (default ...)". */
static bool spells_out(const guess *self, const char *description) {
  const char *end = strstr(description, " (");
  char name[LONGEST_WORD + 1] = "";
  if (end) snprintf(name, sizeof name, "%.*s", (int)(end - description), description);
  return *name && distance_between(self->word, self->length, name) <= 1;
}

const char *hint_for(const verb *chosen, const char *word) {
  static char text[3 * LONGEST_WORD];
  guess self = {.word = word + strspn(word, "-"), .distance = 3};
  self.length = strcspn(self.word, "=");
  if (self.length > LONGEST_WORD) self.length = LONGEST_WORD;
  struct poptOption table[MAX_OPTIONS] = {POPT_TABLEEND};
  if (chosen) list_options(chosen, table);
  for (const struct poptOption *option = table; option->longName; option++) {
    consider(&self, option->longName);
    if (!self.best && spells_out(&self, option->descrip)) self.best = option->longName;
  }
  for (const verb *each = verbs; !chosen && each->name; each++)
    consider(&self, each->name);
  if (self.best) {
    snprintf(text, sizeof text, "; did you mean %s%s?", chosen ? "--" : "", self.best);
  } else {
    snprintf(text, sizeof text, "; see `lockstep %s%s--help`", chosen ? chosen->name : "",
             chosen ? " " : "");
  }
  return text;
}
