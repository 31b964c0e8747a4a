/* Runs tables without Python, for builds that it cannot load: driver KERNELS THREADS < LINES
   A line is "TABLE INPUT OUTPUT WIDTH HEIGHT IS_IMAGE". For each, it prints the engine's status. */
#include <stdio.h>
#include <stdlib.h>

#include "engine.h"

/* Each buffer is as small as it may be, so that a sanitizer sees any step outside. */
static void* read_file(const char* path, size_t* size) {
  FILE* file = fopen(path, "rb");
  if (!file || fseek(file, 0, SEEK_END)) exit(2);
  void* data = malloc(*size = ftell(file));
  rewind(file);
  if (fread(data, 1, *size, file) != *size) exit(2);
  fclose(file);
  return data;
}

static int write_maps(Engine* engine, const EngineFacts* facts, const void* input, int width,
                      int height, FILE* output) {
  int32_t (*shapes)[3] = calloc(facts->outputs, sizeof *shapes);
  float** maps = calloc(facts->outputs, sizeof *maps);
  int64_t anchors = 0;
  int status = engine_shapes(engine, width, height, (int32_t*)shapes, &anchors);
#define VALUES(n) ((size_t)shapes[n][0] * shapes[n][1] * shapes[n][2])
  for (int n = 0; !status && n < facts->outputs; ++n) maps[n] = calloc(VALUES(n), 4);
  if (!status) status = engine_run(engine, input, 0, width, height, &(EngineResults){.maps = maps});
  for (int n = 0; n < facts->outputs; ++n) {
    if (!status) fwrite(maps[n], 4, VALUES(n), output);
    free(maps[n]);
  }
  free(maps);
  free(shapes);
  return status;
}

static int write_results(Engine* engine, const EngineFacts* facts, const void* pixels, int width,
                         int height, FILE* output) {
  int detects = facts->max_detections > 0, count = !detects;
  size_t row = detects ? 6 + facts->keypoints * (2 + facts->has_keypoint_scores) : facts->classes;
  float* rows = calloc(detects ? facts->max_detections : 1, 4 * row);
  EngineResults results = {detects ? rows : NULL, facts->max_detections, &count,
                           detects ? NULL : rows};
  int status = rows ? engine_run_image(engine, pixels, width, height, 3 * width, &results) : 3;
  if (!status) fwrite(rows, 4 * row, count, output);
  free(rows);
  return status;
}

int main(int argc, char** argv) {
  char paths[3][1024];
  int width, height, is_image;
  while (argc == 3 && scanf("%1023s %1023s %1023s %d %d %d", paths[0], paths[1], paths[2], &width,
                            &height, &is_image) == 6) {
    size_t table_size, input_size;
    void *table = read_file(paths[0], &table_size), *input = read_file(paths[1], &input_size);
    FILE* output = fopen(paths[2], "wb");
    Engine* engine;
    EngineFacts facts;
    int status = engine_open(table, table_size, atoi(argv[2]), argv[1], &engine);
    if (!status) {
      engine_facts(engine, &facts);
      if (is_image) {
        status = write_results(engine, &facts, input, width, height, output);
      } else if (input_size == 4ul * facts.input_channels * width * height) {
        status = write_maps(engine, &facts, input, width, height, output);
      } else {
        status = 1;
      }
    }
    printf("%d\n", status);
    fflush(stdout);
    engine_close(engine);
    fclose(output);
    free(input);
    free(table);
  }
  return 0;
}
