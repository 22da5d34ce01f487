/* Each file reader, as a function of bytes that uses all that it is given back. */
#ifndef TESTS_FUZZ_READERS_H
#define TESTS_FUZZ_READERS_H

#include "runtime/file.h"

typedef struct reader {
  const char *name;
  lk_status (*read)(lk_mapping bytes);
} reader;

/* Up to one without a name. */
extern const reader readers[];

#endif
