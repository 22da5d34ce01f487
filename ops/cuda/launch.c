/* Steps that launch our own kernels. Each gets a program: a __global__ function, written here, that
 * instantiates its template for the operands' types. */
#include "ops/cuda/cuda.h"
#include "ops/cuda/nvrtc/compiler.h"
#include "runtime/file.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(LK_KERNEL_RANK - LK_MAX_RANK == 0 && LK_KERNEL_TENSORS == LK_CHAIN_INPUTS + 1,
               "the kernels' limits are not the graph's");

enum { BLOCKS_PER_MULTIPROCESSOR = 8, LEAST_ROWS_PER_THREAD = 4, LONGEST_WARP_ROW = 1024 };
/* Tiles take many registers, and all their blocks should be under way at once. */
enum { TILES_PER_MULTIPROCESSOR = 3 };

/* ---- Sizes ---- */

int lk_cuda_width(size_t length, int count, const lk_cuda_tensor *tensors) {
  for (int i = 0; i < count; i++) {
    size_t bytes = LK_VECTOR_WIDTH * lk_dtype_size(tensors[i].type.dtype);
    if (lk_is_present(&tensors[i]) && tensors[i].alignment < LK_MIN(bytes, 16)) return 1;
  }
  return length % LK_VECTOR_WIDTH == 0 ? LK_VECTOR_WIDTH : 1;
}

size_t lk_full_grid(const lk_cuda_request *request) {
  return BLOCKS_PER_MULTIPROCESSOR * (size_t)request->backend->gpu.properties.multiProcessorCount;
}

int lk_team_size(size_t length) {
  return length <= LONGEST_WARP_ROW ? LK_WARP : LK_BLOCK;
}

lk_tiles lk_cut_tiles(const lk_cuda_request *request, lk_launch *launch, size_t matrices,
                      size_t rows, size_t columns) {
  size_t vectors = columns / (size_t)launch->width;
  size_t lanes = 1;
  while (lanes < LK_MIN(vectors, LK_WARP))
    lanes *= 2;
  launch->blocks = matrices * lk_ceil_div(vectors, lanes);
  size_t most_parts = lk_ceil_div(rows, LK_BLOCK / lanes * LEAST_ROWS_PER_THREAD);
  launch->resident_blocks = TILES_PER_MULTIPROCESSOR;
  size_t wave = lk_full_grid(request) / BLOCKS_PER_MULTIPROCESSOR * (size_t)launch->resident_blocks;
  launch->parts = LK_MAX(LK_MIN(wave / LK_MAX(launch->blocks, 1), most_parts), 1);
  return (lk_tiles){(int64_t)rows, (int64_t)columns, (int)lanes, (int)launch->parts};
}

/* ---- Programs ---- */

typedef struct lk_program {
  struct lk_program *next;
  cudaLibrary_t library;
  cudaKernel_t function;
  char source[];
} program;

static const char *type_name(lk_dtype dtype) {
  static const char *const names[LK_DTYPE_COUNT] = {
      [LK_NO_DTYPE] = "absent", [LK_F32] = "float",   [LK_F64] = "double",   [LK_F16] = "f16",
      [LK_BF16] = "bf16",       [LK_I8] = "int8_t",   [LK_U8] = "uint8_t",   [LK_I16] = "int16_t",
      [LK_U16] = "uint16_t",    [LK_I32] = "int32_t", [LK_U32] = "uint32_t", [LK_I64] = "int64_t",
      [LK_U64] = "uint64_t",    [LK_BOOL] = "boolean"};
  return names[dtype];
}

static lk_text source_of(const lk_launch *launch, int count, const lk_cuda_tensor *tensors) {
  lk_text source = {0};
  if (launch->real_type) lk_text_add(&source, "\n", "#define LK_REAL_TYPE %s", launch->real_type);
  if (launch->is_rough) lk_text_add(&source, "\n", "#define LK_ROUGH_SIGMOID");
  lk_text_add(&source, "\n", "#include \"ops/cuda/kernels/%s.cuh\"", launch->file);
  if (launch->code) lk_text_add(&source, "\n", "%s", launch->code);
  lk_text_add(&source, "\n", "extern \"C\" __global__ void __launch_bounds__(LK_BLOCK");
  if (launch->resident_blocks) lk_text_add(&source, ", ", "%d", launch->resident_blocks);
  lk_text_add(&source, "", ")");
  lk_text_add(&source, "\n", "lk_%s(const __grid_constant__ lk_arguments a) {", launch->function);
  lk_text_add(&source, "\n", "%s<%d", launch->function, launch->width);
  if (launch->parameters) lk_text_add(&source, ", ", "%s", launch->parameters);
  lk_text_add(&source, "", ">(a");
  for (int i = 0; i < count; i++)
    lk_text_add(&source, ", ", "(%s *)a.operands[%d]", type_name(tensors[i].type.dtype), i);
  lk_text_add(&source, "", ");\n}\n");
  return source;
}

static lk_status load_program(const lk_gpu *gpu, const char *function, program *self) {
  lk_cubin cubin;
  LK_TRY(lk_get_cubin(self->source, 10 * gpu->properties.major + gpu->properties.minor, &cubin));
  lk_status status = lk_cuda_check(
      lk_cudart.cudaLibraryLoadData(&self->library, cubin.code, NULL, NULL, 0, NULL, NULL, 0),
      "cudaLibraryLoadData");
  free(cubin.code);
  LK_TRY(status);
  LK_CUDA(cudaLibraryGetKernel(&self->function, self->library, lk_path_of("lk_%s", function).text));
  return LK_OK;
}

static lk_status find_program(lk_cuda_backend *backend, const lk_text *source, const char *function,
                              cudaKernel_t *out) {
  program *found = backend->programs;
  while (found && !(found->function && strcmp(found->source, source->text) == 0))
    found = found->next;
  if (!found) {
    found = lk_calloc(1, sizeof *found + source->length + 1);
    LK_ALLOCATED(found);
    memcpy(found->source, source->text, source->length);
    found->next = backend->programs;
    backend->programs = found;
    LK_TRY(load_program(&backend->gpu, function, found));
  }
  *out = found->function;
  return LK_OK;
}

void lk_close_programs(lk_cuda_backend *backend) {
  while (backend->programs) {
    program *first = backend->programs;
    backend->programs = first->next;
    if (first->library) lk_cudart.cudaLibraryUnload(first->library);
    free(first);
  }
}

/* ---- The step ---- */

typedef struct launching {
  lk_cuda_step step;
  cudaKernel_t function;
  dim3 grid;
  lk_arguments arguments;
} launching;

static lk_status run(lk_cuda_step *step, cudaStream_t stream, void *const *addresses) {
  launching *self = (launching *)step;
  memcpy((void *)self->arguments.operands, (const void *)addresses,
         sizeof self->arguments.operands);
  void *parameters[] = {&self->arguments};
  LK_CUDA(
      cudaLaunchKernel(self->function, self->grid, (dim3){LK_BLOCK, 1, 1}, parameters, 0, stream));
  return LK_OK;
}

lk_status lk_cuda_launch(const lk_cuda_request *request, const lk_launch *launch, int count,
                         const lk_cuda_tensor *tensors) {
  if (launch->blocks == 0) return LK_OK;
  if (launch->blocks > INT32_MAX) return lk_no_cuda_kernel();
  launching *self = lk_cuda_add_step(request, sizeof *self, count, tensors);
  LK_ALLOCATED(self);
  self->step.run = run;
  self->grid = (dim3){(unsigned)launch->blocks, (unsigned)LK_MAX(launch->parts, 1), 1};
  self->arguments = launch->arguments;
  self->arguments.fault = request->backend->gpu.fault;
  lk_text source = source_of(launch, count, tensors);
  return find_program(request->backend, &source, launch->function, &self->function);
}
