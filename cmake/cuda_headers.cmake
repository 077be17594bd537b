# Sets BURNISH_CUDA_INCLUDES. Only headers are needed: the libraries are loaded at run time.
# NVIDIA's Python wheels come first, since they are what `make setup` installs.
set(cuda_hints
  ${Python_SITEARCH}/nvidia/cu13/include ${Python_SITEARCH}/nvidia/cudnn/include
  ${Python_SITEARCH}/include $ENV{CUDA_HOME}/include /usr/local/cuda/include)

set(BURNISH_CUDA_INCLUDES)
foreach(header cuda.h nvrtc.h cublasLt.h crt/host_config.h cudnn.h cudnn_frontend.h
    nvtx3/nvToolsExt.h)
  string(MAKE_C_IDENTIFIER "BURNISH_INCLUDE_${header}" folder)
  find_path(${folder} ${header} HINTS ${cuda_hints})
  if(NOT ${folder})
    message(FATAL_ERROR "The CUDA header ${header} was not found. Run `make setup` to install it.")
  endif()
  list(APPEND BURNISH_CUDA_INCLUDES ${${folder}})
endforeach()
list(REMOVE_DUPLICATES BURNISH_CUDA_INCLUDES)
