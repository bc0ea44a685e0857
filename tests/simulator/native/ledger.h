// Each process writes what its devices do into a mapped file of its own, which `ledger.py` reads from any process.
#pragma once

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <string>

namespace sim {

constexpr int MOST_DEVICES = 4;
constexpr int64_t LEDGER_ENTRIES = 1 << 18;

enum Kind : int32_t { KERNEL, HOST_WAIT, TRANSFER, ALLOCATION, RESEED, COMMUNICATOR };

struct Entry {
  Kind kind;
  int16_t device, stream;
  int64_t bytes, allocated, overlapped;
  char name[48], line[56];
};

struct Ledger {
  std::atomic<int64_t> length, allocations_until_failure, has_failed, in_flight, allocated[MOST_DEVICES];
  Entry ring[LEDGER_ENTRIES];
};

// This one lock guards all of the simulator's state. It is never destroyed, since threads may outlive `main`.
inline std::mutex& mutex = *new std::mutex;
using Lock = std::unique_lock<std::mutex>;

inline std::string& folder = *new std::string;
inline Ledger* own_ledger = nullptr;

inline Ledger& ledger() {
  if (!own_ledger) {
    int file = open((folder + "/" + std::to_string(getpid())).c_str(), O_RDWR | O_CREAT, 0600);
    TORCH_CHECK(file >= 0 && !ftruncate(file, sizeof(Ledger)), "The simulator cannot write to ", folder);
    own_ledger = static_cast<Ledger*>(mmap(nullptr, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
  }
  return *own_ledger;
}

// Append an entry. The lock must be held.
inline void note(Kind kind, int device, int stream, const std::string& name, int64_t bytes = 0, std::string line = "") {
  Ledger& book = ledger();
  Entry entry{kind, int16_t(device), int16_t(stream), bytes, book.allocated[device], 0, {}, {}};
  name.copy(entry.name, sizeof entry.name);
  line.copy(entry.line, sizeof entry.line, line.size() - std::min(line.size(), sizeof entry.line));
  book.ring[book.length % LEDGER_ENTRIES] = entry;
  ++book.length;
}

// Violations go to one file for all processes, so that none is lost with a worker or in an `except`.
inline void report_violation(const std::string& text) {
  std::string line = "process " + std::to_string(getpid()) + ": " + text + "\n";
  int file = open((folder + "/violations").c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  if (write(file, line.data(), line.size()) < 0) perror(line.c_str());
  close(file);
}

}  // namespace sim
