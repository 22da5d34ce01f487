/* A box per op and an ellipse per leaf or result. Types stand in the nodes, since labels on the
 * edges make Graphviz several times slower. */
#include "trainer/drawing.h"

#include "onnx/lower.h"
#include "runtime/file.h"

#include <jansson.h>
#include <sys/stat.h>

/* Graphviz fails on very wide nodes. */
enum { MOST_NAME_BYTES = 200 };

typedef struct drawing {
  FILE *out;
  const lk_graph *graph;
  const char *prefix; /* Of this graph's identifiers. */
  lk_arena scratch;
} drawing;

static bool is_utf8(const char *text) {
  json_t *checked = json_string(text);
  json_decref(checked);
  return checked != NULL;
}

/* Within quotes, a backslash starts an escape such as \N, and an ampersand an entity. */
static void write_text(FILE *out, const char *text) {
  bool keeps_high_bytes = is_utf8(text);
  for (size_t i = 0; text[i]; i++) {
    unsigned char byte = (unsigned char)text[i];
    bool continues_letter = keeps_high_bytes && (byte & 0xC0) == 0x80;
    if (i >= MOST_NAME_BYTES && !continues_letter) {
      fputs("...", out);
      return;
    }
    if (byte < ' ' || byte == 0x7F || (byte > 0x7F && !keeps_high_bytes)) {
      fprintf(out, "\\\\x%02X", byte);
    } else if (byte == '&') {
      fputs("&amp;", out);
    } else {
      if (byte == '"' || byte == '\\') fputc('\\', out);
      fputc(byte, out);
    }
  }
}

/* Goes on from a node's identifier. `name` may be NULL. */
static void start_label(FILE *out, const char *kind, const char *name) {
  fputs(" [label=\"", out);
  write_text(out, kind);
  if (!name) return;
  fputs("\\n", out);
  write_text(out, name);
}

static void draw_edge(const drawing *self, lk_value value, char target_kind, int target) {
  const lk_node *producer = lk_info(self->graph, value)->producer;
  if (producer)
    fprintf(self->out, "    %s_n%d -> %s_%c%d;\n", self->prefix, producer->place, self->prefix,
            target_kind, target);
}

static lk_status draw_node(drawing *self, const lk_node *node) {
  const char *kind = node->op->name;
  const char *style = "";
  if (node->op->traits & LK_LEAF) style = ", shape=ellipse";
  if (node->op->view) style = ", style=dashed";
  if (node->op->traits & LK_COLLECTIVE) style = ", style=filled, fillcolor=lightblue";
  if (node->op == &lk_op_weight)
    kind = self->graph->weights[node->attrs.index].trainable ? "parameter" : "fixed";
  if (node->op == &lk_op_onnx) {
    const Pb__Node *proto = lk_unpack_node(node, &self->scratch);
    LK_ALLOCATED(proto);
    kind = proto->op_type;
    if (!lk_find_onnx_op(proto)) style = ", style=filled, fillcolor=salmon";
  }
  fprintf(self->out, "    %s_n%d", self->prefix, node->place);
  start_label(self->out, kind, node->name);
  for (int i = 0; i < node->output_count; i++) {
    const lk_type *type = &lk_info(self->graph, node->outputs[i])->type;
    if (type->shape.rank != LK_UNKNOWN)
      fprintf(self->out, "\\n%s%s", lk_dtype_name(type->dtype), LK_SHOW(type->shape));
  }
  fprintf(self->out, "\"%s];\n", style);
  for (int i = 0; i < node->input_count; i++)
    draw_edge(self, node->inputs[i], 'n', node->place);
  return LK_OK;
}

static lk_status draw_cluster(FILE *out, const lk_graph *graph, const char *prefix,
                              const char *title) {
  drawing self = {out, graph, prefix};
  fprintf(out, "  subgraph cluster_%s {\n    label=\"%s\";\n", prefix, title);
  lk_status status = LK_OK;
  for (int i = 0; status == LK_OK && i < graph->node_count; i++)
    status = draw_node(&self, graph->nodes[i]);
  for (int i = 0; i < graph->result_count; i++) {
    if (graph->results[i].role != LK_FETCHED) continue;
    fprintf(out, "    %s_r%d", prefix, i);
    start_label(out, "output", graph->results[i].name);
    fputs("\", shape=ellipse, peripheries=2];\n", out);
    draw_edge(&self, graph->results[i].value, 'r', i);
  }
  fputs("  }\n", out);
  lk_arena_free(&self.scratch);
  return status;
}

/* A slip of the hand must not replace the model or the data. */
static lk_status check_replaceable(const char *path) {
  struct stat facts;
  bool has_content = stat(path, &facts) == 0 && S_ISREG(facts.st_mode) && facts.st_size > 0;
  LK_REQUIRE(!has_content || lk_ends_with(path, ".dot") || lk_ends_with(path, ".gv"),
             "%s exists, and only a .dot or .gv file is replaced by a drawing", path);
  return LK_OK;
}

lk_status lk_draw_graphs(const lk_graph *model, const lk_graph *step, const char *path) {
  LK_TRY(check_replaceable(path));
  FILE *out = fopen(path, "we");
  if (!out) return lk_fail_errno(LK_INVALID, "write", path);
  fputs("digraph lockstep {\n  node [shape=box];\n", out);
  lk_status status = draw_cluster(out, model, "model", "the model, before the passes");
  if (status == LK_OK && step)
    status = draw_cluster(out, step, "step", "the training step, after the passes");
  fputs("}\n", out);
  bool has_failed = ferror(out);
  has_failed |= fclose(out) != 0;
  return status == LK_OK && has_failed ? lk_fail_errno(LK_IO, "write", path) : status;
}
