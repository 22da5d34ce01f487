/* The normalizations. The values are those of ONNX Runtime or ONNX's reference. */
#include "tests/onnx_cases/cases.h"

// clang-format off
static const onnx_case cases[] = {
    {"BatchNormalization f32[2,1]{1,7} f32[1]{2} f32[1]{10} f32[1]{3} f32[1]{1} epsilon=16.0 "
     "momentum=0.75 training_mode=1",
     "f32[2,1]{8.8,11.2} f32[1]{3.25} f32[1]{3}"},
    {"LayerNormalization f32[2,2]{1,7,4,4} f32[2]{5,10} epsilon=16.0",
     "f32[2,2]{-3,6,0,0} f32[2,1]{4,4} f32[2,1]{0.2,0.25}"},
    {"LayerNormalization f32[2,3]{-4,9,8,-2,-1,5} f32[2,1]{2,3} f32[3]",
     "f32[2,3]{-2.821663,2.580131,3.241531,-2.587985,-0.617491,6.205476}"},
    {"RMSNormalization f32[2,3]{3,-2,2,-1,4,-4} f32[3]{1,2,3}",
     "f32[2,3]{1.260251,-1.680335,2.520502,-0.3015112,2.41209,-3.618134}", 23},
    {"RMSNormalization f32[1,2,2]{4,5,2,-3} f32[2]{1,2} axis=1 epsilon=0.5",
     "f32[1,2,2]{1.069045,2.672612,0.5345225,-1.603567}", 23},
    {"InstanceNormalization f32[1,2,3]{-6,3,-7,8,7,4} f32[2]{2,3} f32[2]{10,20}",
     "f32[1,2,3]{8.814001,12.81675,8.369251,22.94174,21.17669,15.88157}"},
    {"GroupNormalization f32[1,4,2]{-2,9,6,-4,4,7,-3,3} f32[4]{1,2,3,4} f32[4] num_groups=2",
     "f32[1,4,2]{-0.7866661,1.249411,2.388234,-1.313724,3.032642,5.510983,-3.333539,3.275371}", 21},
    {"GroupNormalization f32[1,4]{1,7,2,8} f32[2]{5,10} f32[2] num_groups=2 epsilon=16.0", "f32[1,4]{-3,3,-5,7}", 18},
    {"LpNormalization f32[2,2]{3,-4,5,12}", "f32[2,2]{0.6,-0.8,0.3846154,0.9230769}"},
    {"LpNormalization f32[2,2]{3,-4,1,12} axis=0 p=1", "f32[2,2]{0.75,-0.25,0.25,0.75}"},
    {"LpNormalization f32[2]{0,0}", "f32[2]{0,0}", .is_rough = true},
    {"MeanVarianceNormalization f32[2,2,1,2]{-2,7,-4,-5,-1,3,9,-9}",
     "f32[2,2,1,2]{-1.052794,1.473911,-0.2589043,-0.4068497,-0.7720487,0.3509312,1.664385,-0.9986311}"},
    {"MeanVarianceNormalization f32[2,3]{1,6,-8,-3,9,7} axes=[1]",
     "f32[2,3]{0.2301741,1.093327,-1.323501,-1.397001,0.8890008,0.5080005}"},
};

static const onnx_case refusals[] = {
    {"GroupNormalization f32[1,3] f32[3] f32[3] num_groups=2", "do not split", 21},
    {"InstanceNormalization f32[1,2,2] f32[3] f32[2]", "the scale"},
    {"LayerNormalization f32[2]", "no scale"},
    {"LpNormalization f32[2] p=3", "1 or 2"},
    {"MeanVarianceNormalization f32[2,2]", "outside rank"},
};
// clang-format on

ONNX_FAMILY(cases, refusals)
