# The provider for hosts without Python: its exported symbols, a static archive, and their installation.
include(GNUInstallDirs)
set(plugin onnxruntime_ep_coreml)
set_property(SOURCE csrc/plugin/linked.cc PROPERTY INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/include)

# The Python module uses the library's C++ symbols. Any other host sees only the C ones.
if(NOT COREML_EP_PYTHON AND APPLE)
  target_link_options(${plugin} PRIVATE LINKER:-dead_strip
                      LINKER:-exported_symbols_list,${CMAKE_CURRENT_LIST_DIR}/exports_apple.txt)
elseif(NOT COREML_EP_PYTHON)
  target_link_options(${plugin} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports_elf.map)
endif()

# Operators register themselves, and a linker drops the members of an archive that nothing names. So the
# archive has one member, linked beforehand from all the objects.
set(plugin_inputs $<TARGET_GENEX_EVAL:${plugin},$<TARGET_PROPERTY:${plugin},SOURCES>>)
add_executable(prelinked EXCLUDE_FROM_ALL $<TARGET_OBJECTS:${plugin}> "$<FILTER:${plugin_inputs},INCLUDE,\\.o$>")
add_dependencies(prelinked ${plugin})
set_target_properties(prelinked PROPERTIES SUFFIX .o LINKER_LANGUAGE CXX MACOSX_BUNDLE OFF
                      POSITION_INDEPENDENT_CODE OFF LINKER_TYPE DEFAULT)
target_link_options(prelinked PRIVATE -r -nostdlib)

add_library(${plugin}_static STATIC ${CMAKE_CURRENT_BINARY_DIR}/prelinked.o)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/prelinked.o PROPERTIES GENERATED ON EXTERNAL_OBJECT ON)
add_dependencies(${plugin}_static prelinked)
set_target_properties(${plugin}_static PROPERTIES OUTPUT_NAME ${plugin} LINKER_LANGUAGE CXX
                      EXCLUDE_FROM_ALL ${COREML_EP_PYTHON})
target_include_directories(${plugin}_static INTERFACE ${PROJECT_SOURCE_DIR}/include)

set(plugin_libraries $<TARGET_PROPERTY:${plugin},LINK_LIBRARIES>)
if(APPLE)
  # ONNX Runtime for iOS has an XNNPACK of its own, so ours goes inside and loses its names.
  target_link_libraries(prelinked PRIVATE ${plugin_libraries})
  target_link_options(prelinked PRIVATE LINKER:-exported_symbol,_OrtCoreMLPlugin_*)
else()
  target_link_libraries(${plugin}_static INTERFACE ${plugin_libraries})
endif()

install(TARGETS ${plugin} EXPORT ${plugin} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS ${plugin}_static OPTIONAL)
install(FILES include/onnxruntime_ep_coreml.h TYPE INCLUDE)
install(FILES LICENSE NOTICE TYPE DOC)
install(EXPORT ${plugin} FILE ${plugin}-config.cmake NAMESPACE ${plugin}::
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/${plugin})

# It serves the tests' sessions on a processor that has no Python: see tests/native/remote_runs.py.
if(EXISTS ${PROJECT_SOURCE_DIR}/tests/native)
  set(ORT_LIBRARY "" CACHE FILEPATH "ONNX Runtime's library for the target, which only session_server links")
  add_executable(session_server EXCLUDE_FROM_ALL tests/native/session_server.cc)
  set_target_properties(session_server PROPERTIES MACOSX_BUNDLE OFF)
  target_compile_options(session_server PRIVATE -O0)
  target_include_directories(session_server SYSTEM PRIVATE ${ORT_INCLUDE_DIR})
  target_link_libraries(session_server PRIVATE ${plugin}_static ${ORT_LIBRARY})
  if(IOS)
    target_link_libraries(session_server PRIVATE "$<LINK_LIBRARY:FRAMEWORK,CoreML,Foundation>")
  endif()
endif()
