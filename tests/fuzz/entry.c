/* What libFuzzer calls. LOCKSTEP_FUZZ_READER names the reader. */
#include "tests/fuzz/readers.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
  const char *name = getenv("LOCKSTEP_FUZZ_READER");
  for (const reader *each = readers; name && each->name; each++) {
    if (strcmp(each->name, name) != 0) continue;
    each->read((lk_mapping){data, bytes});
    return 0;
  }
  fputs("LOCKSTEP_FUZZ_READER names no reader\n", stderr);
  abort();
}
