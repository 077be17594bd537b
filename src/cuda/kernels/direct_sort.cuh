// A stable merge sort of each row that keeps only the least few of each run, and TopK on it.
#pragma once

#include "direct.cuh"

constexpr int kSortTile = 1024;

// Positions differ, so no two items of a row are equal.
template <class Key>
struct alignas(2 * sizeof(Key)) Item {
  Key key, position;

  INLINE bool precedes(const Item& other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};

// Rows that are sorted in runs of `span` elements, of which the least `kept` are stored.
struct Runs {
  i64 rows, length, span, kept;

  INLINE i64 per_row() const { return parts_of(length, span); }
  INLINE i64 pitch() const { return fn_min(span, kept); }
  // It is not positive for a run past the end.
  INLINE i64 size(i64 run) const { return fn_min(pitch(), length - run * span); }
  INLINE i64 start(i64 row, i64 run) const { return (row * per_row() + run) * pitch(); }
};

template <class Key>
INLINE i64 count_before(const Item<Key>* sorted, i64 size, Item<Key> item) {
  i64 low = 0;
  for (i64 high = size; low < high;) {
    const i64 middle = (low + high) >> 1;
    if (sorted[middle].precedes(item)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A bitonic network in shared memory. The span is a power of two, and a tile holds whole runs.
template <class Key, class Load, class Store>
INLINE void sort_tile(Runs runs, Load load, Store store) {
  Item<Key>* tile = reinterpret_cast<Item<Key>*>(shared_memory());
  const int span = static_cast<int>(runs.span);
  const i64 per_row = runs.per_row();
  const i64 first_run = static_cast<i64>(blockIdx.x) * (kSortTile / span);
  for (int i = threadIdx.x; i < kSortTile; i += kDirectThreads) {
    const i64 run = first_run + i / span;
    const i64 row = quotient(run, per_row);
    const i64 position = (run - row * per_row) * span + i % span;
    Item<Key> item{~Key(0), ~Key(0)};
    if (row < runs.rows && position < runs.length) item = {load(row, position), Key(position)};
    tile[i] = item;
  }
  __syncthreads();
  for (int width = 2; width <= span; width *= 2) {
    for (int distance = width / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < kSortTile / 2; pair += kDirectThreads) {
        // Starting each merge with mirrored pairs lets every comparison face the same way.
        const int low = 2 * pair - (pair & (distance - 1));
        const int high = distance == width / 2 ? low ^ (width - 1) : low + distance;
        const Item<Key> a = tile[low];
        const Item<Key> b = tile[high];
        if (b.precedes(a)) tile[low] = b, tile[high] = a;
      }
      __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < kSortTile; i += kDirectThreads) {
    const i64 row = quotient(first_run + i / span, per_row);
    const i64 run = first_run + i / span - row * per_row;
    if (row < runs.rows && i % span < runs.size(run))
      store(runs.start(row, run) + i % span, tile[i]);
  }
}

// Each thread places one item of the runs of half the span, by searching the neighbouring run.
template <class Key, class Store>
INLINE void merge_pairs(Runs runs, const Item<Key>* source, Store store) {
  const Runs halves{runs.rows, runs.length, runs.span / 2, runs.kept};
  const i64 number = quotient(thread_number(), halves.pitch());
  const i64 index = thread_number() - number * halves.pitch();
  const i64 row = quotient(number, halves.per_row());
  const i64 half = number - row * halves.per_row();
  if (row >= runs.rows || index >= halves.size(half)) return;
  const Item<Key> item = source[thread_number()];
  const i64 rank =
      index + count_before(source + halves.start(row, half ^ 1), halves.size(half ^ 1), item);
  if (rank < runs.kept) store(runs.start(row, half >> 1) + rank, item);
}

// The numbers of a sorting pass are the span that it makes, and where in the workspace it reads and
// writes. Pass 0 reads the operand.
template <class Key, class Params, class Load, class Store>
INLINE void sort_pass(const Params& p, i64 rows, i64 length, i64 kept, Load load, Store store) {
  const Runs runs{rows, length, p.number[0], kept};
  if (p.pass == 0) {
    sort_tile<Key>(runs, load, store);
  } else {
    merge_pairs<Key>(runs, p.template scratch<Item<Key>>(p.number[1]), store);
  }
}

// Unsigned numbers that sort as the values do, with NaN last and both zeros alike.
template <class Key, class T>
INLINE Key sort_key(T value) {
  constexpr Key kSign = Key(1) << (8 * sizeof(Key) - 1);
  if constexpr (is_real<T>) {
    if (value != value) return ~Key(0);
    if (value == T(0)) return kSign;
    const Key bits = reinterpret<Key>(value);
    return (bits & kSign) != 0 ? ~bits : bits | kSign;
  } else {
    return is_same<T, u64> ? Key(value) : Key(value) ^ kSign;
  }
}

template <class T, class Key, bool kLargest>
INLINE void top_k(const DirectParams<2>& p) {
  const Box x = p.box[0];
  const auto load = [&](i64 row, i64 position) {
    const Key key = sort_key<Key>(p.data<T>(0)[x.at(0, row, position)]);
    return kLargest ? Key(~key) : key;
  };
  const auto store = [&](i64 place, Item<Key> item) {
    if (p.number[0] >= x.shape[2]) {
      p.data<i64>(1)[place] = static_cast<i64>(item.position);
    } else {
      p.scratch<Item<Key>>(p.number[2])[place] = item;
    }
  };
  sort_pass<Key>(p, x.shape[1], x.shape[2], p.box[1].shape[2], load, store);
}
