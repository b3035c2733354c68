// Branches on a value of a task. A build holds only the cases that it uses, and fails if it lacks one.
#pragma once
#include "ptx/types.cuh"

// Calls visit(Type{}) for the `index`-th of the types. The checker has shown that there is one.
template <class First, class... Rest, class Visit>
DEVICE void visit_type(int index, Visit visit, int first = 0) {
  if constexpr (sizeof...(Rest) == 0) {
    visit(First{});
  } else if (index == first) {
    visit(First{});
  } else {
    visit_type<Rest...>(index, visit, first + 1);
  }
}

template <bool IS_FIRST, class First, class Second>
struct Choice {
  using Type = First;
};

template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};

// The first type if the condition holds, or else the second.
template <bool IS_FIRST, class First, class Second>
using Either = typename Choice<IS_FIRST, First, Second>::Type;

// For an enum whose values have a bit each. Tests of bits cannot become a jump table, whose load would miss
// the constant cache between two hand-offs.
template <auto... VALUES>
constexpr u32 SET_OF = (0u | ... | u32(VALUES));

template <u32 VALUES, class Run>
struct Case {
  Run run;
};

template <auto... VALUES, class Run>
DEVICE Case<SET_OF<VALUES...>, Run> on(Run run) {
  return {run};
}

// Runs the case of `value`, which is one of the set USED.
template <u32 USED, class Enum, u32 VALUES, class Run, class... Rest>
DEVICE void dispatch(Enum value, Case<VALUES, Run> first, Rest... rest) {
  constexpr u32 OWN = USED & VALUES;
  static_assert(OWN == USED || sizeof...(Rest) > 0, "this build uses a value that has no case");
  if constexpr (OWN == USED) {
    first.run();
  } else if (OWN & u32(value)) {
    first.run();
  } else {
    dispatch<USED & ~VALUES>(value, rest...);
  }
}
