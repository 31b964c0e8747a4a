// The engine's interface for C. A delivered library wraps it, and graphport calls it directly.
// Functions that return an int give a Status.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifndef ENGINE_API
#define ENGINE_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct Engine Engine;  // NOLINT(modernize-use-using)

// The name of the kernels at that place among those that this CPU can run. Null past the last.
ENGINE_API const char* engine_kernels(int place);

// `table` must outlive the engine. A null `kernels` picks the fastest.
ENGINE_API int engine_open(const void* table, size_t size, int threads, const char* kernels,
                           Engine** engine);
ENGINE_API void engine_close(Engine* engine);

// What a caller must know to make room for the results.
typedef struct {  // NOLINT(modernize-use-using)
  int32_t input_channels, outputs, classes, keypoints, has_keypoint_scores, max_detections;
} EngineFacts;

ENGINE_API void engine_facts(const Engine* engine, EngineFacts* facts);

// Where the results of a call go. What is null is not computed.
typedef struct {  // NOLINT(modernize-use-using)
  // Rows of a box, a score, a label and any keypoints.
  void* detections;
  int capacity;
  int* count;
  // A classifier's, for each class.
  float* scores;
  // For each anchor: its box, its factor, its score for each class, and any keypoints.
  float* decoded;
  // The table's outputs, each with its channels first.
  float* const* maps;
} EngineResults;

// From blue, green and red bytes of any size. Detections are in that image's pixels.
ENGINE_API int engine_run_image(Engine* engine, const uint8_t* pixels, int width, int height,
                                size_t row_bytes, const EngineResults* results);

// From the network's own input: bytes with their channels last, or else planes of floats.
ENGINE_API int engine_run(Engine* engine, const void* input, int is_bytes, int width, int height,
                          const EngineResults* results);

// For an input of that size: the channels, height and width of each output, and the anchors.
ENGINE_API int engine_shapes(Engine* engine, int width, int height, int32_t* shapes,
                             int64_t* anchors);

#ifdef __cplusplus
}
#endif
