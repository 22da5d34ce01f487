#include "ops/cuda/cudnn/calls.h"

#include <string.h>

struct lk_cudnn lk_cudnn;
static lk_library library = LK_LIBRARY("libcudnn.so.9", LK_CUDNN_CALLS, lk_cudnn);

lk_status lk_load_cudnn(void) {
  return lk_load_library(&library);
}

lk_status lk_cudnn_check(cudnnStatus_t code, const char *call) {
  if (code == CUDNN_STATUS_SUCCESS) return LK_OK;
  char reason[LK_MESSAGE_BYTES / 8] = "";
  lk_cudnn.cudnnGetLastErrorString(reason, sizeof reason);
  bool is_refusal = CUDNN_STATUS_CATEGORY(code) == CUDNN_STATUS_NOT_SUPPORTED;
  return lk_fail(is_refusal ? LK_UNSUPPORTED : LK_FAILED, "%.*s: %s %s", LK_NAME_IN(call),
                 lk_cudnn.cudnnGetErrorString(code), reason);
}

lk_status lk_dnn_describe(cudnnBackendDescriptorType_t type, size_t count,
                          const lk_dnn_attribute *attributes, cudnnBackendDescriptor_t *out) {
  *out = NULL;
  LK_CUDNN(cudnnBackendCreateDescriptor(type, out));
  for (const lk_dnn_attribute *each = attributes; each < attributes + count; each++)
    if (each->count)
      LK_CUDNN(cudnnBackendSetAttribute(*out, each->name, each->type, each->count, each->values));
  LK_CUDNN(cudnnBackendFinalize(*out));
  return LK_OK;
}

void lk_dnn_destroy(cudnnBackendDescriptor_t descriptor) {
  if (descriptor) lk_cudnn.cudnnBackendDestroyDescriptor(descriptor);
}
