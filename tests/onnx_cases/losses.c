#include "tests/onnx_cases/cases.h"

// clang-format off
static const onnx_case cases[] = {
    {"NegativeLogLikelihoodLoss f32[2,3] i64[2]{2,1}", "f32[]{-3}"},
    {"NegativeLogLikelihoodLoss f32[3,2] i32[3]{1,7,0} f32[2]{1,3} ignore_index=7", "f32[]{-1.75}"},
    {"NegativeLogLikelihoodLoss f32[1,2,2] i64[1,2]{1,0} reduction='none'", "f32[1,2]{-2,-1}"},
    {"SoftmaxCrossEntropyLoss f32[2,2]{0,1.0986123,0,0} i64[2]{0,-100} ignore_index=-100", "f32[]{1.3862944}"},
    {"SoftmaxCrossEntropyLoss f32[2,2]{0,1.0986123,0,0} i64[2]{0,1} f32[2]{2,5} ignore_index=1 reduction='sum'", "f32[]{2.7725887}"},
    {"SoftmaxCrossEntropyLoss f32[1,2,1]{0,1.0986123} i64[1,1]{1}", "f32[]{0.2876821} f32[1,2,1]{-1.3862944,-0.2876821}"},
};

static const onnx_case refusals[] = {
    {"SoftmaxCrossEntropyLoss f32[2,2] i64[3]", "the labels must be"},
    {"NegativeLogLikelihoodLoss f32[2,2] i64[2] f32[3]", "the weights must be"},
    {"NegativeLogLikelihoodLoss f32[2,2] i64[2] reduction='max'", "not one of ONNX's"},
};
// clang-format on

ONNX_FAMILY(cases, refusals)
