#include "tests/onnx_cases/cases.h"

// clang-format off
static const onnx_case cases[] = {
    /* A rate of 1 shows whether dropout is on. */
    {"Dropout f32[2] f32[]{1} bool[]{1}", "f32[2]{0,0}"},
    {"Dropout f32[2] f32[]{1} bool[]{0}", "f32[2]"},
    {"Dropout f32[2] f32[]{1}", "f32[2]{0,0}"},
    {"Dropout f32[64]", "f32[64]"},
    {"Dropout f32[2] ratio=1.0", "f32[2]{0,0}", 10},
    {"Dropout f32[2] f32[]{1} bool[]{1}", "f32[2]{0,0} bool[2]{0,0}"},
    {"Dropout f32[2] f32[]{1} bool[]{0}", "f32[2] bool[2]{1,1}"},
    {"Bernoulli f32[3]{0,1,0} dtype=9", "bool[3]{0,1,0}"},
    {"RandomUniform shape=[2] low=3.0 high=3.0", "f32[2]{3,3}"},
    {"RandomNormal shape=[2] mean=3.0 scale=0.0 dtype=11", "f64[2]{3,3}"},
    {"u = RandomUniformLike f32[4] low=2.0 high=3.0; Floor u", "f32[4]{2,2,2,2}"},
    {"RandomNormalLike f32[2] mean=3.0 scale=0.0", "f32[2]{3,3}"},
};

static const onnx_case refusals[] = {
    {"RandomUniform high=2.0", "its shape is missing"},
};
// clang-format on

ONNX_FAMILY(cases, refusals)
