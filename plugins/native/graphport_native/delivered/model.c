/* The delivered library: the engine, with one model's table and labels inside. */
#pragma GCC visibility push(default)
#include "model.h"
#pragma GCC visibility pop

#include <string.h>

#include "engine.h"

#define EMBED(name, file)                                                          \
  __asm__(".section .rodata\n.balign 64\n" #name ":\n.incbin \"" file "\"\n" #name \
          "_end:\n.text");                                                         \
  extern __attribute__((visibility("hidden"))) const char name[], name##_end[]

EMBED(table, "model.layers");
/* Each ends with a zero. */
EMBED(labels, "labels");

model_status model_open(model** opened, int threads) {
  return (model_status)engine_open(table, table_end - table, threads, NULL, (Engine**)opened);
}

void model_close(model* opened) { engine_close((Engine*)opened); }

const char* model_label(int label) {
  const char* name = labels;
  for (; label > 0 && name < labels_end; --label) name += strlen(name) + 1;
  return label == 0 && name < labels_end ? name : NULL;
}

#if defined(MODEL_MAX_DETECTIONS)

model_status model_detect(model* opened, const uint8_t* pixels, int width, int height,
                          size_t row_bytes, model_detection* detections, int capacity, int* count) {
  EngineResults results = {.detections = detections, .capacity = capacity, .count = count};
  if (count) *count = 0;
  if (!detections) return MODEL_BAD_ARGUMENT;
  return (model_status)engine_run_image((Engine*)opened, pixels, width, height, row_bytes,
                                        &results);
}

#elif defined(MODEL_CLASSES)

model_status model_classify(model* opened, const uint8_t* pixels, int width, int height,
                            size_t row_bytes, float scores[MODEL_CLASSES]) {
  EngineResults results = {.scores = scores};
  if (!scores) return MODEL_BAD_ARGUMENT;
  return (model_status)engine_run_image((Engine*)opened, pixels, width, height, row_bytes,
                                        &results);
}

#else

model_status model_shapes(model* opened, int width, int height, int32_t shapes[MODEL_OUTPUTS][3]) {
  int64_t anchors = 0;
  if (!shapes) return MODEL_BAD_ARGUMENT;
  return (model_status)engine_shapes((Engine*)opened, width, height, shapes[0], &anchors);
}

model_status model_run(model* opened, const void* input, int width, int height,
                       float* const outputs[MODEL_OUTPUTS]) {
  EngineResults results = {.maps = outputs};
  if (!outputs) return MODEL_BAD_ARGUMENT;
  return (model_status)engine_run((Engine*)opened, input, MODEL_TAKES_BYTES, width, height,
                                  &results);
}

#endif
