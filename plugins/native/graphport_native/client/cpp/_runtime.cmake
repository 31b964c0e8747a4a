target_include_directories(predict PRIVATE model/native)
target_link_directories(predict PRIVATE model/native)
target_link_libraries(predict PRIVATE model)
