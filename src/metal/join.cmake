# cmake -DPARTS=a|b|c -DOUTPUT=stem -P join.cmake
# Writes stem.metal, the text that Metal compiles at run time, and stem.cpp, which holds it as a string.
string(REPLACE | ";" parts "${PARTS}")
foreach(part IN LISTS parts)
    file(READ ${part} text)
    get_filename_component(name ${part} NAME)
    string(APPEND source "#line 1 \"${name}\"\n${text}")
endforeach()
file(WRITE ${OUTPUT}.metal "${source}")
file(WRITE ${OUTPUT}.cpp "#include \"metal/gpu.hpp\"\n\nconst char* const moeq::metal::kSource = R\"metal(${source})metal\";\n")
