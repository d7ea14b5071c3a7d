// One step of the walk, as its rule sees it: the operands, and the edits that make them fit.
#pragma once

#include "padding/walk.h"

namespace coreml_ep::padding {

using mil::DType;
using mil::Ints;
using mil::Op;
using mil::Shape;
using mil::Value;
using mil::Values;
using Results = std::vector<Padded>;

class Site {
 public:
  Site(Walk& walk, const Match& match) : walk_(walk), match_(match) {}

  const Match& match() const { return match_; }
  const Op& exact() const { return *match_.result.exact.producer(); }
  const Op& largest() const { return *match_.result.largest.producer(); }
  mil::Builder& builder() const { return walk_.builder; }
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... why) const {
    throw Refusal(mil::text(walk_.largest.node_name(match_.node), ": ", why...));
  }

  // An operand's layout as it comes. A constant can take any, and comes as a prefix.
  Layout layout_of(int operand) const;
  // The layout that several operands should share on one axis each: that of the largest computed one.
  // Absent operands, missing axes and broadcast ones are passed over.
  Positions shared(std::span<const std::pair<int, int64_t>> operand_axes) const;
  Positions shared(std::initializer_list<std::pair<int, int64_t>> operand_axes) const {
    return shared(std::span(operand_axes));
  }

  // These give an operand, or a null value for an absent one.
  Padded arranged(int operand, const Layout& layout);
  Padded as_is(int operand) { return arranged(operand, layout_of(operand)); }
  Padded with_prefix(int operand, const Ints& axes);
  // For `layout`, which is that of the shape that it broadcasts to.
  Padded broadcasting(int operand, const Layout& layout);
  Value fixed(int operand);  // refuses unless it has no padding and, as a constant, is the same at both sizes
  void require_whole(const Padded& x, int64_t axis) const;  // refuses if it is padded
  void require_small(const mil::Type& table) const;  // refuses if it is too large to send with every run

  // Whether to make an edit: if it is needed, or if another size of the class needs it.
  bool decide(Edit edit, int operand, int64_t axis, bool needed);
  std::optional<double> decide_fill(int64_t axis, std::optional<double> needed);

  Value hidden(Edit edit, int operand, int64_t axis, const mil::Type& type, const void* data);
  Value hidden_integer(int64_t axis, int64_t number, DType dtype);
  Value hidden_reals(int64_t axis, const Shape& shape, const std::vector<float>& numbers, DType dtype);
  // The slices of x at `indices`, the last of which is repeated to make up `size`.
  Value gathered(const Padded& x, int64_t axis, Indices indices, int64_t size);
  // True at the real positions of these axes, and ready to broadcast; null if none is padded.
  Value mask(const Padded& x, const Ints& axes);
  // x with its padding along these axes replaced. A product with a mask would keep NaN.
  Value filled(const Padded& x, const Ints& axes, Value fill);
  Value filled(const Padded& x, const Ints& axes, double fill);

  // The largest program's op on these operands.
  Values emit(const Values& operands) const { return mil::emit_like(largest(), operands); }

 private:
  EditKey key(Edit edit, int operand, int64_t axis) const;
  Value hidden(const EditKey& key, const mil::Type& type, const mil::ConstantRef& data);
  Value place_constant(int operand, const Layout& layout);

  Walk& walk_;
  const Match& match_;
};

}  // namespace coreml_ep::padding
