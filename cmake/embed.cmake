# cmake -DROOT=... -DFILES=a;b -DOUT=... -P embed.cmake: writes the files as C strings, for NVRTC.
set(code "#include \"ops/cuda/nvrtc/compiler.h\"\n\nconst lk_kernel_file lk_kernel_files[] = {\n")
foreach(name ${FILES})
  file(READ ${ROOT}/${name} digits HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped ${digits})
  string(APPEND code "  {\"${name}\", \"${escaped}\"},\n")
endforeach()
file(WRITE ${OUT} "${code}  {0}};\n")
