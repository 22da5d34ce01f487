/* Branches, loops and sequences. */
#include "tests/onnx_cases/cases.h"

// clang-format off
#define BRANCHES \
  "begin; a = Neg x; output a f32[2]; end yes; " \
  "begin; b = NoSuchOp x; output b f32[2]; end no; "

/* Multiplies by the outer k, and collects each product. */
#define SCALING \
  "k = Constant value=f32[]{2}; " \
  "begin; input i i64[]; input go bool[]; input v f32[2]; w = Mul v k; " \
  "more = Less i i64[]{1}; output more bool[]; output w f32[2]; output w f32[2]; end scaling; "

#define SUMMING \
  "begin; input s f32[2]; input e f32[2]; t = Add s e; u = Identity t; " \
  "output t f32[2]; output u f32[2]; end summing; "

/* The body that PyTorch writes for an embedding bag. */
#define BAG(bounds, reduction) \
  "table = Constant value=f32[3,2]; ids = Constant value_ints=[2,0,1,1]; " \
  "weights = Constant value=f32[4]{1,2,3,4}; " bounds \
  "begin; input i i64[]; input go bool[]; s = Gather starts i; e = Gather ends i; " \
  "s1 = Unsqueeze s i64[1]{0}; e1 = Unsqueeze e i64[1]{0}; own = Slice ids s1 e1; " \
  "rows = Gather table own; " reduction "; output go bool[]; output y f32[2]; end bag; " \
  "Loop i64[]{2} bool[]{1} body=@bag"
#define EVEN "starts = Constant value_ints=[0,2,4]; ends = Constant value_ints=[2,4]; "
#define UNEVEN "starts = Constant value_ints=[0,1,4]; ends = Constant value_ints=[1,4]; "
#define WEIGHTED \
  "w = Slice weights s1 e1; c = Unsqueeze w i64[1]{1}; p = Mul rows c; " \
  "y = ReduceSum p i64[1]{0} keepdims=0"

#define THREE "s = SequenceConstruct f32[1]{1} f32[1]{2} f32[1]{3}; "

static const onnx_case cases[] = {
    {"x = Abs f32[2]{-1,2}; " BRANCHES "If bool[]{1} then_branch=@yes else_branch=@no", "f32[2]{-1,-2}"},
    {"x = Abs f32[2]{-1,2}; " BRANCHES "If bool[1]{0} then_branch=@no else_branch=@yes", "f32[2]{-1,-2}"},
    /* A value that only a nested branch reads. */
    {"x = Abs f32[2]{-1,2}; " BRANCHES
     "begin; c = If bool[]{1} then_branch=@yes else_branch=@no; output c f32[2]; end outer; "
     "If bool[]{0} then_branch=@no else_branch=@outer", "f32[2]{-1,-2}"},

    {SCALING "Loop i64[]{3} - f32[2]{1,3} body=@scaling", "f32[2]{8,24} f32[3,2]{2,6,4,12,8,24}"},
    {SCALING "Loop i64[]{9} bool[]{1} f32[2]{1,3} body=@scaling", "f32[2]{4,12} f32[2,2]{2,6,4,12}"},
    {SCALING "Loop - bool[]{1} f32[2]{1,3} body=@scaling", "f32[2]{4,12} f32[2,2]{2,6,4,12}"},
    {"begin; input i i64[]; input go bool[]; input v f32[2]; w = Neg v; output go bool[]; "
     "output w f32[2]; end flip; Loop i64[]{5} bool[]{0} f32[2]{1,3} body=@flip", "f32[2]{1,3}"},
    {"none = SequenceEmpty dtype=7; begin; input i i64[]; input go bool[]; input s f32[]; "
     "t = SequenceInsert s i; output go bool[]; output t f32[]; end push; "
     "all = Loop i64[]{5} - none body=@push; ConcatFromSequence all axis=0 new_axis=1", "i64[5]"},
    {BAG(EVEN, "y = ReduceSum rows i64[1]{0} keepdims=0"), "f32[2,2]{4,6,4,6}"},
    {BAG(EVEN, "y = ReduceMean rows i64[1]{0} keepdims=0"), "f32[2,2]{2,3,2,3}"},
    {BAG(EVEN, "y = ReduceMax rows i64[1]{0} keepdims=0"), "f32[2,2]{4,5,2,3}"},
    {BAG(EVEN, WEIGHTED), "f32[2,2]{4,7,14,21}"},
    /* Near misses, which are unrolled. */
    {BAG(UNEVEN, WEIGHTED), "f32[2,2]{4,5,14,23}"},
    {BAG(EVEN, "y = ReduceSum rows i64[1]{1} keepdims=0"), "f32[2,2]{9,1,5,5}"},

    {SUMMING "Scan f32[2]{10,20} f32[3,2] body=@summing num_scan_inputs=1",
     "f32[2]{16,29} f32[3,2]{10,21,12,24,16,29}"},
    {SUMMING "Scan f32[2]{10,20} f32[2,3] body=@summing num_scan_inputs=1 scan_input_axes=[-1] "
     "scan_input_directions=[1] scan_output_axes=[1] scan_output_directions=[1]",
     "f32[2]{13,32} f32[2,3]{13,13,12,32,29,25}"},

    {THREE "SequenceLength s", "i64[]{3}"},
    {THREE "t = SequenceInsert s f32[1]{9} i64[]{-1}; ConcatFromSequence t axis=0", "f32[4]{1,2,9,3}"},
    {THREE "t = SequenceErase s i64[]{0}; ConcatFromSequence t axis=-1 new_axis=1", "f32[1,2]{2,3}"},
    /* Sequences that grow from the same one stay apart. */
    {THREE "t = SequenceInsert s f32[1]{8}; n = SequenceLength t; one = SequenceAt s i64[]{0}; m = CastLike n one; v = Mul m one; "
     "u = SequenceInsert s v; a = SequenceAt u i64[]{3}; b = SequenceAt t i64[]{3}; Sub b a", "f32[1]{4}"},
    {THREE "t = SequenceErase s; u = SequenceInsert t f32[1]{9}; a = SequenceAt u i64[]{2}; "
     "b = SequenceAt s i64[]{2}; Sub a b", "f32[1]{6}"},
};

static const onnx_case refusals[] = {
    {"x = Abs f32[2]; " BRANCHES "If bool[]{0} then_branch=@yes else_branch=@no", "not supported: NoSuchOp"},
    {"x = Abs f32[2]; " BRANCHES "If f32[] then_branch=@yes else_branch=@yes", "not from data or weights"},
    {SCALING "Loop i64[]{3} - body=@scaling", "do not match"},
    {"begin; input i i64[]; input go bool[]; output go bool[]; output i i64[]; end endless; "
     "Loop - bool[]{1} body=@endless", "unrolled"},
    {"begin; input i i64[]; input go bool[]; output go bool[]; output i i64[]; end count; "
     "Loop i64[]{0} body=@count", "makes no trip"},
    {SUMMING "Scan f32[2] f32[3,2] body=@summing num_scan_inputs=3", "cannot scan 3"},
    {THREE "SequenceAt s i64[]{3}", "outside a sequence of 3"},
    {THREE "Not s", "takes no sequence"},
};
// clang-format on

ONNX_FAMILY(cases, refusals)
