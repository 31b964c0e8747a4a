DEEPSTREAM ?= /opt/nvidia/deepstream/deepstream
CUDA ?= /usr/local/cuda

libparser.so: parser.cpp tensor.h
	$(CXX) -std=c++17 -O2 -shared -fPIC $(CXXFLAGS) -isystem "$(DEEPSTREAM)/sources/includes" \
	  -isystem "$(CUDA)/include" -o $@ parser.cpp
