cmake_minimum_required(VERSION 3.16)
project(two_models CXX)

find_package(phonemes REQUIRED)
find_package(power REQUIRED)

add_executable(two_models main.cpp)
target_compile_features(two_models PRIVATE cxx_std_17)
target_link_libraries(two_models PRIVATE phonemes::phonemes power::power)
