find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(nlohmann_json CONFIG QUIET)
if(NOT nlohmann_json_FOUND)
    message(FATAL_ERROR "moeq needs nlohmann_json. On Debian or Ubuntu:\n  sudo apt-get install nlohmann-json3-dev")
endif()

if(MOEQ_NUMA)
    find_package(PkgConfig QUIET)
    if(PkgConfig_FOUND)
        pkg_check_modules(hwloc QUIET IMPORTED_TARGET hwloc>=2.5)
    endif()
    if(NOT hwloc_FOUND)
        message(FATAL_ERROR "moeq needs hwloc 2.5 or later for NUMA. On Debian or Ubuntu:\n"
                            "  sudo apt-get install libhwloc-dev pkg-config\n"
                            "Or leave NUMA out with -DMOEQ_NUMA=OFF (for pip: -C cmake.define.MOEQ_NUMA=OFF).")
    endif()
endif()

if(MOEQ_CUDA)
    # Older CMakes know neither sm_120f, so src/cuda passes the architectures itself, nor nvcc's flag for C++20.
    set(CMAKE_CUDA_ARCHITECTURES OFF)
    enable_language(CUDA)
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    find_package(CUDAToolkit 12.9 REQUIRED)
endif()

if(MOEQ_METAL)
    if(NOT APPLE)
        message(FATAL_ERROR "MOEQ_METAL needs a Mac. MOEQ_EMULATE_METAL tests the kernels anywhere.")
    endif()
    enable_language(OBJCXX)
endif()

if(MOEQ_BUILD_CLI)
    foreach(package CLI11 fmt)
        find_package(${package} CONFIG QUIET)
        if(NOT ${package}_FOUND)
            message(FATAL_ERROR "The moeq command needs ${package}. On Debian or Ubuntu:\n"
                                "  sudo apt-get install libcli11-dev libfmt-dev\n"
                                "Or leave the command out with -DMOEQ_BUILD_CLI=OFF "
                                "(for pip: -C cmake.define.MOEQ_BUILD_CLI=OFF).")
        endif()
    endforeach()
endif()
