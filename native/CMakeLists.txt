cmake_minimum_required(VERSION 3.20)
project(gds_store LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Parsing the headers once makes the build three times as quick.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(SANITIZE "" CACHE STRING "For -fsanitize, such as thread or address,undefined")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(Threads REQUIRED)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN gds_store ${sources})
target_include_directories(_core SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(_core PRIVATE -Wall -Wextra)
if(SANITIZE)
  target_compile_options(_core PRIVATE -fsanitize=${SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  target_link_options(_core PRIVATE -fsanitize=${SANITIZE})
endif()
install(TARGETS _core LIBRARY DESTINATION gds_store)
