find_package(OpenMP REQUIRED COMPONENTS CXX)

if(MOEQ_BUILD_CLI)
    foreach(package CLI11 fmt nlohmann_json)
        find_package(${package} CONFIG QUIET)
        if(NOT ${package}_FOUND)
            message(FATAL_ERROR "The moeq command needs ${package}. On Debian or Ubuntu:\n"
                                "  sudo apt-get install libcli11-dev libfmt-dev nlohmann-json3-dev\n"
                                "Or leave the command out with -DMOEQ_BUILD_CLI=OFF "
                                "(for pip: -C cmake.define.MOEQ_BUILD_CLI=OFF).")
        endif()
    endforeach()
endif()
