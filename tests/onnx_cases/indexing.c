#include "tests/onnx_cases/cases.h"

// clang-format off
static const onnx_case cases[] = {
    {"Gather f32[3,2] i64[1,2]{2,-3}", "f32[1,2,2]{4,5,0,1}"},
    {"Gather f32[3,2] i32[]{1} axis=1", "f32[3]{1,3,5}"},
    {"GatherElements f32[3,3] i64[2,2]{2,-3,1,1}", "f32[2,2]{6,1,3,4}"},
    {"GatherND f32[2,2,2] i64[2,2]{1,-1,0,1}", "f32[2,2]{6,7,2,3}"},
    {"GatherND f32[2,2,2] i64[2,1]{1,0} batch_dims=1", "f32[2,2]{2,3,4,5}"},
    {"GatherND f32[2,3] i64[2,2,2]{0,2,0,1,1,0,1,2}", "f32[2,2]{2,1,3,5}"},
    {"Scatter f32[1,3] i64[1,1]{2} f32[1,1]{9} axis=1", "f32[1,3]{0,1,9}", 10},
    {"ScatterElements f32[3,3] i64[2,2]{2,0,2,1} f32[2,2]{10,20,30,40}", "f32[3,3]{0,20,2,3,40,5,30,7,8}"},
    {"ScatterElements f32[3] i32[3]{1,-2,0} f32[3]{10,20,30} reduction='add'", "f32[3]{30,31,2}"},
    {"ScatterElements f32[3]{1,1,1} i64[6]{1,1,0,1,1,1} f32[6]{2,3,4,5,6,7} reduction='mul'", "f32[3]{4,1260,1}"},
    {"ScatterElements i64[2] i64[3]{1,1,1} i64[3]{5,-7,3} reduction='min'", "i64[2]{0,-7}"},
    {"ScatterND f32[3,2] i64[2,1]{2,0} f32[2,2]{10,20,30,40}", "f32[3,2]{30,40,2,3,10,20}"},
    {"ScatterND f32[2,2] i64[3,2]{1,0,1,0,0,1} f32[3]{9,5,-1} reduction='max'", "f32[2,2]{0,1,9,3}"},
    {"ScatterND bool[2,2]{0,0,0,0} i64[2,2]{0,1,1,0} bool[2]{1,1}", "bool[2,2]{0,1,1,0}"},
    {"TensorScatter f32[2,3,1] f32[2,2,1]{10,20,30,40} i64[2]{0,2} mode='circular'", "f32[2,3,1]{10,20,2,40,4,30}", 24},
    {"OneHot i64[3]{1,-1,5} i64[]{3} f32[2]{2,7}", "f32[3,3]{2,7,2,2,2,7,2,2,2}"},
    {"OneHot i64[2]{1,-1} f32[1]{2} i32[2] axis=0", "i32[2,2]{0,0,1,0}", 9},
    {"ReverseSequence f32[3,2] i64[2]{3,2}", "f32[3,2]{4,3,2,1,0,5}"},
};

static const onnx_case refusals[] = {
    {"GatherElements f32[2,2] i64[1,3]", "be no larger"},
    {"GatherND f32[2,2] i64[1,2]{0,2}", "index 2 is outside an axis of 2"},
    {"GatherND f32[2] i64[1,2]", "do not fit"},
    {"ScatterND f32[2] i64[1,1]{2} f32[1]", "index 2 is outside"},
    {"ScatterND f32[2] i64[1,1] f32[2]", "the updates"},
    {"ScatterElements f32[2] i64[1] f32[1] reduction='mean'", "not one of ONNX's"},
};
// clang-format on

ONNX_FAMILY(cases, refusals)
