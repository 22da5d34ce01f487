#include "checkpoint/safetensors.h"

#include "runtime/graph.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* The header's limit is the format's own. */
enum { MAX_HEADER_BYTES = 100000000 };

lk_status lk_safetensors_parse(lk_safetensors *self) {
  const char *path = self->path.text;
  uint64_t length = 0;
  if (self->file.bytes >= sizeof length) memcpy(&length, self->file.data, sizeof length);
  LK_REQUIRE(length > 0 && length <= self->file.bytes - sizeof length,
             "%s is not a safetensors file, or is cut short", path);
  LK_REQUIRE(length <= MAX_HEADER_BYTES, "%s has a header of over %d bytes", path,
             MAX_HEADER_BYTES);
  self->data_start = sizeof length + length;
  return lk_json_parse(self->file.data + sizeof length, length, path, &self->header);
}

lk_status lk_safetensors_open(const char *path, lk_safetensors *out) {
  *out = (lk_safetensors){.path = lk_path_of("%s", path)};
  LK_TRY(lk_map_file(path, &out->file));
  return lk_safetensors_parse(out);
}

void lk_safetensors_close(lk_safetensors *file) {
  json_decref(file->header);
  file->header = NULL;
  lk_unmap(&file->file);
}

static const char *const dtype_names[LK_DTYPE_COUNT] = {
    [LK_F32] = "F32", [LK_F64] = "F64", [LK_F16] = "F16",  [LK_BF16] = "BF16", [LK_I8] = "I8",
    [LK_U8] = "U8",   [LK_I16] = "I16", [LK_U16] = "U16",  [LK_I32] = "I32",   [LK_U32] = "U32",
    [LK_I64] = "I64", [LK_U64] = "U64", [LK_BOOL] = "BOOL"};

static lk_dtype dtype_named(const char *name) {
  for (lk_dtype dtype = LK_F32; dtype <= LK_BOOL; dtype++)
    if (strcmp(name, dtype_names[dtype]) == 0) return dtype;
  return LK_NO_DTYPE;
}

lk_status lk_safetensors_tensor(const lk_safetensors *file, const char *name, lk_tensor *out) {
  const char *path = file->path.text;
  json_t *entry = json_object_get(file->header, name);
  LK_REQUIRE(entry, "%s has no tensor '%s'", path, name);
  const char *dtype = NULL;
  json_t *dims = NULL;
  json_int_t begin = 0;
  json_int_t end = 0;
  LK_REQUIRE(json_unpack(entry, "{s:s, s:o, s:[II]}", "dtype", &dtype, "shape", &dims,
                         "data_offsets", &begin, &end) == 0 &&
                 json_is_array(dims) && json_array_size(dims) <= LK_MAX_RANK,
             "%s describes '%s' wrongly", path, name);
  lk_type type = {dtype_named(dtype), {.rank = (int)json_array_size(dims)}};
  for (int axis = 0; axis < type.shape.rank; axis++)
    type.shape.dims[axis] = json_integer_value(json_array_get(dims, (size_t)axis));
  LK_REQUIRE(type.dtype != LK_NO_DTYPE, "%s holds '%s' as %s, which is not supported", path, name,
             dtype);
  LK_REQUIRE(lk_shape_check(&type.shape) == LK_OK && lk_shape_is_known(&type.shape),
             "%s describes '%s' wrongly", path, name);
  LK_REQUIRE(begin >= 0 && end >= begin && (size_t)(end - begin) == lk_type_bytes(&type) &&
                 (size_t)end <= file->file.bytes - file->data_start,
             "%s is cut short or damaged at '%s'", path, name);
  *out = (lk_tensor){type, (void *)(file->file.data + file->data_start + begin)};
  return LK_OK;
}

lk_status lk_safetensors_find(const lk_safetensors *file, const char *name, const lk_shape *shape,
                              lk_tensor *out) {
  const char *path = file->path.text;
  LK_TRY(lk_safetensors_tensor(file, name, out));
  LK_REQUIRE(lk_is_float(out->type.dtype), "%s holds '%s' as %s, not as floats", path, name,
             json_string_value(json_object_get(json_object_get(file->header, name), "dtype")));
  LK_REQUIRE(lk_shape_equal(&out->type.shape, shape), "%s holds '%s' as %s, but the model's is %s",
             path, name, LK_SHOW(out->type.shape), LK_SHOW(*shape));
  return LK_OK;
}

static lk_type type_of(const struct lk_named_shape *tensor) {
  return (lk_type){tensor->dtype == LK_NO_DTYPE ? LK_F32 : tensor->dtype, tensor->shape};
}

static lk_status describe_tensors(const lk_tensor_source *source, json_t *header) {
  json_int_t offset = 0;
  int failed = 0;
  for (int i = 0; i < source->count; i++) {
    const char *name = source->tensors[i].name;
    LK_REQUIRE(!json_object_get(header, name), "the name '%s' would be used twice", name);
    lk_type type = type_of(&source->tensors[i]);
    json_t *dims = json_array();
    for (int axis = 0; axis < type.shape.rank; axis++)
      failed |= json_array_append_new(dims, json_integer(type.shape.dims[axis]));
    json_int_t end = offset + (json_int_t)lk_type_bytes(&type);
    json_t *entry = json_pack("{s:s, s:o, s:[II]}", "dtype", dtype_names[type.dtype], "shape", dims,
                              "data_offsets", offset, end);
    LK_ALLOCATED(entry);
    LK_REQUIRE(json_object_set_new(header, name, entry) == 0, "the name '%s' is not UTF-8", name);
    offset = end;
  }
  LK_ALLOCATED(!failed);
  return LK_OK;
}

/* The caller frees `*out`. */
static lk_status header_text(const lk_tensor_source *source, char **out) {
  /* Hugging Face's loaders want to be told that the layouts are PyTorch's. */
  json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
  LK_ALLOCATED(header);
  lk_status status = describe_tensors(source, header);
  *out = status == LK_OK ? json_dumps(header, JSON_COMPACT) : NULL;
  json_decref(header);
  LK_TRY(status);
  LK_ALLOCATED(*out);
  return LK_OK;
}

typedef struct output {
  lk_writer writer;
  XXH3_state_t *hash;
} output;

static void put(output *to, const void *data, size_t bytes) {
  lk_writer_write(&to->writer, data, bytes);
  XXH3_64bits_update(to->hash, data, bytes);
}

static void put_header(output *to, const lk_tensor_source *source) {
  char *text = NULL;
  lk_status status = header_text(source, &text);
  if (status != LK_OK) {
    to->writer.status = lk_context(status, "cannot write %s", to->writer.path.text);
    return;
  }
  uint64_t length = lk_round_up(strlen(text), sizeof length);
  put(to, &length, sizeof length);
  put(to, text, strlen(text));
  put(to, "       ", length - strlen(text));
  free(text);
}

static lk_status put_tensors(output *to, const lk_tensor_source *source, float *piece) {
  for (int i = 0; i < source->count; i++) {
    const struct lk_named_shape *tensor = &source->tensors[i];
    size_t count = lk_elements(&tensor->shape);
    size_t size = lk_dtype_size(type_of(tensor).dtype);
    for (size_t begin = 0; begin < count && to->writer.status == LK_OK; begin += LK_PIECE_FLOATS) {
      lk_range range = lk_piece_at(begin, count);
      if (!tensor->elements) LK_TRY(source->read(source->context, i, range, piece));
      const void *data =
          tensor->elements ? (const char *)tensor->elements + begin * size : (const void *)piece;
      put(to, data, lk_range_size(range) * size);
    }
  }
  return LK_OK;
}

lk_status lk_safetensors_write(const char *path, const lk_tensor_source *source,
                               uint64_t *checksum) {
  float *piece = lk_calloc(LK_PIECE_FLOATS, sizeof *piece);
  output to = {.hash = XXH3_createState()};
  lk_status status = piece && to.hash ? LK_OK : lk_fail(LK_NO_MEMORY, "out of memory");
  if (status == LK_OK) {
    XXH3_64bits_reset(to.hash);
    lk_writer_open(&to.writer, path);
    if (to.writer.status == LK_OK) put_header(&to, source);
    status = lk_writer_close(&to.writer, put_tensors(&to, source, piece));
    *checksum = XXH3_64bits_digest(to.hash);
  }
  XXH3_freeState(to.hash);
  free(piece);
  return status;
}

static lk_status read_weight(void *context, int tensor, lk_range range, float *out) {
  const lk_graph *graph = context;
  memcpy(out, graph->weights[tensor].data + range.begin, lk_range_size(range) * sizeof *out);
  return LK_OK;
}

lk_status lk_graph_save_weights(const lk_graph *graph, const char *path) {
  LK_TRY(lk_graph_status(graph));
  lk_tensor_source source = {graph->weight_count,
                             lk_calloc((size_t)graph->weight_count, sizeof *source.tensors),
                             read_weight, (void *)graph};
  LK_ALLOCATED(source.tensors);
  for (int i = 0; i < graph->weight_count; i++)
    source.tensors[i] = (struct lk_named_shape){graph->weights[i].name, graph->weights[i].shape};
  uint64_t checksum = 0;
  lk_status status = lk_safetensors_write(path, &source, &checksum);
  free(source.tensors);
  return status;
}
