# Sets BURNISH_HAS_CUDA and BURNISH_CUDA_INCLUDES. Only headers are needed: the libraries are loaded
# at run time. NVIDIA's Python wheels come first, since they are what `make setup` and pip install.
set(BURNISH_HAS_CUDA OFF)
set(BURNISH_CUDA_INCLUDES "")
if(NOT BURNISH_CUDA)
  return()
endif()

set(cuda_hints "")
if(Python_Interpreter_FOUND)
  # pip keeps a build's own requirements outside the interpreter's folder.
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
    OUTPUT_VARIABLE python_path)
  foreach(folder IN LISTS python_path)
    if(EXISTS "${folder}/nvidia")
      list(APPEND cuda_hints
        ${folder}/nvidia/cu13/include ${folder}/nvidia/cudnn/include ${folder}/include)
    endif()
  endforeach()
endif()
list(APPEND cuda_hints $ENV{CUDA_HOME}/include /usr/local/cuda/include)

set(missing "")
foreach(header cuda.h nvrtc.h cublasLt.h crt/host_config.h cudnn.h cudnn_frontend.h
    nvtx3/nvToolsExt.h)
  find_path(folder_of_header ${header} HINTS ${cuda_hints} NO_CACHE)
  if(folder_of_header)
    list(APPEND BURNISH_CUDA_INCLUDES ${folder_of_header})
  else()
    list(APPEND missing ${header})
  endif()
  unset(folder_of_header)
endforeach()
list(REMOVE_DUPLICATES BURNISH_CUDA_INCLUDES)
if(NOT missing)
  set(BURNISH_HAS_CUDA ON)
  return()
endif()

set(BURNISH_CUDA_INCLUDES "")
list(JOIN missing ", " missing)
set(cause "These CUDA headers were not found: ${missing}. To install them:
  pip install -r requirements/build.txt && pip install --no-deps -r requirements/alone.txt\n")
if(BURNISH_CUDA STREQUAL "AUTO")
  message(WARNING "Building for the CPU only. ${cause}")
else()
  message(FATAL_ERROR "${cause}")
endif()
