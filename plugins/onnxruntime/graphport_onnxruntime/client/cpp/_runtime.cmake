find_path(ORT_HEADERS onnxruntime_cxx_api.h REQUIRED
  PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ORT_LIBRARY onnxruntime REQUIRED)
target_include_directories(predict SYSTEM PRIVATE "${ORT_HEADERS}")
target_link_libraries(predict PRIVATE "${ORT_LIBRARY}")
