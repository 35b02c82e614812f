// Collectives among the processes of one host, through one shared segment.
//
// Each rank owns a control block and two data slots. All collectives are made of rounds: fill your
// slot, publish the round's number, wait for everyone else's, read their slots. Rounds alternate
// between the slots, so a slot is refilled only after a later round has shown that all have read it.
// Publishing is a sequentially consistent store and waiting an acquiring load, which orders the
// data on any processor.
#include "tensors.h"

#include <linux/futex.h>
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "floats.h"

namespace {

constexpr int kMaxRanks = 64;
constexpr size_t kControlBytes = 4096;
constexpr int kSpins = 200;                // a few microseconds, for a peer that is about to arrive
constexpr int64_t kYieldNs = 3'000'000;    // waking from sleep costs 50 us and more
constexpr long kSleepNs = 20'000'000;      // between looks at signals, faults and the deadline
constexpr int64_t kLongNs = 500'000;       // shorter waits are not worth telling Python of
constexpr size_t kSharesBytes = 32 << 10;  // below this, a second round costs more than it saves

inline size_t min(size_t a, size_t b) { return a < b ? a : b; }

enum Kind { kAllReduce, kAllGather, kReduceScatter, kAllToAll };
enum Op { kSum, kAvg, kMin, kMax, kProduct };

struct Header {
  uint64_t signature;
  uint64_t bytes;  // for an all-to-all: the longest message that this rank sends
};

struct Control {
  uint32_t round;
  uint32_t sleepers;
  uint32_t promised;  // a round that this rank will publish without waiting for anything else
  Header header[2];
  alignas(64) uint64_t sent[2][kMaxRanks];
};
static_assert(sizeof(Control) <= kControlBytes, "a control block must fit its page");

// ---- Reductions: always in rank order, so that every rank gets the same bits.

template <Op op, class W> inline W combine(W a, W b) {
  if (op == kMin) return (a < b || a != a) ? a : b;
  if (op == kMax) return (a > b || a != a) ? a : b;
  return op == kProduct ? a * b : a + b;
}

// Writes the reduction of `from` to both `into` and `also`. Each may be the other, or one of `from`.
template <class Type, Op op>
void reduce(char* into, char* also, char* const* from, int ranks, size_t bytes) {
  using S = typename Type::Stored;
  using W = typename Type::Wide;
  constexpr size_t kBlock = 1024;
  const size_t count = bytes / sizeof(S);
  S *out = reinterpret_cast<S*>(into), *copy = reinterpret_cast<S*>(also);
  const S* first = reinterpret_cast<const S*>(from[0]);
  const S* last = reinterpret_cast<const S*>(from[ranks - 1]);
  if (ranks == 1) {
    memmove(into, first, bytes), memmove(also, first, bytes);
    return;
  }
  if (ranks == 2) {
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
      W total = combine<op>(Type::load(first[i]), Type::load(last[i]));
      out[i] = copy[i] = Type::store(op == kAvg ? total / 2 : total);
    }
    return;
  }
  W partial[kBlock];
  for (size_t at = 0; at < count; at += kBlock) {
    const size_t n = min(count - at, kBlock);
    for (size_t i = 0; i < n; i++) partial[i] = Type::load(first[at + i]);
    for (int rank = 1; rank < ranks - 1; rank++) {
      const S* next = reinterpret_cast<const S*>(from[rank]) + at;
      for (size_t i = 0; i < n; i++) partial[i] = combine<op>(partial[i], Type::load(next[i]));
    }
#pragma omp simd
    for (size_t i = 0; i < n; i++) {
      W total = combine<op>(partial[i], Type::load(last[at + i]));
      out[at + i] = copy[at + i] = Type::store(op == kAvg ? total / W(ranks) : total);
    }
  }
}

using Reducer = void (*)(char*, char*, char* const*, int, size_t);
#define EVERY_OP(T) \
  {reduce<T, kSum>, reduce<T, kAvg>, reduce<T, kMin>, reduce<T, kMax>, reduce<T, kProduct>}
// In the order of `_DTYPES` and `_OPS` in shared_memory.py.
const Reducer kReducers[][5] = {
    EVERY_OP(Plain<float>), EVERY_OP(Plain<double>),  EVERY_OP(BFloat16),
    EVERY_OP(Float16),      EVERY_OP(Plain<int32_t>), EVERY_OP(Plain<int64_t>),
    EVERY_OP(Plain<int8_t>), EVERY_OP(Plain<uint8_t>)};

// ---- A list of tensors, read or written as one run of bytes.

// The `part`th of `parts` equal cuts of each span, front to back.
class Stream {
 public:
  Stream() = default;
  Stream(const Span* spans, int part, int parts) : span_(spans), part_(part), parts_(parts) {}

  // The next bytes that lie side by side. There must be some left.
  Span peek() {
    while (offset_ == span_->bytes / parts_) span_++, offset_ = 0;
    const size_t cut = span_->bytes / parts_;
    return {span_->data + part_ * cut + offset_, cut - offset_};
  }
  // Calls visit(address, bytes done so far, length) over the next `bytes`.
  template <class Visit> void advance(size_t bytes, Visit visit) {
    for (size_t done = 0; done < bytes;) {
      const Span next = peek();
      const size_t length = min(next.bytes, bytes - done);
      visit(next.data, done, length);
      done += length, offset_ += length;
    }
  }
  void skip(size_t bytes) { advance(bytes, [](char*, size_t, size_t) {}); }
  void read(char* to, size_t bytes) {
    advance(bytes, [&](char* at, size_t done, size_t n) { memcpy(to + done, at, n); });
  }
  void write(const char* from, size_t bytes) {
    advance(bytes, [&](char* at, size_t done, size_t n) { memcpy(at, from + done, n); });
  }

 private:
  const Span* span_ = nullptr;
  size_t offset_ = 0;
  int part_ = 0, parts_ = 1;
};

// What each rank has or gets of a list of tensors.
struct Shares {
  Stream streams[kMaxRanks];
  size_t bytes[kMaxRanks], longest = 0;

  // Without `lengths`, an equal cut of each tensor. With them, one stretch of the whole run.
  Shares(const Spans& spans, const size_t* lengths, int ranks) {
    Stream run(spans.items, 0, 1);
    for (int r = 0; r < ranks; r++) {
      streams[r] = lengths ? run : Stream(spans.items, r, ranks);
      bytes[r] = lengths ? lengths[r] : spans.bytes / ranks;
      if (lengths) run.skip(bytes[r]);
      if (bytes[r] > longest) longest = bytes[r];
    }
  }
};

// Empties `lane` into `out` and refills it from `in`, in one pass.
void turn_over(char* __restrict lane, Stream& out, Stream& in, size_t bytes) {
  out.advance(bytes, [&](char* to, size_t done, size_t n) {
    in.advance(n, [&](char* from, size_t more, size_t length) {
      char *const at = lane + done + more, *const target = to + more;
#pragma omp simd
      for (size_t i = 0; i < length; i++) {
        const char result = at[i];
        at[i] = from[i], target[i] = result;
      }
    });
  });
}

// ---- The collectives.

struct Channel {
  char* base;
  size_t slot_bytes;
  int rank, size;
  uint32_t round;
  bool busy;  // stays set after a collective that did not finish
};

enum Result { kDone, kRaised, kMismatch };

int64_t now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}

// Runs without the GIL, which it takes only to call `idle`.
class Collective {
 public:
  Collective(Channel& channel, uint64_t signature, Reducer reducer, PyObject* idle)
      : c_(channel), signature_(signature), reducer_(reducer), idle_(idle),
        thread_(PyEval_SaveThread()) {}
  ~Collective() { PyEval_RestoreThread(thread_); }

  Result all_reduce(const Span* inputs, const Span* outputs, size_t bytes) {
    if (bytes >= kSharesBytes) return all_reduce_in_shares(inputs, outputs, bytes);
    Stream in(inputs, 0, 1), out(outputs, 0, 1);
    in.read(next_slot(), bytes);
    if (Result result = meet(bytes)) return result;
    return reduce_into(out, bytes), kDone;
  }

  // `bytes` is what all ranks have together.
  Result all_gather(const Span* inputs, Shares out, size_t bytes) {
    Stream in(inputs, 0, 1);
    return chunks(out.longest, c_.slot_bytes, [&](size_t at) {
      auto length = [&](int r) { return part(out.bytes[r], at, c_.slot_bytes); };
      const int me = c_.rank;
      // A broadcast's root may have read-only memory.
      const bool in_place = length(me) && in.peek().data == out.streams[me].peek().data &&
                            min(in.peek().bytes, out.streams[me].peek().bytes) >= length(me);
      in.read(next_slot(), length(me));
      if (Result result = meet(bytes)) return result;
      for (int r = 0; r < c_.size; r++)
        r == me && in_place ? out.streams[r].skip(length(r)) : out.streams[r].write(slot(r), length(r));
      return kDone;
    });
  }

  Result reduce_scatter(Shares in, const Span* outputs, size_t bytes) {
    const size_t lane = lane_bytes();
    const int me = c_.rank;
    Stream out(outputs, 0, 1);
    return chunks(in.longest, lane, [&](size_t at) {
      for (int r = 0; r < c_.size; r++)
        if (r != me) in.streams[r].read(next_slot() + r * lane, part(in.bytes[r], at, lane));
      if (Result result = meet(bytes)) return result;
      out.advance(part(in.bytes[me], at, lane), [&](char* to, size_t done, size_t n) {
        in.streams[me].advance(n, [&](char* own, size_t more, size_t length) {
          char* from[kMaxRanks];
          for (int r = 0; r < c_.size; r++) from[r] = slot(r) + me * lane + done + more;
          from[me] = own;
          reducer_(to + more, to + more, from, c_.size, length);
        });
      });
      return kDone;
    });
  }

  // Promises the next round. True if all others have promised or published it within `kYieldNs`.
  bool arrive() {
    const uint32_t round = c_.round + 1;
    __atomic_store_n(&control(c_.rank).promised, round, __ATOMIC_RELAXED);
    const int64_t since = now_ns();
    for (int r = 0; r < c_.size; r++)
      while (__atomic_load_n(&control(r).promised, __ATOMIC_RELAXED) != round &&
             __atomic_load_n(&control(r).round, __ATOMIC_RELAXED) != round) {
        if (now_ns() > since + kYieldNs) return false;
        sched_yield();
      }
    return true;
  }

  // `sent` and `received` hold one span for each rank.
  Result all_to_all(const Span* sent, const Span* received) {
    const size_t lane = lane_bytes();
    const int me = c_.rank;
    if (sent[me].bytes != received[me].bytes) return kMismatch;
    memcpy(received[me].data, sent[me].data, sent[me].bytes);
    size_t longest = 0;
    for (int r = 0; r < c_.size; r++) {
      control(me).sent[(c_.round + 1) & 1][r] = sent[r].bytes;
      if (r != me && sent[r].bytes > longest) longest = sent[r].bytes;
    }
    for (size_t at = 0; at == 0 || at < longest; at += lane) {
      for (int r = 0; r < c_.size; r++)
        if (r != me) memcpy(next_slot() + r * lane, sent[r].data + at, part(sent[r].bytes, at, lane));
      if (Result result = meet(longest, /*same_bytes=*/false)) return result;
      for (int r = 0; r < c_.size; r++) {
        if (r == me) continue;
        if (at == 0) {
          if (control(r).sent[c_.round & 1][me] != received[r].bytes) return kMismatch;
          const size_t theirs = control(r).header[c_.round & 1].bytes;
          if (theirs > longest) longest = theirs;
        }
        memcpy(received[r].data + at, slot(r) + me * lane, part(received[r].bytes, at, lane));
      }
    }
    return kDone;
  }

 private:
  // Each rank reduces one share of the values. The others lay theirs in its lane of their slots, and
  // find the result in the same place. Moving a cache line between cores is what costs, and this
  // way each move carries data: a line that was only read would have to come back empty.
  Result all_reduce_in_shares(const Span* inputs, const Span* outputs, size_t bytes) {
    const size_t lane = lane_bytes(), share = ((bytes + c_.size - 1) / c_.size + 63) & ~size_t(63);
    const int me = c_.rank, neighbour = (me + 1) % c_.size;
    const uint32_t parity = c_.round + 1;  // Two rounds a chunk, so it stays in the same slots.
    char* const mine = slot_at(me, parity);
    auto length = [&](int r, size_t at) { return part(part(bytes, r * share, share), at, lane); };
    Stream in[kMaxRanks], out[kMaxRanks];
    for (int r = 0; r < c_.size; r++) {
      in[r] = Stream(inputs, 0, 1), out[r] = Stream(outputs, 0, 1);
      in[r].skip(min(r * share, bytes)), out[r].skip(min(r * share, bytes));
      if (r != me) in[r].read(mine + r * lane, length(r, 0));
    }
    for (size_t at = 0; at < share; at += lane) {
      if (Result result = meet(bytes)) return result;
      out[me].advance(length(me, at), [&](char* to, size_t done, size_t n) {
        char* from[kMaxRanks];
        for (int r = 0; r < c_.size; r++) from[r] = slot_at(r, parity) + me * lane + done;
        from[me] = in[me].peek().data;  // Inputs and outputs are cut alike.
        in[me].skip(n);
        reducer_(to, from[neighbour], from, c_.size, n);
        for (int r = 0; r < c_.size; r++)
          if (r != me && r != neighbour) memcpy(from[r], to, n);
      });
      if (Result result = meet(bytes)) return result;
      for (int r = 0; r < c_.size; r++) {
        if (r == me) continue;
        const size_t next = length(r, at + lane);
        turn_over(mine + r * lane, out[r], in[r], next);
        out[r].write(mine + r * lane + next, length(r, at) - next);
      }
    }
    return kDone;
  }

  // How much of `total` lies in [start, start + length).
  static size_t part(size_t total, size_t start, size_t length) {
    return start >= total ? 0 : min(total - start, length);
  }

  // An empty message still takes a round, so that its header is compared.
  template <class Step> Result chunks(size_t bytes, size_t chunk, Step step) {
    for (size_t at = 0; at == 0 || at < bytes; at += chunk)
      if (Result result = step(at)) return result;
    return kDone;
  }

  Control& control(int rank) { return *reinterpret_cast<Control*>(c_.base + rank * kControlBytes); }
  char* slot_at(int rank, uint32_t round) {
    return c_.base + c_.size * kControlBytes + (2 * rank + (round & 1)) * c_.slot_bytes;
  }
  char* slot(int rank) { return slot_at(rank, c_.round); }
  char* next_slot() { return slot_at(c_.rank, c_.round + 1); }
  size_t lane_bytes() { return c_.slot_bytes / c_.size & ~size_t(63); }

  void reduce_into(Stream& out, size_t bytes) {
    out.advance(bytes, [&](char* at, size_t done, size_t n) {
      char* from[kMaxRanks];
      for (int r = 0; r < c_.size; r++) from[r] = slot(r) + done;
      reducer_(at, at, from, c_.size, n);
    });
  }

  Result meet(uint64_t bytes, bool same_bytes = true) {
    const uint32_t round = ++c_.round;
    Control& mine = control(c_.rank);
    mine.header[round & 1] = {signature_, bytes};
    __atomic_store_n(&mine.round, round, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&mine.sleepers, __ATOMIC_SEQ_CST))
      syscall(SYS_futex, &mine.round, FUTEX_WAKE, kMaxRanks, nullptr, nullptr, 0);
    for (int r = 0; r < c_.size; r++) {
      if (r == c_.rank) continue;
      if (!await(control(r), round)) return kRaised;
      const Header& theirs = control(r).header[round & 1];
      if (theirs.signature != signature_ || (same_bytes && theirs.bytes != bytes)) return kMismatch;
    }
    return kDone;
  }

  bool await(Control& peer, uint32_t round) {
    auto arrived = [&] { return __atomic_load_n(&peer.round, __ATOMIC_ACQUIRE) != round - 1; };
    for (int spin = 0; spin < kSpins; spin++) {
      if (arrived()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    const int64_t since = now_ns();
    auto ended = [&] { return waited_ns += now_ns() - since, true; };
    for (; now_ns() < since + kYieldNs; sched_yield())
      if (arrived()) return ended();
    while (true) {
      const timespec nap{0, kSleepNs};
      __atomic_add_fetch(&peer.sleepers, 1, __ATOMIC_SEQ_CST);
      syscall(SYS_futex, &peer.round, FUTEX_WAIT, round - 1, &nap, nullptr, 0);
      __atomic_sub_fetch(&peer.sleepers, 1, __ATOMIC_SEQ_CST);
      if (arrived()) return ended();
      PyEval_RestoreThread(thread_);
      PyObject* answer = PyErr_CheckSignals() ? nullptr : PyObject_CallNoArgs(idle_);
      Py_XDECREF(answer);
      thread_ = PyEval_SaveThread();
      if (!answer) return false;
    }
  }

 public:
  int64_t waited_ns = 0;

 private:
  Channel& c_;
  const uint64_t signature_;
  const Reducer reducer_;
  PyObject* const idle_;
  PyThreadState* thread_;
};

// ---- The Python interface.

// Reads a length for each rank. Together they must cover the spans.
void take_lengths(size_t* lengths, PyObject* list, const Spans& spans, int ranks) {
  size_t total = 0;
  for (int r = 0; r < ranks && !PyErr_Occurred(); r++)
    total += lengths[r] = take_size(PySequence_GetItem(list, r));
  if (!PyErr_Occurred() && total != spans.bytes)
    PyErr_SetString(PyExc_ValueError, "the splits do not add up to the tensor's length");
}

// Cuts the one tensor into a span for each rank.
void cut(Spans& spans, PyObject* list, int ranks) {
  size_t lengths[kMaxRanks];
  take_lengths(lengths, list, spans, ranks);
  char* at = spans.items[0].data;
  for (int r = 0; r < ranks && !PyErr_Occurred(); at += lengths[r++])
    spans.items[r] = {at, lengths[r]};
}
static_assert(kMaxRanks <= Spans::kFew, "`cut` writes a span for each rank");

// run(state, kind, reducer, signature, idle, inputs, outputs[, lengths...])
// An all-to-all has the lengths to send and to receive. An all-gather or a reduce-scatter
// may have the lengths of its shares.
// Returns the nanoseconds of a long wait, as is any that called `idle`, or else 0.
// Returns -1 if another rank's header differs.
PyObject* run(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Channel& channel = *reinterpret_cast<Channel*>(PyByteArray_AS_STRING(args[0]));
  const long kind = PyLong_AsLong(args[1]), reducer = PyLong_AsLong(args[2]);
  const uint64_t signature = PyLong_AsUnsignedLongLongMask(args[3]) * 256 + kind * 64 + reducer;
  Spans in(args[5]), out(args[6]);
  out.expect_writes();
  if (kind == kAllToAll) cut(in, args[7], channel.size), cut(out, args[8], channel.size);
  size_t given[kMaxRanks], *const lengths = count == 8 ? given : nullptr;
  if (lengths) take_lengths(lengths, args[7], kind == kAllGather ? out : in, channel.size);
  if (PyErr_Occurred()) return nullptr;
  if (channel.busy)
    return PyErr_Format(PyExc_RuntimeError, "an earlier collective on this group was interrupted, "
                                            "or is still running in another thread");
  channel.busy = true;
  const int ranks = channel.size;
  Result result;
  int64_t waited;
  {
    Collective call(channel, signature, kReducers[reducer / 5][reducer % 5], args[4]);
    result = kind == kAllReduce       ? call.all_reduce(in.items, out.items, in.bytes)
             : kind == kAllGather     ? call.all_gather(in.items, {out, lengths, ranks}, out.bytes)
             : kind == kReduceScatter ? call.reduce_scatter({in, lengths, ranks}, out.items, in.bytes)
                                      : call.all_to_all(in.items, out.items);
    waited = call.waited_ns < kLongNs ? 0 : call.waited_ns;
  }
  channel.busy = result != kDone;
  return result == kRaised ? nullptr : PyLong_FromLong(result == kMismatch ? -1 : waited);
}

// arrive(state): see `Collective::arrive`.
PyObject* arrive(PyObject*, PyObject* state) {
  Channel& channel = *reinterpret_cast<Channel*>(PyByteArray_AS_STRING(state));
  const bool all = Collective(channel, 0, nullptr, nullptr).arrive();
  return PyBool_FromLong(all);
}

// open(segment, slot_bytes, rank, size) gives the state. The caller keeps the segment mapped.
PyObject* open_channel(PyObject*, PyObject* args) {
  Py_buffer segment;
  Py_ssize_t slot_bytes;
  int rank, size;
  if (!PyArg_ParseTuple(args, "w*nii", &segment, &slot_bytes, &rank, &size)) return nullptr;
  const Channel channel{static_cast<char*>(segment.buf), size_t(slot_bytes), rank, size, 0, false};
  const bool fits = size <= kMaxRanks && size_t(slot_bytes) >= kSharesBytes &&
                    size * (kControlBytes + 2 * slot_bytes) <= size_t(segment.len);
  PyBuffer_Release(&segment);
  if (!fits) return PyErr_Format(PyExc_ValueError, "the segment does not fit %d ranks", size);
  return PyByteArray_FromStringAndSize(reinterpret_cast<const char*>(&channel), sizeof channel);
}

PyMethodDef methods[] = {{"run", reinterpret_cast<PyCFunction>(run), METH_FASTCALL, nullptr},
                         {"arrive", arrive, METH_O, nullptr},
                         {"open", open_channel, METH_VARARGS, nullptr},
                         {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "disthooks_shm", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_disthooks_shm() { return PyModule_Create(&module); }
