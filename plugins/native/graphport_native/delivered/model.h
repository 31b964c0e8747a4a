/* A model that graphport has converted. It needs only libc: cc app.c -I DIR -L DIR -lmodel */
#ifndef MODEL_H
#define MODEL_H

#include <stddef.h>
#include <stdint.h>

/* SETTINGS */

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  MODEL_OK = 0,
  MODEL_BAD_ARGUMENT = 1,
  /* An image's sides must be from 1 to 65536. A network's input must be one that it can take. */
  MODEL_BAD_SIZE = 2,
  MODEL_NO_MEMORY = 3,
  MODEL_DAMAGED = 4
} model_status;

/* Several threads may use one model at the same time. Each call then has its own memory. */
typedef struct model model;

/* Each call uses that many `threads`, with the caller's own. They sleep between calls. */
model_status model_open(model** opened, int threads);
/* No call may be running. */
void model_close(model* opened);

/* The name of a class in UTF-8, or NULL if there is no such class. */
const char* model_label(int label);

/* An image has three bytes for each pixel: blue, green and red. Its rows start `row_bytes` apart.
   It may have any size: the library resizes it as the model needs. */

#if defined(MODEL_MAX_DETECTIONS)

/* All places are in the image's own pixels. */
typedef struct {
  float box[4]; /* left, top, right, bottom */
  float score;
  int32_t label;
#if defined(MODEL_KEYPOINTS)
  float keypoints[MODEL_KEYPOINTS][2]; /* x, y */
#endif
#if defined(MODEL_KEYPOINT_SCORES)
  float keypoint_scores[MODEL_KEYPOINTS];
#endif
} model_detection;

/* Writes the best detections first, up to `capacity` of them, and sets `count`. */
model_status model_detect(model* opened, const uint8_t* pixels, int width, int height,
                          size_t row_bytes, model_detection* detections, int capacity, int* count);

#elif defined(MODEL_CLASSES)

model_status model_classify(model* opened, const uint8_t* pixels, int width, int height,
                            size_t row_bytes, float scores[MODEL_CLASSES]);

#else

/* This model takes and gives the tensors of its graph, for one item of a batch. */

/* For an input of that size: the channels, height and width of each output. */
model_status model_shapes(model* opened, int width, int height, int32_t shapes[MODEL_OUTPUTS][3]);

/* If MODEL_TAKES_BYTES is 1, the input is [height][width][channel] bytes. If not, it is
   [channel][height][width] floats, as each output is. */
model_status model_run(model* opened, const void* input, int width, int height,
                       float* const outputs[MODEL_OUTPUTS]);

#endif

#ifdef __cplusplus
}
#endif

#endif
