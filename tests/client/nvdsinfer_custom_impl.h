// Stands in for DeepStream's header: what its API reference says of a box parser, and a way for
// the tests to call one.
#pragma once

#include <cstdint>
#include <vector>

enum NvDsInferDataType { FLOAT, HALF, INT8, INT32 };

struct NvDsInferDims {
  unsigned int numDims, d[8], numElements;
};

struct NvDsInferLayerInfo {
  NvDsInferDataType dataType;
  NvDsInferDims inferDims;
  int bindingIndex;
  const char* layerName;
  void* buffer;
  int isInput;
};

struct NvDsInferNetworkInfo {
  unsigned int width, height, channels;
};

struct NvDsInferParseDetectionParams {
  unsigned int numClassesConfigured;
  std::vector<float> perClassPreclusterThreshold;
};

struct NvDsInferObjectDetectionInfo {
  unsigned int classId;
  float left, top, width, height, detectionConfidence;
};

// `call` gives the number of objects, or -1.
#define CHECK_CUSTOM_PARSE_FUNC_PROTOTYPE(parse)                                       \
  extern "C" int call(const NvDsInferLayerInfo* layers, int count, unsigned int width, \
                      unsigned int height, NvDsInferObjectDetectionInfo* found) {      \
    std::vector<NvDsInferObjectDetectionInfo> objects;                                 \
    if (!parse({layers, layers + count}, {width, height, 3}, {}, objects)) return -1;  \
    for (const auto& each : objects) *found++ = each;                                  \
    return objects.size();                                                             \
  }                                                                                    \
  static_assert(true)
