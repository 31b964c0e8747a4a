// The threads that share the work of one call.
#pragma once

#include <pthread.h>

#include "base.h"

// It is valid when it is all zeros, and then has only the caller's thread.
class Team {
 public:
  ~Team();

  // With the caller's. It starts fewer if the system has no more.
  bool start(int threads);
  int size() const { return helpers_ + 1; }

  // Calls work(member) on every thread, and returns when all are done.
  template <typename Work>
  void run(Work work) {
    run([](void* each, int member) { (*static_cast<Work*>(each))(member); }, &work);
  }

  // Inside `run`: returns when all members have come here.
  void wait_for_all();

  // The first of a member's share of `count` things.
  int share(int member, int count) const { return share(member, size(), count); }
  static int share(int member, int members, int count) {
    return static_cast<int>((int64_t{count} * member + members - 1) / members);
  }

 private:
  struct Helper {
    Team* team;
    int member;
    pthread_t thread;
  };

  void run(void (*work)(void*, int), void* argument);
  static void* serve(void* helper);

  Array<Helper> threads_;
  int helpers_;
  pthread_mutex_t mutex_;
  pthread_cond_t has_work_;
  // A null `work_` ends the helpers.
  void (*work_)(void*, int);
  void* argument_;
  unsigned calls_;
  alignas(kCacheLine) int arrived_;
  alignas(kCacheLine) unsigned rounds_;
};
