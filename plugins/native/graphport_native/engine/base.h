// What all files share. The engine uses no C++ library, so that it needs only libc.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Kernels are compiled once for each instruction set. The linker must have no copy of a shared
// function to pick from, since that could hold instructions which this CPU lacks.
#define INLINE inline __attribute__((always_inline))

// The numbers are those of the delivered header.
enum Status : int32_t {
  kOk = 0,
  kBadArgument = 1,
  kBadSize = 2,
  kNoMemory = 3,
  kDamaged = 4,
};

// Per-channel arrays and FP32 pixels are padded to the widest vector.
constexpr int kMostLanes = 16;
constexpr size_t kCacheLine = 64;
// Between what different threads write. A core prefetches far ahead, and would take the other's.
constexpr size_t kApart = 16 << 10;

template <typename T>
INLINE T least(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
INLINE T most(T a, T b) {
  return a > b ? a : b;
}

template <typename T>
INLINE T clamp(T value, T low, T high) {
  return least(most(value, low), high);
}

template <typename T>
INLINE T round_up(T value, T step) {
  return (value + step - 1) / step * step;
}

// Memory that starts as zeros, on a cache line. So T must be valid when it is all zeros.
template <typename T>
class Array {
 public:
  Array() = default;
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  INLINE ~Array() { clear(); }

  // Drops what it has held.
  [[nodiscard]] bool allocate(size_t count) {
    clear();
    block_ = calloc(count * sizeof(T) + kCacheLine, 1);
    if (!block_) return false;
    size_t past_line = reinterpret_cast<uintptr_t>(block_) % kCacheLine;
    items_ = reinterpret_cast<T*>(static_cast<char*>(block_) + kCacheLine - past_line);
    size_ = count;
    return true;
  }

  // The same, unless it is large enough already.
  [[nodiscard]] bool reserve(size_t count) { return (block_ && count <= size_) || allocate(count); }

  void swap(Array& other) noexcept {
    auto exchange = [](auto& a, auto& b) {
      auto held = a;
      a = b;
      b = held;
    };
    exchange(block_, other.block_);
    exchange(items_, other.items_);
    exchange(size_, other.size_);
  }

  INLINE T& operator[](size_t place) const { return items_[place]; }
  INLINE T* begin() const { return items_; }
  INLINE T* end() const { return items_ + size_; }
  INLINE int size() const { return static_cast<int>(size_); }

 private:
  INLINE void clear() {
    for (T& item : *this) item.~T();
    free(block_);
    block_ = items_ = nullptr;
    size_ = 0;
  }

  void* block_ = nullptr;
  T* items_ = nullptr;
  size_t size_ = 0;
};
