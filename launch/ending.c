#include "launch/ending.h"

#include <stdio.h>
#include <unistd.h>

void print_error(const char *message) {
  static bool has_printed;
  flockfile(stderr);
  if (!has_printed) fprintf(stderr, "lockstep: %s\n", message);
  has_printed = true;
  funlockfile(stderr);
}

void end_at_once(const char *message, bool reports, void *context) {
  if (reports) print_error(message);
  _exit(EXIT_FAILED);
}

int end_with(lk_status status) {
  if (status == LK_TIMEOUT || status == LK_FAILED || status == LK_PEER_FAILED) _exit(EXIT_FAILED);
  if (status == LK_OK) return EXIT_DONE;
  if (status == LK_STOPPED) return EXIT_STOPPED;
  return status == LK_INVALID || status == LK_UNSUPPORTED ? EXIT_BAD_INPUT : EXIT_FAILED;
}
