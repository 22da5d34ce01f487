/* Text and images have no array names or sizes of their own. Here they get those of the model's
 * input, so that the rest of a task sees only arrays. */
#include "trainer/task.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

static lk_status add(lk_data *view, lk_arena *arena, const char *name, lk_tensor tensor) {
  LK_REQUIRE(!lk_find_array(view, name), "the array '%s' is given twice", name);
  lk_array *arrays = lk_arena_alloc(arena, (size_t)view->array_count + 1, sizeof *arrays);
  LK_ALLOCATED(arrays);
  for (int i = 0; i < view->array_count; i++)
    arrays[i] = view->arrays[i];
  arrays[view->array_count++] = (lk_array){name, tensor, NULL};
  view->arrays = arrays;
  return LK_OK;
}

/* The model's own dim, or where it leaves that open, the setting. */
static lk_status settle_dim(const lk_node *input, int axis, int64_t given, const char *option,
                            int64_t *out) {
  int64_t own = input->attrs.shape.dims[axis];
  LK_REQUIRE(own != LK_UNKNOWN || given, "the input '%s' is %s, so --%s must give its size",
             input->name, LK_SHOW(input->attrs.shape), option);
  LK_REQUIRE(own == LK_UNKNOWN || !given || own == given,
             "--%s is %" PRId64 ", but the input '%s' is %s", option, given, input->name,
             LK_SHOW(input->attrs.shape));
  *out = given ? given : own;
  LK_REQUIRE(*out > 0, "the input '%s' is empty", input->name);
  return LK_OK;
}

/* Windows follow one another, and each label is the token after. So both arrays are the file. */
static lk_status cut_windows(const lk_task *task, const lk_node *input, lk_data *view,
                             lk_arena *arena) {
  LK_REQUIRE(input->attrs.shape.rank == 2 && !lk_is_float(input->attrs.dtype),
             "tokens need an integer input of [samples, positions], but '%s' is %s%s", input->name,
             lk_dtype_name(input->attrs.dtype), LK_SHOW(input->attrs.shape));
  int64_t context = 0;
  LK_TRY(settle_dim(input, 1, task->settings->context, "context", &context));
  lk_tensor windows = view->tokens;
  int64_t count = windows.type.shape.dims[0];
  LK_REQUIRE(count > context, "there are %" PRId64 " tokens, too few for a window of %" PRId64,
             count, context);
  windows.type.shape = LK_SHAPE((count - 1) / context, context);
  LK_TRY(add(view, arena, input->name, windows));
  windows.data = (char *)windows.data + lk_dtype_size(windows.type.dtype);
  return add(view, arena, "label", windows);
}

static void choose_treatment(const lk_task *task, lk_image_recipe *recipe) {
  static const float colour[2][3] = {{0.485F, 0.456F, 0.406F}, {0.229F, 0.224F, 0.225F}};
  static const float same[][2] = {[LK_LIKE_IMAGENET] = {0.449F, 0.226F},
                                  [LK_UNIT_RANGE] = {0, 1},
                                  [LK_SIGNED_RANGE] = {0.5F, 0.5F}};
  const lk_settings *settings = task->settings;
  bool differs = settings->normalize == LK_LIKE_IMAGENET && recipe->channels == 3;
  for (int i = 0; i < recipe->channels; i++) {
    recipe->mean[i] = differs ? colour[0][i] : same[settings->normalize][0];
    recipe->deviation[i] = differs ? colour[1][i] : same[settings->normalize][1];
  }
  bool learns_crops = settings->augment & LK_AUGMENT_CROP;
  recipe->crops = task->mode == LK_TRAINING && learns_crops;
  recipe->flips = task->mode == LK_TRAINING && settings->augment & LK_AUGMENT_FLIP;
  recipe->centre_share = learns_crops ? 0.875 : 1;
}

static bool counts_channels(int64_t dim) {
  return dim == 1 || dim == 3;
}

static lk_status choose_recipe(lk_task *task, const lk_node *input) {
  enum { LONGEST_SIDE = 1 << 14 };
  const lk_shape *shape = &input->attrs.shape;
  bool is_last = !counts_channels(shape->dims[1]) && counts_channels(shape->dims[3]);
  LK_REQUIRE(shape->rank == 4 && input->attrs.dtype == LK_F32 &&
                 (is_last || counts_channels(shape->dims[1])),
             "images need a float32 input with 1 or 3 channels, but '%s' is %s%s", input->name,
             lk_dtype_name(input->attrs.dtype), LK_SHOW(*shape));
  int64_t sides[2];
  for (int i = 0; i < 2; i++) {
    LK_TRY(settle_dim(input, i + 2 - is_last, task->settings->image_size, "image-size", &sides[i]));
    LK_REQUIRE(sides[i] <= LONGEST_SIDE, "an image's side is at most %d", LONGEST_SIDE);
  }
  task->recipe =
      (lk_image_recipe){(int)shape->dims[is_last ? 3 : 1], (int)sides[0], (int)sides[1], is_last};
  choose_treatment(task, &task->recipe);
  return LK_OK;
}

/* The number that each of the folder's classes has among `known`. Both are sorted. */
static lk_status number_classes(const lk_image_folder *folder, const json_t *known, int64_t *out) {
  size_t number = 0;
  for (size_t i = 0; i < folder->class_count; i++) {
    const char *name = NULL;
    while ((name = json_string_value(json_array_get(known, number))) &&
           strcmp(name, folder->classes[i]) != 0)
      number++;
    LK_REQUIRE(name, "%s has the class '%s', which the training data lacks", folder->path,
               folder->classes[i]);
    out[i] = (int64_t)number;
  }
  return LK_OK;
}

static lk_status label_images(const lk_task *task, lk_data *view, lk_arena *arena) {
  const lk_image_folder *folder = &view->images;
  if (json_array_size(task->classes) == 0)
    for (size_t i = 0; i < folder->class_count; i++)
      LK_REQUIRE(json_array_append_new(task->classes, json_string(folder->classes[i])) == 0,
                 "the name of the class '%s' is not UTF-8", folder->classes[i]);
  int64_t *numbers = lk_arena_alloc(arena, folder->class_count, sizeof *numbers);
  int64_t *labels = lk_arena_alloc(arena, folder->count, sizeof *labels);
  LK_ALLOCATED(numbers && labels);
  LK_TRY(number_classes(folder, task->classes, numbers));
  for (size_t i = 0; i < folder->count; i++)
    labels[i] = numbers[folder->labels[i]];
  return add(view, arena, "label", (lk_tensor){{LK_I64, LK_SHAPE((int64_t)folder->count)}, labels});
}

/* The input's array holds a hash of each file's name, by which a run knows its data. */
static lk_status name_images(lk_task *task, const lk_node *input, lk_data *view, lk_arena *arena) {
  const lk_image_folder *folder = &view->images;
  LK_TRY(choose_recipe(task, input));
  uint32_t *hashes = lk_arena_alloc(arena, folder->count, sizeof *hashes);
  LK_ALLOCATED(hashes);
  for (size_t i = 0; i < folder->count; i++)
    hashes[i] = (uint32_t)XXH3_64bits(folder->files[i], strlen(folder->files[i]));
  task->image_input = input->name;
  LK_TRY(add(view, arena, input->name,
             (lk_tensor){{LK_U32, LK_SHAPE((int64_t)folder->count)}, hashes}));
  bool has_labels = folder->class_count > 0 && !lk_find_array(view, "label");
  return has_labels && task->mode != LK_PREDICTING ? label_images(task, view, arena) : LK_OK;
}

static const lk_node *first_input_without_array(const lk_graph *model, const lk_data *data) {
  for (int i = 0; i < model->node_count; i++)
    if (model->nodes[i]->op == &lk_op_input && !lk_find_array(data, model->nodes[i]->name))
      return model->nodes[i];
  return NULL;
}

lk_status lk_adopt_data(lk_task *task, const lk_data *data, lk_arena *arena) {
  const lk_settings *settings = task->settings;
  task->data = data;
  if (!data) return LK_OK;
  LK_REQUIRE(data->images.count || task->mode != LK_TRAINING || !settings->augment,
             "--augment needs a folder of images");
  if (!data->tokens.data && !data->images.count) return LK_OK;
  const lk_node *input = first_input_without_array(task->model, data);
  LK_REQUIRE(input, "every input has an array, so none is left for the text or images");
  lk_data *view = lk_arena_copy(arena, data, sizeof *view);
  LK_ALLOCATED(view);
  task->data = view;
  return data->tokens.data ? cut_windows(task, input, view, arena)
                           : name_images(task, input, view, arena);
}
