#include "tests/onnx_cases/cases.h"

// clang-format off
static const onnx_case cases[] = {
    {"ReduceMax f32[2,2]{1,5,3,2} i64[1]{1} keepdims=0", "f32[2]{5,3}"},
    {"ReduceSum f32[2,3] i64[1]{-1}", "f32[2,1]{3,12}"},
    {"ReduceSum f32[2,3] axes=[0] keepdims=0", "f32[3]{3,5,7}", 11},
    {"ReduceSum f32[2,3] i64[0] noop_with_empty_axes=1", "f32[2,3]"},
    {"ReduceMean f32[2,3]", "f32[1,1]{2.5}"},
    {"ReduceMean f32[2,2,2] i64[2]{2,0} keepdims=0", "f32[2]{2.5,4.5}"},
    {"ReduceMean i32[2]{3,-8}", "i32[1]{-2}"},
    {"ReduceMax f32[2,0] i64[1]{1}", "f32[2,1]{-inf,-inf}", .is_rough = true},
    {"ReduceMin f32[2,2]{1,5,3,2} i64[1]{0}", "f32[1,2]{1,2}"},
    {"ReduceMin i8[3]{5,-128,127}", "i8[1]{-128}"},
    {"ReduceMin u8[0]", "u8[1]{255}"},
    {"ReduceMin bool[2,2]{1,1,0,1} i64[1]{1} keepdims=0", "bool[2]{1,0}"},
    {"ReduceProd f32[2,7]{1,2,3,4,5,6,7,1,2,0,1,1,1,3} i64[1]{1}", "f32[2,1]{5040,0}"},
    {"ReduceProd i64[3]{2,3,4} keepdims=0", "i64[]{24}"},
    {"ReduceL1 f32[2]{3,-4}", "f32[1]{7}"},
    {"ReduceL1 f32[2]{3,-4} i64[0] noop_with_empty_axes=1", "f32[2]{3,4}"},
    {"ReduceL2 f32[2,2]{3,-4,0,0} i64[1]{1}", "f32[2,1]{5,0}"},
    {"ReduceSumSquare f32[2]{3,-4}", "f32[1]{25}"},
    {"ReduceLogSum f32[2]{0.5,1.5}", "f32[1]{0.6931472}"},
    {"ReduceLogSumExp f32[2]{1000,1000}", "f32[1]{1000.6931472}"},
    {"ReduceLogSumExp f32[2,2]{-inf,-inf,inf,0} i64[1]{1}", "f32[2,1]{-inf,inf}", .is_rough = true},
    {"LogSoftmax f32[2,2]{0,1.0986123,1000,1000}", "f32[2,2]{-1.3862944,-0.2876821,-0.6931472,-0.6931472}"},
    {"LogSoftmax f32[1,2,1]{0,1.0986123}", "f32[1,2,1]{-1.3862944,-0.2876821}", 12},
    {"Hardmax f32[2,2]{1,5,3,2} axis=0", "f32[2,2]{0,1,1,0}"},
    {"ArgMax f32[2,3]{1,5,5,3,nan,9} axis=1", "i64[2,1]{1,1}"},
    {"ArgMin i64[3]{1,5,1} select_last_index=1 keepdims=0", "i64[]{2}"},
    {"TopK f32[3,2]{1,6,3,4,2,5} i64[1]{2} axis=0", "f32[2,2]{3,6,2,5} i64[2,2]{1,0,2,2}"},
    {"TopK u8[4]{3,0,3,9} i64[1]{3} largest=0", "u8[3]{0,3,3} i64[3]{1,0,2}"},
    {"TopK f32[3] k=1", "f32[1]{2} i64[1]{2}", 9},
    {"TopK f32[3] i64[1]{0}", "f32[0] i64[0]"},
    {"CumSum f32[5]{1,2,3,4,5} i64[]{0}", "f32[5]{1,3,6,10,15}"},
    {"CumSum i64[2,3] i32[]{-1} exclusive=1 reverse=1", "i64[2,3]{3,2,0,9,5,0}"},
    {"CumProd f32[4]{2,3,0,5} i64[]{0} exclusive=1", "f32[4]{1,2,6,0}"},
    {"ReduceMax u64[2]{1e19,5}", "u64[1]{1e19}"},
    {"TopK u64[3]{1e19,5,7} i64[1]{2} largest=0", "u64[2]{5,7} i64[2]{1,2}"},
};

static const onnx_case refusals[] = {
    {"ReduceSum f32[2,3] i64[2]{1,-1}", "axis 1 is given twice"},
    {"TopK f32[3] i64[1]{4}", "k is 4"},
    {"ArgMax f32[0]", "is empty"},
    {"CumSum f32[2]", "takes one axis"},
};
// clang-format on

ONNX_FAMILY(cases, refusals)
