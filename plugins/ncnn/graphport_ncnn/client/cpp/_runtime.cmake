find_package(ncnn REQUIRED)
target_link_libraries(predict PRIVATE ncnn)
