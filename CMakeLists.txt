cmake_minimum_required(VERSION 3.18...3.30)
project(pytest_devmem LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(DEVMEM_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS pytest_devmem/_native/*.cpp)
nanobind_add_module(_native NOMINSIZE LTO ${sources})
target_include_directories(_native PRIVATE pytest_devmem/_native)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-missing-field-initializers -fno-plt)
# Counters that were just stored one by one would be loaded in pairs, which stalls the processor.
target_compile_options(_native PRIVATE -fno-tree-slp-vectorize)
# Python.h has to come before the C library's headers. Python 3.15 redefines their macros otherwise.
target_compile_options(_native PRIVATE "SHELL:-include Python.h")

if(DEVMEM_SANITIZE)
  target_compile_options(_native PRIVATE -g -O1 -fsanitize=${DEVMEM_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(_native PRIVATE -fsanitize=${DEVMEM_SANITIZE})
endif()

install(TARGETS _native LIBRARY DESTINATION pytest_devmem)

# Python runs this line as it starts. Unless a measured process has started it, that is one look at
# the environment. Its name comes after that of the file below, which makes the package importable.
file(WRITE ${CMAKE_BINARY_DIR}/pytest_devmem_follow.pth
  "import os; parent = os.environ.pop('PYTEST_DEVMEM_PARENT', ''); "
  "parent and __import__('pytest_devmem.processes.child').processes.child.start(parent)\n")
install(FILES ${CMAKE_BINARY_DIR}/pytest_devmem_follow.pth DESTINATION .)

# pytest takes an editable install's import hook for part of the plugin, and warns that it was
# imported too early to be rewritten. Under `-W error` that would stop every run. From Python 3.15
# the hook is loaded after all `.pth` files, so this one imports it. It has had two names.
if(SKBUILD_STATE STREQUAL "editable")
  file(WRITE ${CMAKE_BINARY_DIR}/pytest_devmem_editable.pth
    "import sys; [setattr(__import__(name), '__doc__', 'PYTEST_DONT_REWRITE') "
    "for name in ('_editable_skbc_pytest_devmem', '_pytest_devmem_editable') "
    "if __import__('importlib.util').util.find_spec(name)]\n")
  install(FILES ${CMAKE_BINARY_DIR}/pytest_devmem_editable.pth DESTINATION .)
endif()
