#include "team.h"

#include <sched.h>

bool Team::start(int threads) {
  if (threads == 1) return true;
  if (!threads_.allocate(threads - 1)) return false;
  pthread_mutex_init(&mutex_, nullptr);
  pthread_cond_init(&has_work_, nullptr);
  for (Helper& helper : threads_) {
    helper = {this, helpers_ + 1, {}};
    if (pthread_create(&helper.thread, nullptr, serve, &helper)) break;
    ++helpers_;
  }
  return true;
}

Team::~Team() {
  run(nullptr, nullptr);
  for (int n = 0; n < helpers_; ++n) pthread_join(threads_[n].thread, nullptr);
}

void Team::run(void (*work)(void*, int), void* argument) {
  if (helpers_) {
    pthread_mutex_lock(&mutex_);
    work_ = work;
    argument_ = argument;
    ++calls_;
    pthread_cond_broadcast(&has_work_);
    pthread_mutex_unlock(&mutex_);
  }
  if (!work) return;
  work(argument, 0);
  wait_for_all();
}

// Helpers sleep between calls, so that an idle model takes no CPU time.
void* Team::serve(void* helper) {
  Team* team = static_cast<Helper*>(helper)->team;
  int member = static_cast<Helper*>(helper)->member;
  for (unsigned served = 0;; ++served) {
    pthread_mutex_lock(&team->mutex_);
    while (team->calls_ == served) pthread_cond_wait(&team->has_work_, &team->mutex_);
    pthread_mutex_unlock(&team->mutex_);
    if (!team->work_) return nullptr;
    team->work_(team->argument_, member);
    team->wait_for_all();
  }
}

// A layer takes microseconds, so this spins. It yields in case a member has no core of its own.
void Team::wait_for_all() {
  if (!helpers_) return;
  constexpr int kSpins = 4000;
  unsigned round = __atomic_load_n(&rounds_, __ATOMIC_RELAXED);
  if (__atomic_fetch_add(&arrived_, 1, __ATOMIC_ACQ_REL) == helpers_) {
    __atomic_store_n(&arrived_, 0, __ATOMIC_RELAXED);
    __atomic_store_n(&rounds_, round + 1, __ATOMIC_RELEASE);
    return;
  }
  for (int spins = 0; __atomic_load_n(&rounds_, __ATOMIC_ACQUIRE) == round;) {
    if (spins < kSpins) {
      ++spins;
    } else {
      sched_yield();
    }
  }
}
