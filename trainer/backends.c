#include "ops/cuda/backend.h"
#include "ops/kernel.h"

#include <lockstep/train.h>

const char *lk_describe_backends(void) {
  static _Thread_local lk_text text;
  text = (lk_text){0};
  lk_text_add(&text, "\n", "cpu: %s, %s", lk_cpu_instruction_set(),
              lk_cpu_has_bf16() ? "with bf16 instructions" : "without bf16 instructions");
  bool has_gpu = false;
  bool is_ready = lk_cuda_find(&has_gpu) == LK_OK;
  lk_text_add(&text, "\n", "cuda: %s", is_ready ? "ready" : lk_error_message());
  return text.text;
}
