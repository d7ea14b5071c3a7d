# Compiles the vector kernels once for each instruction set of the target processor. csrc/cpu/machine/isa.h
# chooses among them at run time.
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/cpu/kernels/*.cc)

function(add_kernels name isa sources)
  if(NOT sources)
    return()
  endif()
  add_library(kernels_${name} OBJECT ${sources})
  target_include_directories(kernels_${name} SYSTEM PRIVATE ${HWY_INCLUDE_DIR})
  target_compile_definitions(kernels_${name} PRIVATE COREML_EP_ISA=${isa} HWY_HEADER_ONLY HWY_COMPILE_ONLY_STATIC)
  target_compile_options(kernels_${name} PRIVATE -Wno-psabi ${ARGN})
  target_sources(onnxruntime_ep_coreml PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

# Kernels for one extension of an instruction set stand in a folder of their own.
file(GLOB dot_sources CONFIGURE_DEPENDS csrc/cpu/kernels/dot/*.cc)
file(GLOB bf16_sources CONFIGURE_DEPENDS csrc/cpu/kernels/bf16/*.cc)

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()

if(processor MATCHES ";")
  message(FATAL_ERROR "Each processor has its own kernels: build for one at a time, and join them with lipo.")
endif()

add_kernels(baseline baseline "${kernel_sources}")
if(processor MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2 -maes -mpclmul)
  set(avx512 ${avx2} -mavx512f -mavx512vl -mavx512dq -mavx512bw -mavx512cd)
  add_kernels(avx2 avx2 "${kernel_sources}" ${avx2} -mtune=skylake)
  add_kernels(avx512 avx512 "${kernel_sources}" ${avx512} -mtune=skylake-avx512)
  add_kernels(dot_avx2 avx2 "${dot_sources}" ${avx2} -mavxvnni -mtune=skylake)
  add_kernels(dot avx512 "${dot_sources}" ${avx512} -mavx512vnni)
  add_kernels(bf16 avx512 "${bf16_sources}" ${avx512} -mavx512bf16)
elseif(APPLE)
  # This keeps the features that the system's oldest chip has, which -march would replace.
  add_kernels(dot baseline "${dot_sources}" "SHELL:-Xclang -target-feature -Xclang +dotprod")
else()
  add_kernels(dot baseline "${dot_sources}" -march=armv8.2-a+dotprod)
endif()
