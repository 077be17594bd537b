// Scatter. The last pass has a thread for each element of the result, which fetches its own
// updates. So no element is written twice, and no result depends on the order of the threads.
#pragma once

#include "direct_sort.cuh"

using ScatterParams = DirectParams<4>;

// The place that an update goes to, or the number of places if it is dropped.
INLINE i64 place_of(const ScatterParams& p, i64 update) {
  const i64 places = p.box[0].shape[1];
  const i64 index = p.data<i64>(1)[p.box[1].at(0, 0, update)];
  return index < -places || index >= places ? places : index < 0 ? index + places : index;
}

// Stores `finish(original element, place, this element of update 0)`.
template <class T, class Finish>
INLINE void write_result(const ScatterParams& p, Finish finish) {
  const Box data = p.box[0];
  const i64 row = quotient(thread_number(), data.shape[2]);
  const i64 inner = thread_number() - row * data.shape[2];
  const i64 outer = quotient(row, data.shape[1]);
  const i64 place = row - outer * data.shape[1];
  if (outer >= data.shape[0]) return;
  p.data<T>(3)[thread_number()] = finish(p.data<T>(0)[data.at(outer, place, inner)], place,
                                         p.data<T>(2) + p.box[2].at(outer, 0, inner));
}

// The workspace holds the last update of each place. Pass 0 clears it, and pass 1 fills it.
template <class T>
INLINE void scatter_last(const ScatterParams& p) {
  i32* winners = p.scratch<i32>(0);
  const i64 places = p.box[0].shape[1];
  if (p.pass == 0) {
    if (thread_number() < places) winners[thread_number()] = -1;
  } else if (p.pass == 1) {
    const i64 place = thread_number() < p.box[1].shape[2] ? place_of(p, thread_number()) : places;
    if (place < places) atomicMax(winners + place, static_cast<i32>(thread_number()));
  } else {
    write_result<T>(p, [&](T original, i64 place, const T* updates) {
      const i64 winner = winners[place];
      return winner < 0 ? original : updates[winner * p.box[2].strides[1]];
    });
  }
}

// Passes 0 and 1 sort the updates by place. Pass 2 finds them at the offset in its first number.
template <class T, class Reduction>
INLINE void scatter_combined(const ScatterParams& p) {
  const i64 count = p.box[1].shape[2];
  if (p.pass < 2) {
    return sort_pass<u64>(
        p, 1, count, count, [&](i64, i64 update) { return static_cast<u64>(place_of(p, update)); },
        [&](i64 rank, Item<u64> item) { p.scratch<Item<u64>>(p.number[2])[rank] = item; });
  }
  const Item<u64>* sorted = p.scratch<Item<u64>>(p.number[0]);
  write_result<T>(p, [&](T total, i64 place, const T* updates) {
    const u64 key = static_cast<u64>(place);
    const i64 begin = count_before(sorted, count, Item<u64>{key, 0});
    if (begin == count || sorted[begin].key != key) return total;
    const i64 end = count_before(sorted, count, Item<u64>{key + 1, 0});
    for (i64 i = begin; i < end; ++i) {
      const i64 update = static_cast<i64>(sorted[i].position);
      total = Reduction::combine(total, updates[update * p.box[2].strides[1]]);
    }
    return total;
  });
}
