// From an integer DType to the C++ type that holds it, for code that is written once for all of them.
#pragma once

#include "mil/error.h"
#include "mil/types.h"

namespace coreml_ep::mil {

// Calls `visit` with a value of that type. A bool is a uint8_t.
template <class Visit>
auto with_integer_type(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::int64:
      return visit(int64_t{});
    case DType::int32:
      return visit(int32_t{});
    case DType::int16:
      return visit(int16_t{});
    case DType::uint16:
      return visit(uint16_t{});
    case DType::int8:
      return visit(int8_t{});
    case DType::uint8:
    case DType::boolean:
      return visit(uint8_t{});
    default:
      fail(dtype, " is not an integer type of whole bytes");
  }
}

}  // namespace coreml_ep::mil
